// Package roce is the reliable connection of RoCEv2: its packets, their frames, and
// the queue pair as a state machine. It does no I/O and has no clock. The caller
// hands it packets and the time, and asks what to send.
package roce

import (
	"encoding/binary"
	"errors"
	"fmt"
)

var be = binary.BigEndian

// Opcode is the first byte of a packet.
type Opcode uint8

// The opcodes of the reliable connection.
const (
	opSendFirst Opcode = iota
	SendMiddle
	opSendLast
	opSendLastImm
	opSendOnly
	opSendOnlyImm
	opWriteFirst
	opWriteMiddle
	opWriteLast
	opWriteLastImm
	opWriteOnly
	opWriteOnlyImm
	opReadRequest
	opReadFirst
	opReadMiddle
	opReadLast
	opReadOnly
	opAck
	opAtomicAck
	opCompareSwap
	opFetchAdd

	otherTransports Opcode = 32 // and above
)

// traits say where a packet stands in its message, and which headers it has.
type traits uint8

// The traits. The headers are in the order in which they follow the base header.
const (
	isFirst traits = 1 << iota
	isLast
	hasRange    // RETH: Addr, RKey and Length
	hasOperands // AtomicETH: Addr, RKey, Operand and Compare
	hasSyndrome // AETH: Syndrome and MSN
	hasResult   // AtomicAckETH: Operand
	hasImm
	bare // it has no payload

	only = isFirst | isLast
)

var opcodes = [256]struct {
	traits
	name string
}{
	opSendFirst:    {isFirst, "send-first"},
	SendMiddle:     {0, "send-middle"},
	opSendLast:     {isLast, "send-last"},
	opSendLastImm:  {isLast | hasImm, "send-last"},
	opSendOnly:     {only, "send"},
	opSendOnlyImm:  {only | hasImm, "send"},
	opWriteFirst:   {isFirst | hasRange, "write-first"},
	opWriteMiddle:  {0, "write-middle"},
	opWriteLast:    {isLast, "write-last"},
	opWriteLastImm: {isLast | hasImm, "write-last"},
	opWriteOnly:    {only | hasRange, "write"},
	opWriteOnlyImm: {only | hasRange | hasImm, "write"},
	opReadRequest:  {only | hasRange | bare, "read"},
	opReadFirst:    {isFirst | hasSyndrome, "data-first"},
	opReadMiddle:   {0, "data-middle"},
	opReadLast:     {isLast | hasSyndrome, "data-last"},
	opReadOnly:     {only | hasSyndrome, "data"},
	opAck:          {hasSyndrome | bare, "ack"},
	opAtomicAck:    {hasSyndrome | hasResult | bare, "atomic-ack"},
	opCompareSwap:  {only | hasOperands | bare, "compare-swap"},
	opFetchAdd:     {only | hasOperands | bare, "fetch-add"},
}

// Is reports whether o has any of the traits.
func (o Opcode) Is(t traits) bool { return opcodes[o].traits&t != 0 }

func (o Opcode) String() string {
	if o > opFetchAdd {
		return fmt.Sprintf("opcode-%#02x", uint8(o))
	}
	return opcodes[o].name
}

// Syndrome is what an acknowledgement says.
type Syndrome uint8

const (
	syndromeAck  Syndrome = 0x1f // with no limit on credit
	syndromeRNR  Syndrome = 0x20 // plus the code of the time to wait
	nakSequence  Syndrome = 0x60
	nakInvalid   Syndrome = 0x61
	nakAccess    Syndrome = 0x62
	nakOperation Syndrome = 0x63
)

// OK reports whether s is a plain acknowledgement.
func (s Syndrome) OK() bool { return s < syndromeRNR }

func (s Syndrome) notReady() bool { return s&^0x1f == syndromeRNR }

func (s Syndrome) String() string {
	switch {
	case s.OK():
		return "ok"
	case s.notReady():
		return "receiver not ready"
	case s >= nakSequence && s <= nakOperation:
		return [...]string{"out of sequence", "invalid request", "access denied", "remote failure"}[s-nakSequence]
	}
	return fmt.Sprintf("syndrome %#02x", uint8(s))
}

const (
	// BaseSize is the size of the header that every packet has, the BTH.
	BaseSize = 12

	// QPOffset is where the three bytes of the destination's number are in it.
	QPOffset = 5

	psnMask      = 1<<24 - 1
	defaultPKey  = 0xffff
	maxExtension = 20 // of a packet with a payload
)

