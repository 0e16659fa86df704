package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

func TestLauncher(t *testing.T) {
	bin := testproc.Build(t, "cmd/doorbell-run", "examples/hello")
	run := bin + "/doorbell-run"

	t.Run("hello as an ordinary user, and behind go run", func(t *testing.T) {
		for _, cmd := range []*exec.Cmd{
			testproc.Unprivileged(exec.Command(run, "-n", "4", bin+"/hello")),
			exec.Command(run, "-n", "4", "go", "run", "../../examples/hello"),
		} {
			out, err := cmd.CombinedOutput()
			if err != nil || !bytes.Contains(out, []byte(`rank 3 says: rank 0 holds "hello from rank 3"`)) || !bytes.HasSuffix(out, []byte("4 greetings in all\n")) {
				t.Errorf("%v\n%s", err, out)
			}
		}
	})

	t.Run("ranks get their place, their arguments, and rank 0 the input", func(t *testing.T) {
		cmd := exec.Command(run, "-n", "2", "sh", "-c", `echo "$RANK/$WORLD_SIZE $1 $(cat) $DOORBELL_RUN_KEEPER${DOORBELL_TOKEN:+token}"`, "sh", "-n $x")
		cmd.Stdin = strings.NewReader("input")
		got := slices.Sorted(strings.Lines(string(Must(cmd.Output()))))
		if !slices.Equal(got, []string{"0/2 -n $x input token\n", "1/2 -n $x  token\n"}) {
			t.Errorf("got %q", got)
		}
	})

	t.Run("nohup", func(t *testing.T) {
		cmd := exec.Command("nohup", run, "-n", "1", "sh", "-c", "echo; sleep 0.3")
		out := bufio.NewReader(Must(cmd.StdoutPipe()))
		OK(cmd.Start())
		Must(out.ReadString('\n'))
		if OK(cmd.Process.Signal(unix.SIGHUP)); cmd.Wait() != nil {
			t.Errorf("the job ended with %v", cmd.ProcessState)
		}
	})

	t.Run("mistakes", func(t *testing.T) {
		for args, want := range map[string]string{
			"":                  "2 .*no program",
			"true":              "2 .*-n is 0",
			"-n 99999 true":     "2 .*from 1 to 4096",
			"-n x true":         "2 .*invalid value",
			"-n 2 no-such-file": "127 .*no-such-file",
			"-n 2 /etc/passwd":  "126 .*permission denied",
		} {
			cmd := exec.Command(run, strings.Fields(args)...)
			out, _ := cmd.CombinedOutput()
			code, text, _ := strings.Cut(want, " .*")
			if strconv.Itoa(cmd.ProcessState.ExitCode()) != code || !strings.Contains(string(out), text) {
				t.Errorf("%q: exit code %d\n%s", args, cmd.ProcessState.ExitCode(), out)
			}
		}
	})

	// Each rank has a child in a session of its own, and prints both their pids.
	const rank = `setsid sleep 600 & %s echo $$ $!; if [ $RANK = 0 ]; then read line; %s; fi; wait`
	for name, c := range map[string]struct {
		traps, onInput string
		signal         unix.Signal
		code           int
	}{
		"the first failure gives the exit code": {onInput: "exit 7", code: 7},
		"a rank is killed":                      {onInput: "kill -9 $$", code: 137},
		"ranks that ignore SIGTERM are killed":  {traps: "trap '' TERM;", onInput: "exit 3", code: 3},
		"SIGTERM is passed on":                  {onInput: ":", signal: unix.SIGTERM, code: 143},
		"SIGUSR1 is passed on":                  {traps: "trap 'exit 0' USR1;", onInput: ":", signal: unix.SIGUSR1},
		"the launcher is killed":                {traps: "trap '' TERM;", onInput: ":", signal: unix.SIGKILL, code: -1},
	} {
		t.Run(name, func(t *testing.T) {
			cmd := exec.Command(run, "-n", "3", "sh", "-c", fmt.Sprintf(rank, c.traps, c.onInput))
			in, out := Must(cmd.StdinPipe()), bufio.NewReader(Must(cmd.StdoutPipe()))
			OK(cmd.Start())
			var pids []string
			for range 3 {
				pids = append(pids, strings.Fields(Must(out.ReadString('\n')))...)
			}
			if c.signal == 0 {
				Must(io.WriteString(in, "\n"))
			} else {
				OK(cmd.Process.Signal(c.signal))
			}
			if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != c.code {
				t.Errorf("the exit code is %d", cmd.ProcessState.ExitCode())
			}
			for _, pid := range pids {
				for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
					if _, err := os.Stat("/proc/" + pid); err != nil {
						break
					} else if c.code >= 0 || time.Since(start) > testproc.Deadline {
						t.Fatalf("process %s is left", pid)
					}
				}
			}
		})
	}
}
