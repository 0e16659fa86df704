package afxdp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// The kernel's own taps see neither what an XDP program takes nor what an AF_XDP socket sends. So an
// engine copies its frames to whoever has connected to its abstract socket. Each record is the
// time in nanoseconds, in 64 bits; how many were missed before it, in 32; a byte that is 1 if it was sent;
// and the frame.
const (
	recordHeader = 13
	tapBuffer    = 32 << 20
)

func tapAddress(index int) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: fmt.Sprint("@doorbell/trace/", index)}
}

// tap is an engine's side of its traces.
type tap struct {
	listener *net.UnixListener
	accepter sync.WaitGroup
	readers  []*reader // under the engine's lock, as is record
	record   []byte
}

type reader struct {
	*net.UnixConn
	missed uint32
}

// listen does without a tap if its name is taken, which any user can bring about.
func (t *tap) listen(index int, engine *sync.Mutex) {
	var err error
	if t.listener, err = net.ListenUnix("unixpacket", tapAddress(index)); err != nil {
		return
	}
	t.accepter.Go(func() {
		for {
			c, err := t.listener.AcceptUnix()
			if err != nil {
				return
			} else if !trusted(c) {
				_ = c.Close() // nothing was written
				continue
			}
			engine.Lock()
			t.readers = append(t.readers, &reader{UnixConn: c})
			engine.Unlock()
		}
	})
}

// trusted admits root alone, and tells it so. The frames hold payloads and keys, and a process
// with rights from setcap is closed even to its own user.
func trusted(c *net.UnixConn) (ok bool) {
	raw, _ := c.SyscallConn() // the socket is open
	_ = raw.Control(func(fd uintptr) {
		if who, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && who.Uid == 0 {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, tapBuffer) // or else more is missed
			ok = true
		}
	})
	return ok
}

// copy never waits for a reader.
func (t *tap) copy(frame []byte, sent bool) {
	if len(t.readers) > 0 {
		t.readers = slices.DeleteFunc(t.readers, func(r *reader) (gone bool) { return r.offer(t.encode(r, frame, sent)) })
	}
}

func (t *tap) encode(r *reader, frame []byte, sent bool) []byte {
	t.record = binary.LittleEndian.AppendUint64(t.record[:0], uint64(time.Now().UnixNano()))
	if t.record = append(append(binary.LittleEndian.AppendUint32(t.record, r.missed), 0), frame...); sent {
		t.record[recordHeader-1] = 1
	}
	return t.record
}

func (r *reader) offer(record []byte) (gone bool) {
	var err error
	raw, _ := r.SyscallConn() // the socket is open
	_ = raw.Control(func(fd uintptr) { err = unix.Send(int(fd), record, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) })
	if r.missed++; errors.Is(err, unix.EAGAIN) {
		return false
	} else if r.missed = 0; err != nil {
		_ = r.Close() // the reader has gone
	}
	return err != nil
}

// close gives a reader that has missed the last frames a moment to learn of it.
func (t *tap) close() {
	if t.listener != nil {
		_ = t.listener.Close() // it only ends the goroutine
	}
	t.accepter.Wait()
	deadline := time.Now().Add(time.Second)
	for _, r := range t.readers {
		if r.missed > 0 && r.SetWriteDeadline(deadline) == nil {
			_, _ = r.Write(t.encode(r, nil, false))
		}
		_ = r.Close() // it still gets what was written
	}
}

// Frame is an Ethernet frame that the backend has sent or received.
type Frame struct {
	Time   time.Time
	Sent   bool
	Missed int    // how many before it were left out, because the trace had fallen behind
	Data   []byte // empty in a last Frame that only counts those
}

// CanTrace returns why Trace would fail at once, or nil.
func CanTrace(device string) error {
	_, err := traced(device)
	return err
}

func traced(device string) (iface, error) {
	i, err := find(device, options{})
	if err == nil && os.Geteuid() != 0 {
		err = fmt.Errorf("%w: only root may trace an interface", hal.ErrAccess)
	}
	return i, err
}

// Trace lends each the frames of whichever process runs the backend on an interface, now or later, until
// ctx ends or each fails. It needs root. That process pays a system call for each frame, and never waits.
func Trace(ctx context.Context, device string, each func(Frame) error) error {
	i, err := traced(device)
	if err != nil {
		return err
	}
	for record := make([]byte, 16<<10); ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		c, err := net.DialUnix("unixpacket", nil, tapAddress(i.carrier))
		if err != nil {
			continue // no process has it yet
		}
		if err := read(ctx, c, record, each); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// read returns nil at the end of the process, or of ctx.
func read(ctx context.Context, c *net.UnixConn, record []byte, each func(Frame) error) error {
	defer c.Close()
	defer context.AfterFunc(ctx, func() { _ = c.CloseRead() })() // what has come is still read
	for {
		n, _ := c.Read(record)
		if n < recordHeader {
			return nil
		}
		when := time.Unix(0, int64(binary.LittleEndian.Uint64(record)))
		if err := each(Frame{when, record[recordHeader-1] == 1, int(binary.LittleEndian.Uint32(record[8:])), record[recordHeader:n]}); err != nil {
			return err
		}
	}
}
