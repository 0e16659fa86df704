package shm

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// secret is an unguessable name.
type secret [16]byte

func newSecret() (s secret) {
	_, _ = rand.Read(s[:]) // never fails
	return s
}

const (
	// Any local process can reach a desk, so a stranger gets this long to name
	// a secret, and only so many strangers are heard at once.
	strangerTime = 10 * time.Second
	maxStrangers = 256
)

// desk is a device's socket. It hands a memfd to whoever names its secret, which
// travels only in keys and handshakes.
type desk struct {
	name     secret
	listener *net.UnixListener
	ctx      context.Context
	stop     context.CancelFunc
	serving  sync.WaitGroup

	mu     sync.Mutex
	offers map[secret]offer
}

type offer struct {
	file *os.File

	// proof shows the visitor that this is the desk it was told of, and not
	// somebody who took the name of a dead one.
	proof secret

	// taker, if set, gets the one visitor's socket. Otherwise the desk holds the
	// socket open, so that the visitor sees this process end.
	taker chan *net.UnixConn
}

func deskAddress(name secret) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: "@doorbell/" + hex.EncodeToString(name[:])}
}

func newDesk(name secret) (*desk, error) {
	d := &desk{name: name, offers: make(map[secret]offer)}
	var err error
	if d.listener, err = net.ListenUnix("unixpacket", deskAddress(d.name)); err != nil {
		return nil, err
	}
	d.ctx, d.stop = context.WithCancel(context.Background())
	d.serving.Go(d.accept)
	return d, nil
}

func (d *desk) close() {
	d.stop()
	_ = d.listener.Close() // a second close does no harm
	d.serving.Wait()
}

// offer puts o on the desk, under the secret that it returns.
func (d *desk) offer(o offer) secret {
	s := newSecret()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.offers[s] = o
	return s
}

// retract takes an offer back. The desk then no longer uses its file.
func (d *desk) retract(s secret) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.offers, s)
}

func (d *desk) accept() {
	strangers := make(chan struct{}, maxStrangers)
	for d.ctx.Err() == nil {
		strangers <- struct{}{}
		sock, err := d.listener.AcceptUnix()
		if err != nil {
			<-strangers
			if !errors.Is(err, net.ErrClosed) {
				time.Sleep(10 * time.Millisecond) // out of descriptors; the visitor waits
			}
			continue
		}
		d.serving.Go(func() { d.serve(sock, func() { <-strangers }) })
	}
}

func (d *desk) serve(sock *net.UnixConn, heard func()) {
	release := context.AfterFunc(d.ctx, func() { _ = sock.Close() })
	defer release()
	var s secret
	_ = sock.SetDeadline(time.Now().Add(strangerTime))
	_, err := io.ReadFull(sock, s[:])
	_ = sock.SetDeadline(time.Time{})
	heard()
	if err == nil {
		given, taken := d.give(sock, s)
		if taken {
			return
		}
		if given {
			_, _ = sock.Read(s[:]) // until the visitor hangs up
		}
	}
	_ = sock.Close()
}

func (d *desk) give(sock *net.UnixConn, s secret) (given, taken bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	o, ok := d.offers[s]
	if !ok {
		_, _ = sock.Write([]byte{0}) // a refusal, as against a death
		return false, false
	}
	// The first message on a socket cannot block.
	if _, _, err := sock.WriteMsgUnix(o.proof[:], unix.UnixRights(int(o.file.Fd())), nil); err != nil {
		return false, false
	}
	if o.taker != nil {
		delete(d.offers, s)
		o.taker <- sock
	}
	return true, o.taker != nil
}

var errRefused = fmt.Errorf("%w: its owner has no such region; it may have been withdrawn", hal.ErrKey)

// visit fetches the memfd that the named desk offers under s.
func visit(ctx context.Context, name, s, proof secret) (*net.UnixConn, *os.File, error) {
	sock, err := net.DialUnix("unixpacket", nil, deskAddress(name))
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, nil, fmt.Errorf("%w: its owner is gone: %w", hal.ErrKey, hal.ErrPeerLost)
	} else if err != nil {
		return nil, nil, err
	}
	release := context.AfterFunc(ctx, func() { _ = sock.Close() })
	file, err := fetch(sock, s, proof)
	if !release() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_, _ = sock.Close(), file.Close() // a nil file is fine
		return nil, nil, err
	}
	return sock, file, nil
}

func fetch(sock *net.UnixConn, s, proof secret) (*os.File, error) {
	var got secret
	var oobn, flags int
	oob := make([]byte, unix.CmsgLen(4)) // room for one descriptor; the kernel drops any more
	_, err := sock.Write(s[:])
	if err == nil {
		_, oobn, flags, _, err = sock.ReadMsgUnix(got[:], oob)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", hal.ErrPeerLost, err)
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(oob[:oobn]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	switch {
	case len(fds) == 0 && flags&unix.MSG_CTRUNC != 0:
		return nil, fmt.Errorf("receiving a memfd: %w (see ulimit -n)", unix.EMFILE)
	case len(fds) == 0:
		return nil, errRefused
	}
	file := os.NewFile(uintptr(fds[0]), "memfd")
	if got != proof {
		return file, errRefused
	}
	return file, nil
}
