//go:build cgo

package efa

import (
	"bytes"
	"encoding/binary"
	"errors"
	"reflect"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

// A packet reaches only the connection that its header names, and only while that is open.
// A message's bytes come whole, an event rises once, and any other kind ends that connection alone.
func FuzzPacket(f *testing.F) {
	const open, ended, reported = 0x0102030405060700, 0x1102030405060700, 0x0102030405060800
	for _, id := range []uint64{open, ended, reported, 0} {
		for _, kind := range []uint64{kindMessage, kindEvent, kindHangUp, kindMask} {
			f.Add(append(binary.LittleEndian.AppendUint64(nil, id|kind), "data"...), uint32(7))
		}
	}
	f.Add(binary.LittleEndian.AppendUint64(nil, open), uint32(0))
	f.Add(binary.LittleEndian.AppendUint64(nil, open)[:headerSize-1], uint32(0))
	f.Fuzz(func(t *testing.T, packet []byte, imm uint32) {
		p := &port{device: new(device), byID: map[uint64]*conn{open: {name: 1}, ended: {name: 2, ended: true}, reported: {name: 3, reported: true}}}
		lent := p.deliver(bytes.Clone(packet), imm)
		got := make([]hal.Completion, 2)
		got = got[:p.cq.Drain(got)]

		names := func(id uint64) bool {
			return len(packet) >= headerSize && bytes.Equal(packet[1:headerSize], binary.LittleEndian.AppendUint64(nil, id)[1:])
		}
		message, event := names(open) && packet[0] == kindMessage, names(open) && packet[0] == kindEvent
		if lent != message || (len(got) == 1) != (message || event) || len(got) > 1 {
			t.Fatalf("it gave %+v, and lent the buffer: %v", got, lent)
		}
		if message && (got[0].Kind != hal.Message || got[0].Conn != 1 || got[0].Imm != imm || !bytes.Equal(got[0].Data, packet[headerSize:])) {
			t.Errorf("the message is %+v", got[0])
		}
		var raised hal.CQ
		want := make([]hal.Completion, 1)
		raised.Raise(imm)
		if raised.Drain(want); event && !reflect.DeepEqual(got, want) {
			t.Errorf("the event is %+v, not %+v", got, want)
		}
		for id, c := range p.byID {
			heard := names(id) && id == open
			if c.answered != heard || c.gone != (names(id) && packet[0] == kindHangUp) || errors.Is(c.err, hal.ErrPeerLost) != (heard && !message && !event) {
				t.Errorf("connection %#x is %+v", id, c)
			}
		}
	})
}
