// Package rcwire is what two devices must agree on to share a reliable connection,
// whatever backend drives each. All numbers are big-endian, as on the wire itself.
//
// Connecting is the three swaps of [Meet]. After that:
//
//   - A message is a SEND with immediate, of at most [FrameSize] bytes.
//   - A put is an RDMA WRITE. With an immediate it raises that destination event.
//   - A put to a NIC is known to be visible once a later READ or atomic has completed.
//     If none is due, the origin reads the byte that the peer's Address offers.
//   - Gets and atomics are the transport's own, at the addresses of a [Key].
package rcwire

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/doorbell/doorbell/hal"
)

const version = 1

// FrameSize is the size of every receive buffer.
const FrameSize = 8 << 10

// RoCE returns the name of the wire that a RoCE GID is on. Version 1 is not IP,
// and the two IP versions do not reach each other.
func RoCE(gid netip.Addr, v2 bool) string {
	switch {
	case !v2:
		return "rc/roce-v1"
	case gid.Is4In6():
		return "rc/roce-v2/ipv4"
	}
	return "rc/roce-v2/ipv6"
}

// InfiniBand returns the name of the wire of an InfiniBand subnet.
func InfiniBand(gid netip.Addr) string {
	return fmt.Sprintf("rc/infiniband/%x", gid.AsSlice()[:8])
}

// Address is one end of a connection.
type Address struct {
	QP, PSN   uint32 // of 24 bits; PSN is that of the first packet that it sends
	GID       [16]byte
	LID       uint16
	MTU       uint16 // the largest that it can take
	ReadsIn   uint8  // how many reads and atomics it serves at once
	NeedsGRH  bool
	FlushAddr uint64 // a byte that the peer may read, or 0 if a WRITE is visible once it is acknowledged
	FlushKey  uint32

	// AcksUnasked says that it soon acknowledges packets that do not ask for it, which NICs need not do.
	AcksUnasked bool
}

// Encode returns the bytes of a.
func (a Address) Encode() []byte { return encode(a) }

// DecodeAddress checks a peer's address.
func DecodeAddress(b []byte) (a Address, err error) {
	if !decode(b, &a) {
		return a, fmt.Errorf("%w: its %d bytes are no address of RC version %d", hal.ErrProtocol, len(b), version)
	}
	if a.QP>>24 != 0 || a.PSN>>24 != 0 || !validMTU(a.MTU) || a.ReadsIn == 0 {
		return a, fmt.Errorf("%w: its address is %+v", hal.ErrProtocol, a)
	}
	return a, nil
}

func validMTU(n uint16) bool { return n >= 256 && n <= 4096 && n&(n-1) == 0 }

// Meet is one end's part in connecting. The ends swap their addresses; then the MTU that route
// finds for the way to the other; then nothing, which says that ready has returned and so
// the queue pair can receive. ready gets the peer's address with the least of the MTUs.
func Meet(ctx context.Context, h hal.Handshake, mine Address, route func(peer Address) (mtu uint16, err error), ready func(peer Address) error) error {
	encoded, err := h.Swap(ctx, mine.Encode())
	if err != nil {
		return err
	}
	peer, err := DecodeAddress(encoded)
	if err != nil {
		return err
	}
	var there, back uint16
	if there, err = route(peer); err != nil {
		return err
	}
	if encoded, err = h.Swap(ctx, encode(there)); err != nil {
		return err
	}
	if !decode(encoded, &back) || !validMTU(back) {
		return fmt.Errorf("%w: %x is no MTU", hal.ErrProtocol, encoded)
	}
	peer.MTU = min(mine.MTU, peer.MTU, there, back)
	if err = ready(peer); err == nil {
		_, err = h.Swap(ctx, nil)
	}
	return err
}

// Key names registered memory.
type Key struct {
	Addr, Size uint64
	RKey       uint32
	Access     hal.Access
}

// Encode returns the bytes of k.
func (k Key) Encode() []byte { return encode(k) }

// DecodeKey checks the form of a key.
func DecodeKey(b []byte) (k Key, err error) {
	if !decode(b, &k) || hal.CheckRegion(int(k.Size), k.Access) != nil || k.Addr+k.Size < k.Addr {
		return k, fmt.Errorf("%w: these %d bytes are no key of RC version %d", hal.ErrKey, len(b), version)
	}
	return k, nil
}

// Import is hal.Device's. The Handle is a *Key.
func Import(encoded []byte) (*hal.Remote, error) {
	key, err := DecodeKey(encoded)
	if err != nil {
		return nil, err
	}
	return &hal.Remote{Size: key.Size, Access: key.Access, Handle: &key}, nil
}

// Target returns the address and the key that d is aimed at. A misaligned atomic
// is an error here, since at the target it would end the connection.
func Target(d *hal.Descriptor, peer *Address) (addr uint64, rkey uint32, err error) {
	if d.Remote == nil {
		return peer.FlushAddr, peer.FlushKey, nil
	}
	key := d.Remote.Handle.(*Key)
	if addr = key.Addr + d.Offset; d.Atomic() && addr%8 != 0 {
		err = errAlign
	}
	return addr, key.RKey, err
}

var errAlign = fmt.Errorf("%w: the word's address at the target is no multiple of 8", hal.ErrAlign)

// ErrRefused ends a request whose key, range or access the target has refused.
var ErrRefused = fmt.Errorf("%w: the target's NIC has refused it", hal.ErrKey)

func encode(v any) []byte {
	b, _ := binary.Append([]byte{version}, binary.BigEndian, v) // its size is fixed
	return b
}

func decode(b []byte, v any) bool {
	if len(b) != 1+binary.Size(v) || b[0] != version {
		return false
	}
	_, err := binary.Decode(b[1:], binary.BigEndian, v)
	return err == nil
}
