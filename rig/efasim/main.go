// Efasim runs a program, and its children, with a model of AWS's EFA device beneath the
// real libibverbs and libefa. It plays the kernel's driver, the NICs and the network.
//
//	go run ./rig/efasim -- bin/hwprobe check --backend efa
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const usage = `Usage: efasim [FLAG...] -- PROGRAM [ARG...]

Runs PROGRAM and its children with EFA devices, efa_0 and so on, that exist only for them. It
needs root or user namespaces. The exit code is the program's, or 125 if the model fails.

Within it, $EFASIM is this command:
  $EFASIM cut [DEVICE]    holds all packets to and from the device, or all devices
  $EFASIM heal [DEVICE]   delivers them, late; a send arrives even if its sender has gone
  $EFASIM fail [DEVICE]   reports a fatal error of the device

`

const exitModel = 125

// The generations of the device, each with all that the one before can do.
const (
	sendOnly = iota
	withRead
	withWrite
)

var generations = []string{"send", "read", "write"}

type options struct {
	devices, generation                      int
	seed                                     uint64
	reorder, cut, events, lenient, lateFlush bool
	rnr                                      float64
	timeout                                  time.Duration
	log                                      string
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("efasim: ")
	code, err := run()
	if err != nil {
		log.Print(err)
		code = max(code, exitModel)
	}
	os.Exit(code)
}

func parseFlags() (o options, err error) {
	flags := flag.CommandLine
	flags.Usage = func() { _, _ = io.WriteString(flags.Output(), usage); flags.PrintDefaults() }
	generation := flags.String("generation", "write", "send; read, for RDMA reads too; or write, for reads and writes")
	flags.IntVar(&o.devices, "devices", 1, "how many, up to 32")
	flags.Uint64Var(&o.seed, "seed", 1, "of the reordering and of -rnr")
	flags.BoolVar(&o.reorder, "reorder", true, "reorder packets and completions, as SRD does")
	flags.Float64Var(&o.rnr, "rnr", 0, "the percentage of messages that find no receive, though there is one")
	flags.BoolVar(&o.cut, "cut", false, "start with all devices cut off, as by a wrong security group")
	flags.DurationVar(&o.timeout, "timeout", 2*time.Second, "how long a device tries to reach a peer")
	flags.BoolVar(&o.events, "events", true, "have completion events, which older drivers lack")
	flags.BoolVar(&o.lenient, "lenient", true, "send an event for a completion that has lain 50 ms, in case the model missed the request for it")
	flags.BoolVar(&o.lateFlush, "late-flush", false, "flush a queue pair's requests only when it is destroyed")
	flags.StringVar(&o.log, "log", "", "write a line for each request to this file")
	flag.Parse()
	switch o.generation = slices.Index(generations, strings.ToLower(strings.TrimSpace(*generation))); {
	case flag.NArg() == 0:
		err = errors.New("no program given; see -help")
	case o.generation < 0:
		err = fmt.Errorf("-generation is %q; it takes send, read or write", *generation)
	case o.devices < 1 || o.devices > 32:
		err = fmt.Errorf("-devices is %d; it takes 1 to 32", o.devices)
	case !(o.rnr >= 0 && o.rnr <= 100):
		err = fmt.Errorf("-rnr is %g; it takes 0 to 100", o.rnr)
	}
	return o, err
}

// stageVariable marks the copy of this process that has namespaces of its own.
const stageVariable = "EFASIM_INSIDE"

func run() (int, error) {
	if len(os.Args) > 1 && slices.Contains([]string{"cut", "heal", "fail"}, os.Args[1]) {
		return 0, order(os.Args[1:])
	}
	o, err := parseFlags()
	if err != nil {
		return 0, err
	}
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	runtime.LockOSThread() // the child's death signal and the filter belong to this thread
	if os.Getenv(stageVariable) == "" {
		return enterNamespaces(self)
	}
	if err := errors.Join(os.Unsetenv(stageVariable), os.Setenv("EFASIM", self), plantTree(o)); err != nil {
		return 0, err
	}
	m, err := newModel(o)
	if err != nil {
		return 0, err
	}
	listener, err := trapCalls()
	if err != nil {
		return 0, err
	}
	go m.serveCalls(listener)
	go m.serveOrders()
	go m.sweep()
	go m.run()
	return follow(exec.Command(flag.Arg(0), flag.Args()[1:]...), new(syscall.SysProcAttr))
}

func enterNamespaces(self string) (int, error) {
	if os.Getenv("EFASIM") != "" {
		return 0, errors.New("it cannot run within itself")
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), stageVariable+"=1")
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		attr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_PTRACE}
	}
	code, err := follow(cmd, attr)
	if err != nil {
		return 0, fmt.Errorf("%w; it needs root, or user namespaces", err)
	}
	return code, nil
}

// follow runs a command and returns its exit code, as a shell would. A terminal's
// signals reach the command by themselves.
func follow(cmd *exec.Cmd, attr *syscall.SysProcAttr) (int, error) {
	attr.Pdeathsig = unix.SIGKILL
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = os.Stdin, os.Stdout, os.Stderr, attr
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGHUP)
	if err := cmd.Start(); errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist) {
		return 127, err
	} else if err != nil {
		return 126, err
	}
	go func() {
		for sig := range signals {
			if sig == unix.SIGTERM || sig == unix.SIGHUP {
				_ = cmd.Process.Signal(sig) // it may just have ended
			}
		}
	}()
	_ = cmd.Wait() // the status says all
	status := cmd.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return status.ExitStatus(), nil
}

// fatal ends the model, and so the program, at what would be undefined on a device.
func fatal(format string, args ...any) {
	log.Printf(format, args...)
	os.Exit(exitModel)
}
