// Package launch starts the ranks of a job on this host, and sees to it that none
// of their processes outlives it. It takes over the caller's children and signals.
package launch

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// MaxRanks bounds the ranks on one host.
const MaxRanks = 4096

// grace is how long the other ranks have between SIGTERM and SIGKILL.
const grace = 2 * time.Second

// Exit codes for a program that could not be started, as in a shell.
const (
	exitCannotRun = 126
	exitNotFound  = 127
)

// Ranks runs n ranks of argv. It returns 0 once all have succeeded. At the first
// failure it ends the others, unless they are to keep going, and returns that rank's exit code and what happened.
func Ranks(n int, argv []string, keepGoing bool) (int, error) {
	port, release, err := ReservePort()
	if err != nil {
		return 1, err
	}
	defer release()
	env := append(os.Environ(), "WORLD_SIZE="+strconv.Itoa(n), "MASTER_ADDR=127.0.0.1",
		"MASTER_PORT="+strconv.Itoa(port), "DOORBELL_TOKEN="+rand.Text())
	commands := make([]*exec.Cmd, n)
	for rank := range commands {
		cmd := command(argv)
		cmd.Env = append(env[:len(env):len(env)], "RANK="+strconv.Itoa(rank))
		// A group each, so that a signal reaches the program behind a wrapper such as `go run`.
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}
		if rank > 0 {
			cmd.Stdin = nil
		}
		commands[rank] = cmd
	}
	return supervise(commands, unix.SIGSTOP, keepGoing)
}

func command(argv []string) *exec.Cmd {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd
}

// ReservePort holds a loopback port without listening on it. Only a socket that
// asks for that port by number, as rank 0 will, can then bind it.
func ReservePort() (port int, release func(), err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, os.NewSyscallError("socket", err)
	}
	release = func() { _ = unix.Close(fd) }
	err = errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	address, nameErr := unix.Getsockname(fd)
	if err = errors.Join(err, nameErr); err != nil {
		release()
		return 0, nil, fmt.Errorf("reserving a port on 127.0.0.1: %w", err)
	}
	return address.(*unix.SockaddrInet4).Port, release, nil
}

// orphaned is what a keeper gets when its parent dies.
const orphaned = unix.SIGPWR

var passedOn = []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGTSTP, unix.SIGCONT}

// family is the commands that still run, each the leader of a process group.
type family map[int]int // the index of each, by pid

func (f family) signal(sig unix.Signal) {
	for pid := range f {
		_ = unix.Kill(-pid, sig) // it may just have ended
	}
}

// supervise runs the commands until all have ended or one has failed. It passes
// SIGTSTP on as suspend, and stops this process too unless it is a keeper.
func supervise(commands []*exec.Cmd, suspend unix.Signal, keepGoing bool) (code int, failure error) {
	runtime.LockOSThread() // Pdeathsig is tied to the thread that forks
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return 1, os.NewSyscallError("prctl", err)
	}
	signals, ended := make(chan os.Signal, 16), make(chan os.Signal, 1)
	signal.Notify(signals, append(slices.DeleteFunc(slices.Clone(passedOn), signal.Ignored), orphaned)...) // as under nohup
	signal.Notify(ended, unix.SIGCHLD)
	defer signal.Stop(signals)
	defer signal.Stop(ended)
	defer killDescendants()

	running := family{}
	for i, cmd := range commands {
		if err := cmd.Start(); errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist) {
			return exitNotFound, err
		} else if err != nil {
			return exitCannotRun, err
		}
		running[cmd.Process.Pid] = i
		_ = cmd.Process.Release() // reap waits for it
	}

	var overdue <-chan time.Time
	for len(running) > 0 {
		select {
		case <-overdue:
			return code, failure
		case sig := <-signals:
			switch sig {
			case orphaned:
				return 1, nil
			case unix.SIGTSTP:
				if running.signal(suspend); !isKeeper {
					_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
				}
			default:
				running.signal(sig.(unix.Signal))
			}
		case <-ended:
			switch c, err := running.reap(); {
			case c == 0:
			case keepGoing:
				code = cmp.Or(code, c)
				report(c, err)
			case code == 0:
				code, failure, overdue = c, err, time.After(grace)
				running.signal(unix.SIGTERM)
				running.signal(unix.SIGCONT)
			}
		}
	}
	return code, failure
}

// reap collects the children that have ended, and returns the worst failure among
// them: a rank that was killed is likelier the cause than one that noticed and exited.
func (f family) reap() (code int, failure error) {
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if pid <= 0 {
			return code, failure
		}
		rank, ours := f[pid]
		delete(f, pid)
		switch {
		case !ours:
		case status.Signaled() && code <= 128:
			code, failure = 128+int(status.Signal()), fmt.Errorf("rank %d was ended by %s", rank, unix.SignalName(status.Signal()))
		case status.ExitStatus() > code:
			code, failure = status.ExitStatus(), fmt.Errorf("rank %d exited with code %d", rank, status.ExitStatus())
		}
	}
}
