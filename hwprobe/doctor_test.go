package hwprobe

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// acme is a vendor's driver. It has a device only while DOORBELL_ACME_FAULT is set.
type acme struct{ hal.Driver }

func init() { hal.Register(acme{}) }

func (acme) Info() hal.DriverInfo {
	return hal.DriverInfo{Name: "acme", Explicit: true, Options: []hal.Option{{Name: "acme_fault"}}, Codes: []string{"acme-fan"}}
}

func (acme) Probe(o hal.Options) ([]hal.DeviceInfo, error) {
	info := hal.DeviceInfo{Name: "acme0"}
	switch o["acme_fault"] {
	case "":
		return nil, nil
	case "fan":
		info.Reject("acme-fan", "its fan has stopped", "replace the fan")
	case "firmware":
		info.Unusable, info.Advice = "its firmware is too old", "acme-flash"
	}
	return []hal.DeviceInfo{info}, nil
}

func TestAVendorsFindings(t *testing.T) {
	doctor := func(flags ...string) diagnosis {
		return parsed[diagnosis](probe(append([]string{"doctor", "--json", "--interval", "1ms", "--backend", "acme", "acme0"}, flags...)...))
	}
	for _, c := range []struct{ fault, code, advice string }{{"fan", "acme-fan", "replace the fan"}, {"firmware", "unusable", "acme-flash"}} {
		t.Setenv("DOORBELL_ACME_FAULT", c.fault)
		if d := doctor(); d.OK || len(d.Findings) != 1 || d.Findings[0].Code != c.code || d.Findings[0].Advice != c.advice {
			t.Errorf("for its %s, it finds %+v", c.fault, d)
		}
		if d := doctor("--ignore", c.code); !d.OK {
			t.Errorf("ignoring %s, it finds %+v", c.code, d)
		}
	}
	t.Setenv("DOORBELL_ACME_FAULT", "none")
	if d := doctor("--ignore", "acme-fan, MTU,"); !d.OK {
		t.Errorf("ignoring what is not there, it finds %+v", d)
	}
	if cmd := shell(t)("hwprobe doctor --ignore acme-fan"); cmd.Run() == nil || cmd.ProcessState.ExitCode() != exitUnknown {
		t.Errorf("a program without that driver ends with %v", cmd.ProcessState)
	}
}

func TestTheCodesAreThoseOfTheSourceAndTheManual(t *testing.T) {
	matches := func(pattern, text string) (codes []string) {
		for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
			codes = append(codes, m[1])
		}
		slices.Sort(codes)
		return slices.Compact(codes)
	}
	var source strings.Builder
	for _, path := range slices.Concat(Must(filepath.Glob("../*/*.go")), Must(filepath.Glob("../*/*/*.go"))) {
		if !strings.HasSuffix(path, "_test.go") {
			source.Write(Must(os.ReadFile(path)))
		}
	}
	if used := matches(`(?:Reject\(|Code: )"([^"]+)"`, source.String()); !slices.Equal(used, ownCodes) {
		t.Errorf("the source has %q", used)
	}
	_, table, _ := strings.Cut(string(Must(os.ReadFile("../docs/hwprobe.md"))), "| Code | Cause |")
	table, _, _ = strings.Cut(table, "\n\n")
	firstColumn := strings.Join(matches(`(?m)^\|([^|]*)`, table), "")
	if listed := matches("`([^`]+)`", firstColumn); !slices.Equal(listed, ownCodes) {
		t.Errorf("the manual has %q", listed)
	}
}

// The test mends the fault with the very command that it is told.
func TestDoctorWithoutProc(t *testing.T) {
	Root(t)
	doctor := func(script string) diagnosis {
		return parsed[diagnosis](output(shell(t)(`unshare -m bash -ec "$1"`, script+"; hwprobe doctor --json --interval 1ms shm")))
	}
	const fault = "mount -t tmpfs none /proc"
	d := doctor(fault)
	if f := d.find("no-proc"); f == nil || f.Severity != "error" {
		t.Fatalf("it finds %+v", d)
	} else if d = doctor(fault + "; " + f.Advice); !d.OK {
		t.Errorf("after %s, it finds %+v", f.Advice, d)
	}
}

// outputWithoutXDP is output as on a kernel that has no AF_XDP.
func outputWithoutXDP(cmd *exec.Cmd) (out string, err error) {
	const load, skipUnless, verdict = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, unix.BPF_RET
	const call, firstArgument = 0, 16 // in struct seccomp_data
	filter := []unix.SockFilter{
		{Code: load, K: call}, {Code: skipUnless, K: unix.SYS_SOCKET, Jf: 3},
		{Code: load, K: firstArgument}, {Code: skipUnless, K: unix.AF_XDP, Jf: 1},
		{Code: verdict, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EAFNOSUPPORT)}, {Code: verdict, K: unix.SECCOMP_RET_ALLOW},
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good, so that the filter ends with this goroutine
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program))); errno != 0 {
			err = errno
			return
		}
		out, err = output(cmd)
	}()
	<-done
	return out, err
}

func TestDoctorWithoutAFXDP(t *testing.T) {
	if !onHosts(t) {
		return
	}
	d := parsed[diagnosis](outputWithoutXDP(shell(t)("hwprobe doctor --json --interval 1ms --backend afxdp eth0")))
	if f := d.find("no-xdp"); f == nil || f.Severity != "error" || !strings.Contains(f.Cause, unix.EAFNOSUPPORT.Error()) {
		t.Errorf("it finds %+v", d)
	}
}
