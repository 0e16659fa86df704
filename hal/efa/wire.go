package efa

import (
	"encoding/binary"
	"fmt"

	"github.com/doorbell/doorbell/hal"
)

// Every packet is a SEND with immediate that starts with 64 bits, little-endian: the receiver's
// id for the connection, with the packet's kind in place of its low byte. Ids are random,
// so a late packet of an earlier connection, or of an earlier process, finds none.
const (
	headerSize = 8
	kindMask   = 0xff
)

const (
	kindMessage = iota
	kindEvent   // a put with no data, for which a device might still want keys
	kindHangUp
)

const version = 1

// address is one end of a connection. A device gives a queue pair's number out again
// at once, and refuses a packet for the earlier one only because its random QKey differs.
type address struct {
	Version  uint8
	GID      [16]byte
	QP, QKey uint32
	ID       uint64
}

func (a address) encode() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, a) // its size is fixed
	return b
}

func decodeAddress(b []byte) (a address, err error) {
	if n, err := binary.Decode(b, binary.LittleEndian, &a); err != nil || n != len(b) || a.Version != version || a.QP >= 1<<16 || a.ID&kindMask != 0 {
		return a, fmt.Errorf("%w: its %d bytes are no EFA address of version %d", hal.ErrProtocol, len(b), version)
	}
	return a, nil
}

// The device's codes for how a request ended. The statuses of verbs do not tell them all apart.
const (
	codeFlushed      = 1
	codeBadKey       = 7
	codeNoQueuePair  = 9
	codeNotReady     = 10
	codeStopped      = 13
	codeUnknownPeer  = 14
	codeNeverReached = 15
)

const securityGroup = "both instances need a security group with inbound and outbound rules that allow all traffic " +
	"to and from that group itself, which 0.0.0.0/0 does not do for EFA; and they must share an availability zone"

// explain says what a code means to the user, or returns "" if it is not known to mean more than its status.
func explain(code uint32) string {
	return map[uint32]string{
		codeFlushed:      "its reads and writes were given up, to take back memory from those to a peer that had stalled",
		codeNoQueuePair:  "the peer's process has ended or closed its Worker",
		codeStopped:      "the peer's device has stopped answering; check that its instance runs, and whether its security group has changed",
		codeUnknownPeer:  "the peer has ended the connection",
		codeNeverReached: "the peer's device has never answered: " + securityGroup,
	}[code]
}
