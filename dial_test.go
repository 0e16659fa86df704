package doorbell_test

import (
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// tardy is a context whose timer has yet to fire when its deadline has passed.
type tardy struct {
	context.Context
	deadline time.Time
}

func (c tardy) Deadline() (time.Time, bool) { return c.deadline, true }

func TestDialEndsWithItsContextsError(t *testing.T) {
	fd := Must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	defer func() { OK(unix.Close(fd)) }()
	OK(unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	OK(unix.Listen(fd, 0))
	address := fmt.Sprint("127.0.0.1:", Must(unix.Getsockname(fd)).(*unix.SockaddrInet4).Port)
	first := Must(net.Dial("tcp", address)) // it fills the backlog, so the next one waits
	defer first.Close()

	_, err := doorbell.Dial(tardy{t.Context(), time.Now().Add(300 * time.Millisecond)}, address, secret)
	Is(err, context.DeadlineExceeded)
}
