package soft

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/doorbell/doorbell/hal"
)

// A frame is what two ports say to each other. Its immediate value holds the kind in bits 0
// to 7, flags or a status in bits 8 to 15, and an acknowledgement's count above.
// Its bytes are the kind's little-endian 64-bit arguments, then any payload.
//
// A target answers requests in the order of their arrival, so answers need not
// name them.
type kind uint8

const (
	kindPut         kind = iota // region, offset, bytes left including these, event; payload
	kindGet                     // region, offset, length
	kindFetchAdd                // region, offset, operand
	kindCompareSwap             // region, offset, operand, compare
	kindServe                   // region, length of the reply; payload
	kindAbort                   // ends a cancelled request, or takes its place
	kindLease                   // region
	kindMessage                 // the immediate value; payload
	kindAck                     // ends count requests with one status
	kindValue                   // the former word; ends an atomic
	kindData                    // payload; ends a get or a service once it has all its bytes
	kindCredit                  // bytes of messages that the owner has taken
	kindRecall                  // region
	kindReturn                  // region
	kindGoodbye                 // the port has closed or disconnected
	kinds
)

var argCount = [kinds]int{kindPut: 4, kindGet: 3, kindFetchAdd: 3, kindCompareSwap: 4, kindServe: 2, kindValue: 1,
	kindLease: 1, kindMessage: 1, kindCredit: 1, kindRecall: 1, kindReturn: 1}

const (
	maxArgs = 4

	// Overhead is how many bytes of a wire's send go to a frame's arguments.
	Overhead = 8 * maxArgs
)

// Flags of a put, and of a message.
const (
	flagRaise       = 1 << iota // raise the event after the last byte
	flagNoRegion                // there is nothing to write
	flagLazy                    // the answer can wait for the next one
	flagAcknowledge             // the message is a request too
)

type frame struct {
	kind    kind
	flags   uint8
	count   uint16
	args    [maxArgs]uint64
	header  []byte // a message's, before its payload
	payload []byte
}

// encode returns the immediate value, and the bytes that go before the payload.
func (f *frame) encode(scratch *[Overhead + hal.MaxHeader]byte) (imm uint32, header []byte) {
	n := argCount[f.kind]
	for i, arg := range f.args[:n] {
		binary.LittleEndian.PutUint64(scratch[8*i:], arg)
	}
	return uint32(f.kind) | uint32(f.flags)<<8 | uint32(f.count)<<16, append(scratch[:8*n], f.header...)
}

func (f *frame) decode(imm uint32, data []byte) error {
	f.kind, f.flags, f.count = kind(imm), uint8(imm>>8), uint16(imm>>16)
	if f.kind >= kinds {
		return fmt.Errorf("%w: frame of unknown kind %d", hal.ErrProtocol, f.kind)
	}
	n := argCount[f.kind]
	if len(data) < 8*n {
		return fmt.Errorf("%w: frame of kind %d is cut short at %d bytes", hal.ErrProtocol, f.kind, len(data))
	}
	for i := range n {
		f.args[i] = binary.LittleEndian.Uint64(data[8*i:])
	}
	f.payload = data[8*n:]
	return nil
}

// status is how a request ended at its target.
type status uint8

const (
	statusOK status = iota
	statusKey
	statusRange
	statusAlign
	statusAccess
	statusFull
	statusMixed
	statusInvalid
	statuses
)

var statusErrors = [statuses]error{
	statusKey:     fmt.Errorf("%w: the target has no such region; it may have been withdrawn", hal.ErrKey),
	statusRange:   fmt.Errorf("%w: past the end of the target's region", hal.ErrRange),
	statusAlign:   fmt.Errorf("%w: the word's address at the target is no multiple of its size", hal.ErrAlign),
	statusAccess:  fmt.Errorf("%w: the target's region is read-only", hal.ErrAccess),
	statusFull:    fmt.Errorf("%w: the target has %d different events unpolled", hal.ErrFull, hal.MaxRaised),
	statusInvalid: fmt.Errorf("%w: the target's region has no service, or that refused the request", hal.ErrInvalid),
	statusMixed:   fmt.Errorf("%w: the region's atomics are left to NICs, and this rank's has none", hal.ErrUnusable),
}

func statusOf(err error) status {
	for s := statusKey; s < statuses; s++ {
		if errors.Is(err, errors.Unwrap(statusErrors[s])) {
			return s
		}
	}
	return statusInvalid
}
