package tcp

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/doorbell/doorbell/hal"
)

const (
	stagger      = 200 * time.Millisecond // between tries of a peer's addresses
	dialTime     = 10 * time.Second
	maxAddresses = 32
)

// offer is what both ends swap. The one with the lower secret dials and says the other's. The listener
// answers with the dialler's, and takes the socket on which the dialler then says one byte more.
type offer struct {
	Secret    [16]byte
	Port      uint16
	Addresses []netip.Addr
}

func (o *offer) decode(b []byte) (ok bool) {
	return json.Unmarshal(b, o) == nil && len(o.Addresses) <= maxAddresses && !slices.Contains(o.Addresses, netip.Addr{})
}

func (d *device) meet(ctx context.Context, h hal.Handshake) (*net.TCPConn, error) {
	var mine, theirs offer
	_, _ = rand.Read(mine.Secret[:]) // never fails
	for _, p := range d.addresses[:min(len(d.addresses), maxAddresses)] {
		mine.Addresses = append(mine.Addresses, p.Addr())
	}
	listener, err := listen(d.ports)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	mine.Port = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	encoded, _ := json.Marshal(mine) // it cannot fail for this type
	if encoded, err = h.Swap(ctx, encoded); err != nil {
		return nil, err
	} else if !theirs.decode(encoded) {
		return nil, fmt.Errorf("%w: its offer makes no sense", hal.ErrProtocol)
	} else if slices.Compare(mine.Secret[:], theirs.Secret[:]) < 0 {
		return d.dialAny(ctx, mine, theirs)
	}
	return admit(ctx, listener, mine, theirs)
}

// candidates orders the peer's addresses: first those on a subnet of this device.
// One that this host has too, such as loopback or a container bridge's, cannot lead
// to another host, so those count only if the peer has no others.
func (d *device) candidates(theirs []netip.Addr) []netip.Addr {
	foreign := slices.DeleteFunc(slices.Clone(theirs), func(a netip.Addr) bool {
		return a.IsLoopback() || slices.ContainsFunc(d.local, func(p netip.Prefix) bool { return p.Addr() == a })
	})
	if len(foreign) > 0 {
		theirs = foreign
	}
	var near, far []netip.Addr
	for _, a := range theirs {
		if a.IsLoopback() {
			return []netip.Addr{a}
		} else if slices.ContainsFunc(d.addresses, func(p netip.Prefix) bool { return p.Contains(a) }) {
			near = append(near, a)
		} else {
			far = append(far, a)
		}
	}
	return append(near, far...)
}

// dialAny starts on each address a little after the one before, and keeps the first that proves right.
func (d *device) dialAny(ctx context.Context, mine, theirs offer) (won *net.TCPConn, err error) {
	ctx, cancel := context.WithTimeout(ctx, dialTime)
	defer cancel()
	var tries sync.WaitGroup
	var first sync.Once
	addresses := d.candidates(theirs.Addresses)
	errs := make([]error, len(addresses))
	for i, a := range addresses {
		failed := make(chan struct{})
		tries.Go(func() {
			sock, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(a, theirs.Port))
			if err == nil {
				err = prove(ctx, sock, theirs.Secret[:], mine.Secret[:])
			}
			if errs[i] = err; err != nil {
				close(failed)
			} else if first.Do(func() { won = sock; cancel() }); won != sock {
				_ = sock.Close()
			}
		})
		select {
		case <-failed:
		case <-ctx.Done():
		case <-time.After(stagger):
		}
	}
	if tries.Wait(); won == nil {
		return nil, fmt.Errorf("%w: none of its addresses %v can be reached; DOORBELL_DEVICE names an interface: %v", hal.ErrPeerLost, addresses, errors.Join(errs...))
	}
	_, _ = won.Write([]byte{1}) // a failure shows at the next read
	return won, nil
}

// prove says one thing and expects to hear another. It closes the socket if that fails.
func prove(ctx context.Context, sock *net.TCPConn, say, want []byte) error {
	keep := context.AfterFunc(ctx, func() { _ = sock.Close() })
	heard := make([]byte, len(want))
	_, _ = sock.Write(say) // a failure shows at the read
	if _, err := io.ReadFull(sock, heard); !keep() || subtle.ConstantTimeCompare(heard, want) == 0 {
		return errors.Join(fmt.Errorf("%v is somebody else", sock.RemoteAddr()), err, sock.Close())
	}
	return nil
}

// admit takes callers until one proves to be the peer.
func admit(ctx context.Context, listener *net.TCPListener, mine, theirs offer) (won *net.TCPConn, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	var callers sync.WaitGroup
	var first sync.Once
	for sock, err := listener.AcceptTCP(); err == nil; sock, err = listener.AcceptTCP() {
		callers.Go(func() {
			ctx, stop := context.WithTimeout(ctx, dialTime)
			defer stop()
			if prove(ctx, sock, nil, mine.Secret[:]) == nil && prove(ctx, sock, theirs.Secret[:], []byte{1}) == nil {
				first.Do(func() { won = sock; cancel() })
			}
		})
	}
	cancel()
	if callers.Wait(); won == nil {
		return nil, fmt.Errorf("%w: it did not call on port %d", hal.ErrPeerLost, mine.Port)
	}
	return won, nil
}

// listen takes the first port of the range that is free, for the length of one Connect.
func listen(ports [2]int) (listener *net.TCPListener, err error) {
	for port := ports[0]; port <= ports[1]; port++ {
		if listener, err = net.ListenTCP("tcp", &net.TCPAddr{Port: port}); err == nil {
			return listener, nil
		}
	}
	return nil, fmt.Errorf("no port from %d to %d is free: %w", ports[0], ports[1], err)
}
