package roce

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/kernel"
)

// Port is RoCEv2's UDP port.
const Port = 4791

// The sizes of what surrounds a packet.
const (
	EthernetSize = 14
	TagSize      = 4 // of a VLAN
	IPv4Size     = 20
	IPv6Size     = 40
	UDPSize      = 8
	ICRCSize     = 4
)

// FrameSize returns the size of the largest frame with that MTU.
func FrameSize(mtu int) int {
	return EthernetSize + TagSize + IPv6Size + UDPSize + BaseSize + maxExtension + mtu + ICRCSize
}

// MTU returns the largest payload, a power of two from 256 to 4096, whose packets fit
// a link's MTU. It returns 0 if there is none.
func MTU(link int, from netip.Addr) int {
	room := link - ipSize(from.Unmap().Is4()) - UDPSize - BaseSize - maxExtension - ICRCSize
	for mtu := 4096; mtu >= 256; mtu /= 2 {
		if mtu <= room {
			return mtu
		}
	}
	return 0
}

func ipSize(v4 bool) int {
	if v4 {
		return IPv4Size
	}
	return IPv6Size
}

// Path is the way to a peer.
type Path struct {
	SourceMAC, NextMAC [6]byte
	VLAN               uint16 // the tag's priority and id, if Tagged
	Tagged             bool
	Source, Target     netip.Addr
	TrafficClass       uint8
	SourcePort         uint16 // it only spreads connections over links and queues
}

// Framer wraps packets for one Path.
type Framer struct {
	header  []byte // Ethernet, IP and UDP, with no lengths
	ip      int    // where IP starts in it
	v4      bool
	sum     uint32 // of the IPv4 header's words
	checker Checker
}

// NewFramer lays the headers out.
func NewFramer(p Path) Framer {
	const hops, dontFragment = 64, 0x4000
	source, target := p.Source.Unmap(), p.Target.Unmap()
	f := Framer{v4: source.Is4()}
	h := append(p.NextMAC[:], p.SourceMAC[:]...)
	if p.Tagged {
		h = be.AppendUint32(h, unix.ETH_P_8021Q<<16|uint32(p.VLAN))
	}
	if f.ip = len(h) + 2; f.v4 {
		h = append(be.AppendUint16(h, unix.ETH_P_IP), 0x45, p.TrafficClass, 0, 0, 0, 0, dontFragment>>8, 0, hops, unix.IPPROTO_UDP, 0, 0)
	} else {
		h = append(be.AppendUint32(be.AppendUint16(h, unix.ETH_P_IPV6), 6<<28|uint32(p.TrafficClass)<<20), 0, 0, unix.IPPROTO_UDP, hops)
	}
	h = append(append(h, source.AsSlice()...), target.AsSlice()...)
	for i := f.ip; i < len(h); i += 2 {
		f.sum += uint32(be.Uint16(h[i:]))
	}
	f.header = be.AppendUint64(h, uint64(p.SourcePort)<<48|Port<<32) // UDP's checksum stays 0
	return f
}

// Wrap writes p as a frame, and returns its size.
func (f *Framer) Wrap(frame []byte, p *Packet) int {
	body := frame[copy(frame, f.header):]
	start, end := p.encodeHeaders(body)
	kernel.Copy(body[start:], p.Payload)

	udp, ip := uint16(UDPSize+end+ICRCSize), frame[f.ip:]
	if be.PutUint16(frame[len(f.header)-4:], udp); f.v4 {
		sum := f.sum + uint32(IPv4Size+udp)
		sum = sum>>16 + sum&0xffff
		be.PutUint16(ip[2:], IPv4Size+udp)
		be.PutUint16(ip[10:], ^uint16(sum>>16+sum))
	} else {
		be.PutUint16(ip[4:], udp)
	}
	end += len(f.header)
	binary.LittleEndian.PutUint32(frame[end:], f.checker.icrc(frame[f.ip:end], f.v4))
	return end + ICRCSize
}

// Checker is the scratch memory for working out an ICRC. Changing a frame in place
// would take its cache lines from the core that is to fill it again.
type Checker struct{ start [128]byte }

// icrc covers a packet from its IP header on, with ones in place of InfiniBand's link header
// and of what a router may change.
func (c *Checker) icrc(packet []byte, v4 bool) uint32 {
	const lead = 8
	be.PutUint64(c.start[:], 1<<64-1)
	ip := c.start[lead:]
	n := copy(ip, packet)
	if v4 {
		ip[1], ip[8], ip[10], ip[11] = 0xff, 0xff, 0xff, 0xff // class, hops and checksum
	} else {
		ip[0], ip[1], ip[2], ip[3], ip[7] = 0x6f, 0xff, 0xff, 0xff, 0xff // class, flow and hops
	}
	udp := ip[ipSize(v4):]
	udp[6], udp[7], udp[UDPSize+4] = 0xff, 0xff, 0xff // checksum, and the base header's marks of congestion
	return crc32.Update(crc32.ChecksumIEEE(c.start[:lead+n]), crc32.IEEETable, packet[n:])
}

// Unwrap reads the packet in an Ethernet frame, and returns its source address as a GID.
// After ErrICRC, p holds what the packet says.
func (c *Checker) Unwrap(frame []byte, p *Packet) (source [16]byte, err error) {
	at := EthernetSize
	if len(frame) < at+TagSize+IPv4Size {
		return source, ErrMalformed
	}
	if be.Uint16(frame[at-2:]) == unix.ETH_P_8021Q {
		at += TagSize
	}
	var size int // from the IP header on; Ethernet may have padded it
	ip, v4 := frame[at:], be.Uint16(frame[at-2:]) == unix.ETH_P_IP
	switch {
	case v4 && ip[0] == 0x45 && ip[9] == unix.IPPROTO_UDP && be.Uint16(ip[6:])&0x3fff == 0: // no options, and no fragment
		size, source = int(be.Uint16(ip[2:])), [16]byte{10: 0xff, 0xff, ip[12], ip[13], ip[14], ip[15]}
	case be.Uint16(frame[at-2:]) == unix.ETH_P_IPV6 && len(ip) >= IPv6Size && ip[0]>>4 == 6 && ip[6] == unix.IPPROTO_UDP:
		size, source = IPv6Size+int(be.Uint16(ip[4:])), [16]byte(ip[8:])
	}
	if size > len(ip) || size < ipSize(v4)+UDPSize+BaseSize+ICRCSize {
		return source, ErrMalformed
	}
	udp := ip[ipSize(v4):size]
	if be.Uint16(udp[2:]) != Port || int(be.Uint16(udp[4:])) != len(udp) {
		return source, ErrMalformed
	}
	end := size - ICRCSize
	if err = p.Decode(udp[UDPSize : len(udp)-ICRCSize]); err == nil && c.icrc(ip[:end], v4) != binary.LittleEndian.Uint32(ip[end:]) {
		err = ErrICRC
	}
	return source, err
}