// Packet is what UDP carries, less the ICRC. Its opcode's traits say which fields count.
type Packet struct {
	Opcode   Opcode
	AckReq   bool
	Syndrome Syndrome
	PKey     uint16
	QP, PSN  uint32 // of 24 bits, as is MSN
	MSN, Imm uint32

	RKey, Length           uint32
	Addr, Operand, Compare uint64

	Payload []byte
}

// Why a packet is refused.
var (
	ErrMalformed = errors.New("it is cut short, or its headers disagree")
	ErrICRC      = errors.New("its ICRC is wrong")
)

// extensions holds the size of each opcode's further headers.
var extensions = func() (sizes [256]uint8) {
	for o := range sizes {
		for trait, size := range map[traits]uint8{hasRange: 16, hasOperands: 28, hasSyndrome: 4, hasResult: 8, hasImm: 4} {
			if Opcode(o).Is(trait) {
				sizes[o] += size
			}
		}
	}
	return sizes
}()

// HeaderSize returns the size of all the headers of a packet.
func (o Opcode) HeaderSize() int { return BaseSize + int(extensions[o]) }

// Decode reads b, to which the payload then points.
func (p *Packet) Decode(b []byte) error {
	if len(b) < BaseSize || len(b)%4 != 0 || b[1]&0x0f != 0 { // the last is the version
		return ErrMalformed
	}
	o := Opcode(b[0])
	start, end := o.HeaderSize(), len(b)-int(b[1]>>4&3)
	if end < start || o.Is(bare) && len(b) > start {
		return ErrMalformed
	}
	*p = Packet{Opcode: o, AckReq: b[8]&0x80 != 0, PKey: be.Uint16(b[2:]), QP: be.Uint32(b[4:]) & psnMask, PSN: be.Uint32(b[8:]) & psnMask, Payload: b[start:end]}
	switch h := b[BaseSize:]; {
	case o.Is(hasRange):
		p.Addr, p.RKey, p.Length = be.Uint64(h), be.Uint32(h[8:]), be.Uint32(h[12:])
	case o.Is(hasOperands):
		p.Addr, p.RKey, p.Operand, p.Compare = be.Uint64(h), be.Uint32(h[8:]), be.Uint64(h[12:]), be.Uint64(h[20:])
	case o.Is(hasSyndrome):
		if p.Syndrome, p.MSN = Syndrome(h[0]), be.Uint32(h)&psnMask; o.Is(hasResult) {
			p.Operand = be.Uint64(h[4:])
		}
	}
	if o.Is(hasImm) {
		p.Imm = be.Uint32(b[start-4:])
	}
	return nil
}

// encodeHeaders writes all but the payload, and returns where that starts and where its padding ends.
func (p *Packet) encodeHeaders(b []byte) (start, end int) {
	o, pad := p.Opcode, -len(p.Payload)&3
	start = o.HeaderSize()
	end = start + len(p.Payload) + pad
	be.PutUint32(b[end-4:], 0) // the padding; what else this covers is written after it
	be.PutUint32(b, uint32(o)<<24|uint32(pad)<<20|uint32(p.PKey))
	be.PutUint32(b[4:], p.QP&psnMask)
	if be.PutUint32(b[8:], p.PSN&psnMask); p.AckReq {
		b[8] = 0x80
	}
	switch h := b[BaseSize:]; {
	case o.Is(hasRange):
		be.PutUint64(h, p.Addr)
		be.PutUint64(h[8:], uint64(p.RKey)<<32|uint64(p.Length))
	case o.Is(hasOperands):
		be.PutUint64(h, p.Addr)
		be.PutUint32(h[8:], p.RKey)
		be.PutUint64(h[12:], p.Operand)
		be.PutUint64(h[20:], p.Compare)
	case o.Is(hasSyndrome):
		if be.PutUint32(h, uint32(p.Syndrome)<<24|p.MSN&psnMask); o.Is(hasResult) {
			be.PutUint64(h[4:], p.Operand)
		}
	}
	if o.Is(hasImm) {
		be.PutUint32(b[start-4:], p.Imm)
	}
	return start, end
}

// distance returns how far the sequence number a is ahead of b.
func distance(a, b uint32) int { return int(int32((a-b)<<8) >> 8) }
