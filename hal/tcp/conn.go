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
	perWrite   = 16        // messages
	bufferSize = 512 << 10 // of a port; only as much is touched as one Poll reads
)

type conn struct {
	id     hal.Conn
	fd     int
	broken bool

	partial []byte // the start of a message
	out     []byte // what the socket did not take of the last write

	unacknowledged []hal.Ticket
}

// gather is the room in which a port makes up a write.
type gather struct {
	headers [perWrite][headerSize]byte
	parts   [2 * perWrite]unix.Iovec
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
func (c *conn) send(g *gather, batch []hal.Descriptor) (n int) {
	for ; n < min(len(batch), perWrite) && batch[n].Conn == c.id; n++ {
		binary.LittleEndian.PutUint64(g.headers[n][:], uint64(batch[n].Imm)<<32|uint64(len(batch[n].Data)))
		g.parts[2*n] = unix.Iovec{Base: &g.headers[n][0], Len: headerSize}
		g.parts[2*n+1] = unix.Iovec{Base: unsafe.SliceData(batch[n].Data), Len: uint64(len(batch[n].Data))}
	}
	if n == 1 && len(batch[0].Data) < 1<<10 { // a copy costs less than writev does
		c.out = append(append(c.out, g.headers[0][:]...), batch[0].Data...)
		c.resume()
		return 1
	}
	written, err := call(unix.SYS_WRITEV, c.fd, g.parts[:2*n])
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		_ = unix.Shutdown(c.fd, unix.SHUT_RDWR) // so that receive reports it, after the peer's last messages
		return n
	}
	for _, part := range g.parts[:2*n] {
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

// receive reads into room, which has space for a message, and lends the whole messages to cq.
// It returns the room that is left.
func (c *conn) receive(cq *hal.CQ, room []byte) ([]byte, error) {
	had := len(c.partial)
	n, err := call(unix.SYS_RECVFROM, c.fd, room[had:])
	switch {
	case errors.Is(err, unix.EAGAIN) || c.broken:
		return room, nil
	case err != nil:
		return room, fmt.Errorf("%w: tcp: %w", hal.ErrPeerLost, err)
	case n == 0 && had > 0:
		return room, fmt.Errorf("%w: its tcp connection ended %d bytes into a message", hal.ErrPeerLost, had)
	case n == 0:
		return room, fmt.Errorf("%w: its tcp connection has ended", hal.ErrPeerLost)
	}
	copy(room, c.partial)
	rest := room[:had+n]
	for len(rest) >= headerSize {
		size, imm := int(binary.LittleEndian.Uint32(rest)), binary.LittleEndian.Uint32(rest[4:])
		if size > maxSend {
			return room[had+n:], fmt.Errorf("%w: a tcp message of %d bytes, limit %d", hal.ErrProtocol, size, maxSend)
		} else if len(rest) < headerSize+size {
			break
		}
		cq.Push(hal.Completion{Kind: hal.Message, Conn: c.id, Imm: imm, Data: rest[headerSize:][:size:size]})
		rest = rest[headerSize+size:]
	}
	c.partial = append(c.partial[:0], rest...)
	return room[had+n-len(rest):], nil
}
