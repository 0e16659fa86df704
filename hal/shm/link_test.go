package shm

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestAWakeUpOutlastsAFullSocket(t *testing.T) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	near, far := os.NewFile(uintptr(fds[0]), "near"), os.NewFile(uintptr(fds[1]), "far")
	defer near.Close()
	defer far.Close()
	l, word := new(link), []byte{messageLane}
	l.raw, _ = near.SyscallConn()
	l.wakes[requestLane] = l.waker(requestLane)
	for unix.Send(fds[0], word, 0) == nil {
	}
	_ = l.raw.Control(l.wakes[requestLane])
	_ = far.SetReadDeadline(time.Now().Add(time.Minute))
	for word[0] != requestLane {
		if _, err := far.Read(word); err != nil {
			t.Fatal(err)
		}
	}
}
