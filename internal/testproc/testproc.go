// Package testproc runs the current test again in another process, and checks
// that tests leave nothing behind.
package testproc

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const roleVariable = "DOORBELL_TEST_ROLE"

// Deadline is generous: only a hang should reach it, even on an emulated machine.
const Deadline = 60 * time.Second

// Role returns what Start was given for this process, or "" in the first one.
func Role() string { return os.Getenv(roleVariable) }

// Parent returns a child's end of Process.Conn.
var Parent = sync.OnceValue(func() net.Conn {
	file := os.NewFile(3, "parent")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		panic(err)
	}
	return conn
})

// Process is a child that runs the same test.
type Process struct {
	Conn net.Conn

	t      testing.TB
	cmd    *exec.Cmd
	output bytes.Buffer
	wait   func() error
	killed bool
}

// Pair returns the two ends of a socket.
func Pair(t testing.TB) (net.Conn, *os.File) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	near := os.NewFile(uintptr(fds[0]), "near")
	defer near.Close()
	conn, err := net.FileConn(near)
	if err != nil {
		t.Fatal(err)
	}
	return conn, os.NewFile(uintptr(fds[1]), "far")
}

// again returns the command that runs this test alone.
func again(t testing.TB) []string {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return []string{self, "-test.run=^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$", "-test.timeout=10m"}
}

// rerun runs this test under a rig, and fails if that does.
func rerun(t *testing.T, rig []string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), rig[0], slices.Concat(rig[1:], again(t), []string{"-test.v", fmt.Sprint("-test.short=", testing.Short())})...)
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	if out, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
		t.Errorf("under %q: %v\n%s", rig, err, out)
	}
}

// Start starts the child, once each of prepare has seen its command. At the end
// of the test the child must have passed, unless it was killed.
func Start(t testing.TB, role string, prepare ...func(*exec.Cmd)) *Process {
	t.Helper()
	argv := append(onSpareHost(), again(t)...)
	p := &Process{t: t, cmd: exec.Command(argv[0], argv[1:]...)}
	var far *os.File
	p.Conn, far = Pair(t)
	defer far.Close()
	p.cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0")
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.ExtraFiles = &p.output, &p.output, []*os.File{far}
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	for _, f := range prepare {
		f(p.cmd)
	}
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p.wait = sync.OnceValue(p.cmd.Wait)
	t.Cleanup(func() {
		_ = p.Conn.Close()
		if t.Failed() {
			defer time.AfterFunc(2*time.Second, func() { _ = p.cmd.Process.Kill() }).Stop()
		}
		p.Wait()
	})
	return p
}

// Wait waits for the child to end, and fails the test if the child did.
func (p *Process) Wait() {
	defer time.AfterFunc(2*Deadline, func() { _ = p.cmd.Process.Signal(unix.SIGQUIT) }).Stop()
	if err := p.wait(); err != nil && !p.killed {
		p.killed = true // report it once
		p.t.Errorf("the other process failed: %v\n%s", err, &p.output)
	}
}

// Kill ends the child with SIGKILL.
func (p *Process) Kill() {
	p.killed = true
	_ = p.cmd.Process.Kill()
	p.Wait()
}

// Stop returns once every thread of the child has stopped.
func (p *Process) Stop() {
	_ = p.cmd.Process.Signal(unix.SIGSTOP)
	var info unix.Siginfo
	for unix.Waitid(unix.P_PID, p.cmd.Process.Pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil) == unix.EINTR {
	}
}

// Continue undoes Stop.
func (p *Process) Continue() { _ = p.cmd.Process.Signal(unix.SIGCONT) }

// Skip skips a test that lacks rights or a rig. In CI that is a failure.
func Skip(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") != "" || os.Getenv("DOORBELL_TEST_ALL") != "" {
		t.Fatalf("cannot run, and may not skip: "+format, args...)
	}
	// Without -v, go test shows nothing of a skip but what reaches the terminal.
	if tty, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0); err == nil && !testing.Verbose() {
		_, _ = fmt.Fprintf(tty, "skipped %s: "+format+"\n", append([]any{t.Name()}, args...)...)
		_ = tty.Close()
	}
	t.Skipf(format, args...)
}

// SkipWithoutMicromamba is Skip for a test of what only conda-forge has. It may
// skip on a machine without micromamba, in CI too, and then leaves its name for make test to print.
func SkipWithoutMicromamba(t testing.TB) {
	t.Helper()
	if _, err := exec.LookPath("micromamba"); err != nil {
		if list, err := os.OpenFile(os.Getenv("DOORBELL_TEST_SKIPS"), os.O_WRONLY|os.O_APPEND, 0); err == nil {
			_, _ = fmt.Fprintf(list, "  %s: %s\n", strings.TrimSuffix(filepath.Base(os.Args[0]), ".test"), t.Name())
			_ = list.Close()
		}
		t.Skip("it needs micromamba")
	}
	Skip(t, "it needs what make test installs with micromamba")
}
