package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	verbsIoctl  = 0xc0181b01 // RDMA_VERBS_IOCTL, which carries every command
	netlinkRDMA = 20
)

// trapCalls sends the RDMA commands of all that this thread starts to the listener. It also
// denies them RDMA's netlink, since libibverbs reads sysfs only without that.
func trapCalls() (listener int, err error) {
	const number, arch, arguments = 0, 4, 16 // in struct seccomp_data
	load := func(offset uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
	}
	unless := func(value uint32, skip uint8) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jf: skip}
	}
	end := func(verdict uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: verdict}
	}
	filter := []unix.SockFilter{
		load(arch), unless(map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH], 11),
		load(number), unless(unix.SYS_IOCTL, 3),
		load(arguments + 8), unless(verbsIoctl, 7), end(unix.SECCOMP_RET_USER_NOTIF),
		unless(unix.SYS_SOCKET, 5),
		load(arguments), unless(unix.AF_NETLINK, 3), load(arguments + 16), unless(netlinkRDMA, 1), end(unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)),
		end(unix.SECCOMP_RET_ALLOW),
	}
	// Once the model has a call, only a fatal signal may end it. Go's own would have it run twice.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, fmt.Errorf("seccomp: %w; it needs Linux 5.19, and no other supervisor of system calls", errno)
	}
	return int(fd), os.NewSyscallError("prctl", unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
}

// notification is struct seccomp_notif.
type notification struct {
	id           uint64
	thread       uint32
	_            [5]uint32
	fd, _, value uint64 // the arguments
	_            [3]uint64
}

// caller is a thread that waits for the answer to its call.
type caller struct {
	notification
	listener int
}

func ioctl[T any](fd int, request uintptr, argument *T) (int, error) {
	n, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(argument)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func (m *model) serveCalls(listener int) {
	// A signal while it hands a descriptor over would leave it unknown whether that was done.
	runtime.LockOSThread()
	all := unix.Sigset_t{Val: [16]uint64{^uint64(0)}}
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &all, nil) // the arguments are right
	for {
		c := caller{listener: listener}
		if _, err := ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, &c.notification); errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINTR) {
			continue // the caller has gone
		} else if err != nil {
			fatal("waiting for a call: %v", err)
		}
		answer := struct {
			id    uint64
			_     int64
			errno int32
			_     uint32
		}{id: c.id}
		m.mu.Lock()
		err := m.serve(&c)
		m.mu.Unlock()
		if errno, ok := errors.AsType[unix.Errno](err); ok {
			answer.errno = -int32(errno)
		} else if err != nil {
			answer.errno = -int32(unix.EINVAL)
		}
		_, _ = ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &answer) // the caller may have died
	}
}

// give copies a descriptor to the caller, in place of its own number at, if that is not negative.
func (c *caller) give(fd, at int) (int, error) {
	request := struct {
		id                      uint64
		flags, from, to, status uint32
	}{id: c.id, from: uint32(fd), status: unix.O_CLOEXEC}
	if at >= 0 {
		request.flags, request.to = unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(at)
	}
	return ioctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &request)
}

func (c *caller) path(fd int) string { return fmt.Sprintf("/proc/%d/fd/%d", c.thread, fd) }

// fileID tells open files apart, across processes.
type fileID struct{ device, inode uint64 }

func idOf(path string) fileID {
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat) // no file has the zero id
	return fileID{stat.Dev, stat.Ino}
}

func ownPath(fd int) string { return fmt.Sprint("/proc/self/fd/", fd) }

// process is an address space, named by any of its threads.
type process int

func (p process) read(b []byte, address uint64) error { return p.move(unix.ProcessVMReadv, b, address) }
func (p process) write(b []byte, address uint64) error {
	return p.move(unix.ProcessVMWritev, b, address)
}

func (p process) move(call func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), b []byte, address uint64) error {
	if len(b) == 0 {
		return nil
	}
	n, err := call(int(p), []unix.Iovec{{Base: &b[0], Len: uint64(len(b))}}, []unix.RemoteIovec{{Base: uintptr(address), Len: len(b)}}, 0)
	if err == nil && n < len(b) {
		return unix.EFAULT
	}
	return err
}
