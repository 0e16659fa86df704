package hwprobe

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	. "github.com/doorbell/doorbell/internal/testjob"
)

// onTerminal returns what a command writes to one of 80 columns.
func onTerminal(cmd *exec.Cmd) string {
	near := Must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))
	defer near.Close()
	OK(unix.IoctlSetPointerInt(int(near.Fd()), unix.TIOCSPTLCK, 0))
	OK(unix.IoctlSetWinsize(int(near.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 80}))
	far := Must(os.OpenFile(fmt.Sprint("/dev/pts/", Must(unix.IoctlGetInt(int(near.Fd()), unix.TIOCGPTN))), os.O_RDWR|unix.O_NOCTTY, 0))
	cmd.Stdout, cmd.Stderr, cmd.Env = far, far, append(cmd.Env, "TERM=xterm", "NO_COLOR=")
	OK(cmd.Start())
	OK(far.Close())
	out, _ := io.ReadAll(near) // it ends with an error
	OK(cmd.Wait())
	return string(out)
}

func TestTerminal(t *testing.T) {
	sh := shell(t)
	const script = `for command in "" list show doctor watch snapshot check bench trace; do hwprobe $command --help; done
		hwprobe --version
		for command in list show "watch -c 1 --interval 1ms" "doctor --interval 1ms"; do hwprobe $command --sysfs $1 || [ $? = 1 ]; done
		hwprobe bench --case nonesuch || hwprobe bench --case get-lat/0..64k --time 1ms --percentiles`
	tree := newTree(t, files{"C/current_link_width": "4"})
	out := onTerminal(sh(script, tree))
	for line := range strings.FieldsFuncSeq(regexp.MustCompile("\x1b.[0-9]*[mK]").ReplaceAllString(out, ""), func(r rune) bool { return r == '\r' || r == '\n' }) {
		if utf8.RuneCountInString(line) > 80 {
			t.Errorf("this is too long: %s", line)
		}
	}
	for _, want := range []string{"\x1b[32mactive\x1b[0m", "\x1b[33mwarning:", "[============            ] 10/18 get-lat/256", "get-lat in ns, by size", "hwprobe version ", "Examples:"} {
		if !strings.Contains(out, want) {
			t.Errorf("there is no %q in\n%s", want, out)
		}
	}
	if plain, piped := onTerminal(sh("NO_COLOR=1 hwprobe")), onTerminal(sh("hwprobe | cat")); strings.Contains(plain+piped, "\x1b") || !strings.Contains(plain, "yes") {
		t.Errorf("under NO_COLOR it prints %q, and to a pipe %q", plain, piped)
	}
}

func TestCompletions(t *testing.T) {
	tree := newTree(t, nil)
	for args, want := range map[string]string{
		"show --sysfs " + tree: "mlx5_0 eth7", "bench --case": "put-rate put-bw", "check --backend": "shm verbs", "bench --device": " lo ", "": "doctor",
		"doctor --ignore": "acme-fan errors-rising",
	} {
		if got := words(probe(append(strings.Fields("__complete "+args), "")...)); !strings.Contains(got, want) {
			t.Errorf("after %q it offers %s", args, got)
		}
	}
	Must(exec.Command("bash", "-nc", Must(probe("completion", "bash"))).Output())
}

func TestPlot(t *testing.T) {
	const want = `           title
     8.00 ┤            █████
          │            █████
     6.40 ┤            █████
          │            █████
     4.80 ┤            █████
          │      █████ █████
     3.20 ┤      █████ █████
          │      █████ █████
     1.60 ┤▂▂▂▂▂ █████ █████
          │█████ █████ █████
          └──────────────────
           1k    2k    4k
`
	if got := plot("title", []point{{"1k", 1}, {"2k", 4}, {"4k", 8}}, 80); got != want {
		t.Errorf("got\n%s", got)
	}
}
