package tcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// A message is its length and its immediate value, of 32 bits and little-endian, then its bytes.
const (
	headerSize = 8
	perWrite   = 16 // messages
	maxBuffer  = 512 << 10
)

type conn struct {
	id     hal.Conn
	fd     int
	broken bool

	in     []byte // what has been read; it grows with the traffic
	parsed int    // how much of it has been lent
	out    []byte // what the socket did not take of the last write

	unacknowledged []hal.Ticket
	headers        [perWrite][headerSize]byte
	parts          [2 * perWrite]unix.Iovec
}

// call makes a system call that cannot block, without telling Go's scheduler, which
// would keep a thread busy taking this one's P away.
func call[T any](trap uintptr, fd int, items []T) (int, error) {
	n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&items[0])), uintptr(len(items)), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// send takes the first messages of batch, which are c's, and returns how many.
func (c *conn) send(batch []hal.Descriptor) (n int) {
	for ; n < min(len(batch), perWrite) && batch[n].Conn == c.id; n++ {
		binary.LittleEndian.PutUint64(c.headers[n][:], uint64(batch[n].Imm)<<32|uint64(len(batch[n].Data)))
		c.parts[2*n] = unix.Iovec{Base: &c.headers[n][0], Len: headerSize}
		c.parts[2*n+1] = unix.Iovec{Base: unsafe.SliceData(batch[n].Data), Len: uint64(len(batch[n].Data))}
	}
	if n == 1 && len(batch[0].Data) < 1<<10 { // a copy costs less than writev does
		c.out = append(append(c.out, c.headers[0][:]...), batch[0].Data...)
		c.resume()
		return 1
	}
	written, err := call(unix.SYS_WRITEV, c.fd, c.parts[:2*n])
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		_ = unix.Shutdown(c.fd, unix.SHUT_RDWR) // so that receive reports it, after the peer's last messages
		return n
	}
	for _, part := range c.parts[:2*n] {
		c.out = append(c.out, unsafe.Slice(part.Base, part.Len)[min(max(written, 0), int(part.Len)):]...)
		written -= int(part.Len)
	}
	return n
}

// resume writes more of out, and reports whether that was all.
func (c *conn) resume() bool {
	written, err := call(unix.SYS_SENDTO, c.fd, c.out)
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		written, _ = len(c.out), unix.Shutdown(c.fd, unix.SHUT_RDWR)
	}
	c.out = c.out[:copy(c.out, c.out[written:])]
	return len(c.out) == 0
}

// receive reads, which ends the loan of the messages before, and lends the new ones to cq.
func (c *conn) receive(cq *hal.CQ) error {
	rest := c.in[c.parsed:]
	if len(c.in) == cap(c.in) && cap(c.in) < maxBuffer {
		c.in = make([]byte, 0, 2*cap(c.in))
	}
	c.in, c.parsed = append(c.in[:0], rest...), 0
	n, err := call(unix.SYS_RECVFROM, c.fd, c.in[len(c.in):cap(c.in)])
	switch {
	case errors.Is(err, unix.EAGAIN) || c.broken:
		return nil
	case err != nil:
		return fmt.Errorf("%w: tcp: %w", hal.ErrPeerLost, err)
	case n == 0 && len(c.in) > 0:
		return fmt.Errorf("%w: its tcp connection ended %d bytes into a message", hal.ErrPeerLost, len(c.in))
	case n == 0:
		return fmt.Errorf("%w: its tcp connection has ended", hal.ErrPeerLost)
	}
	c.in = c.in[:len(c.in)+n]
	for rest = c.in; len(rest) >= headerSize; rest = c.in[c.parsed:] {
		size, imm := int(binary.LittleEndian.Uint32(rest)), binary.LittleEndian.Uint32(rest[4:])
		if size > maxSend {
			return fmt.Errorf("%w: a tcp message of %d bytes, limit %d", hal.ErrProtocol, size, maxSend)
		} else if len(rest) < headerSize+size {
			break
		}
		cq.Push(hal.Completion{Kind: hal.Message, Conn: c.id, Imm: imm, Data: rest[headerSize:][:size:size]})
		c.parsed += headerSize + size
	}
	if c.parsed == 0 && len(c.in) == cap(c.in) {
		return c.receive(cq) // the message is larger than the buffer was
	}
	return nil
}
