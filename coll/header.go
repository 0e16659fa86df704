package coll

import (
	"encoding/binary"
	"fmt"

	"github.com/doorbell/doorbell/internal/kernel"
)

// header starts every message, as three little-endian words. The purpose of a kindValues follows it.
type header struct {
	group  uint64
	number uint32 // of the call, within its group
	role   role
	signature
}

const headerSize = 24

type role uint8

const (
	roleData   role = iota
	roleProbe       // it carries only the signature, for the receiver to check
	roleNotice      // the group is broken from this call on; the data is the error
	roleCut         // messages of the sender, up to this call, may have been lost with a connection
)

// signature is what all ranks must agree on.
type signature struct {
	root uint32
	what uint64 // the size in 48 bits, then the kind, the operation and the type in 4 each
}

const roleShift = 60

func (c *Call) signature() signature {
	return signature{uint32(c.root), uint64(c.size()) | uint64(c.kind)<<48 | uint64(c.op.code)<<52 | uint64(c.element)<<56}
}

func (s signature) kind() Kind           { return Kind(s.what >> 48 % 16) }
func (s signature) element() kernel.Type { return kernel.Type(s.what >> 56 % 16) }

// count returns the elements in the size.
func (s signature) count() int {
	if !(&kernel.Combiner{Type: s.element()}).Valid() {
		return 0
	}
	return int(s.what%(1<<48)) / s.element().Size()
}

func (s signature) describe(purpose string) string {
	kind, op := s.kind(), kernel.Op(s.what>>52%16)
	switch kind {
	case kindValues:
		return fmt.Sprintf("%q", purpose)
	case KindBarrier, kindSplit:
		return kind.String()
	}
	text := fmt.Sprintf("%v of %d %v", kind, s.count(), s.element())
	if op == userOp {
		text += " with a function"
	} else if kind.reduces() {
		text += " with " + op.String()
	}
	if kind.rooted() {
		text += fmt.Sprint(" at root ", s.root)
	}
	return text
}

func (h *header) append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint64(b, h.group)
	b = binary.LittleEndian.AppendUint64(b, uint64(h.root)<<32|uint64(h.number))
	return binary.LittleEndian.AppendUint64(b, uint64(h.role)<<roleShift|h.what)
}

// parse takes at least headerSize bytes.
func (h *header) parse(b []byte) {
	second, third := binary.LittleEndian.Uint64(b[8:]), binary.LittleEndian.Uint64(b[16:])
	h.group, h.number, h.root = binary.LittleEndian.Uint64(b), uint32(second), uint32(second>>32)
	h.role, h.what = role(third>>roleShift), third%(1<<roleShift)
}

// before compares the numbers of calls, which may have wrapped.
func before(a, b uint32) bool { return int32(a-b) < 0 }
