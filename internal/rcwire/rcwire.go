// Package rcwire is what two devices must agree on to share a reliable connection,
// whatever backend drives each. All numbers are big-endian, as on the wire itself.
//
// Connecting is two swaps: an [Address], and then nothing, which says that the
// queue pair is ready. After that:
//
//   - A message is a SEND with immediate, of at most [FrameSize] bytes.
//   - A put is an RDMA WRITE. With an immediate it raises that destination event.
//   - A put to a NIC is known to be visible once a later READ or atomic has completed.
//     If none is due, the origin reads the byte that the peer's Address offers.
//   - Gets and atomics are the transport's own, at the addresses of a [Key].
package rcwire

import (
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
	MTU       uint16 // the largest that it can take; the smaller end's is used
	ReadsIn   uint8  // how many reads and atomics it serves at once
	NeedsGRH  bool
	FlushAddr uint64 // a byte that the peer may read, or 0 if a WRITE is visible once it is acknowledged
	FlushKey  uint32
}

// Encode returns the bytes of a.
func (a Address) Encode() []byte { return encode(a) }

// DecodeAddress checks a peer's address.
func DecodeAddress(b []byte) (a Address, err error) {
	if !decode(b, &a) {
		return a, fmt.Errorf("%w: its %d bytes are no address of RC version %d", hal.ErrProtocol, len(b), version)
	}
	if a.QP>>24 != 0 || a.PSN>>24 != 0 || a.MTU < 256 || a.MTU > 4096 || a.MTU&(a.MTU-1) != 0 || a.ReadsIn == 0 {
		return a, fmt.Errorf("%w: its address is %+v", hal.ErrProtocol, a)
	}
	return a, nil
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
