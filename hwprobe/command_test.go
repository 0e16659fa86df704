package hwprobe

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// binVariable names the folder of the command, which is built once, for the tests under rigs too.
const binVariable = "DOORBELL_TEST_BIN"

var built string

func TestMain(m *testing.M) {
	m.Run()
	OK(os.RemoveAll(built))
}

// probe runs the command in this process.
func probe(args ...string) (string, error) {
	var out bytes.Buffer
	root := rootCommand()
	root.SetArgs(args)
	root.SetOut(&out)
	err := root.Execute()
	return out.String(), err
}

func parsed[T any](out string, err error) (v T) {
	if _, verdict := errors.AsType[exitCode](err); !verdict {
		OK(err)
	}
	OK(json.Unmarshal([]byte(out), &v))
	return v
}

func shown(args ...string) []shownDevice {
	return parsed[struct{ Devices []shownDevice }](probe(append([]string{"show", "--json"}, args...)...)).Devices
}

type diagnosis struct {
	OK       bool
	Findings []finding
}

func (d diagnosis) find(code string) *finding {
	for i := range d.Findings {
		if d.Findings[i].Code == code {
			return &d.Findings[i]
		}
	}
	return nil
}

// shell returns what runs a script that can call hwprobe, as any user.
func shell(t *testing.T) func(script string, args ...string) *exec.Cmd {
	if os.Getenv(binVariable) == "" {
		built = Must(os.MkdirTemp("", "hwprobe"))
		OK(os.Rename(testproc.BuildWithCgo(t, "cmd/hwprobe")+"/hwprobe", built+"/hwprobe"))
		OK(errors.Join(os.Chmod(built, 0o755), os.Setenv(binVariable, built)))
	}
	return func(script string, args ...string) *exec.Cmd {
		cmd := exec.Command("bash", append([]string{"-ec", script, "bash"}, args...)...)
		cmd.Env = append(os.Environ(), "PATH="+os.Getenv(binVariable)+":"+os.Getenv("PATH")+":/usr/sbin")
		return cmd
	}
}

// output returns what a command prints, whatever its exit code, if it prints no error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, _ := cmd.Output()
	if stderr.Len() > 0 {
		return string(out), errors.New(stderr.String())
	}
	return string(out), nil
}
