//go:build cgo

package main

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/ibv"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// end is a queue pair with 64 receives of 100 bytes, and a region.
type end struct {
	*ibv.Context
	queues *ibv.Queues
	qp     *ibv.QP
	ibv.Arena
}

const qkey = 77

func open(device, access int) (e end) {
	e.Context = Must(ibv.Open(nameOf(device)))
	e.queues, e.Arena = Must(e.NewQueues(256, nil)), Must(e.NewArena(20_000, access))
	e.qp = Must(e.queues.NewSRD(Must(e.EFA()), 64, 64, qkey))
	OK(e.queues.Stock(64, 100))
	return e
}

// do posts the requests, and returns their completions as they came.
func (e end) do(requests ...ibv.Request) (got []ibv.Completion) {
	for _, r := range requests {
		e.queues.Add(e.qp, &r)
	}
	e.queues.Post(func(_ uint64, err error) { OK(err) })
	return e.await(len(requests))
}

func (e end) await(n int) (got []ibv.Completion) {
	for start := time.Now(); len(got) < n; time.Sleep(50 * time.Microsecond) {
		got = append(got, Must(e.queues.Poll(n-len(got)))...)
		Expect(time.Since(start) < testproc.Deadline, "%d of %d completions came", len(got), n)
	}
	return got
}

func TestEachMistakeHasItsCode(t *testing.T) {
	if !testproc.OnModel(t, "65 -devices 3 -timeout 50ms") {
		return
	}
	const all = ibv.LocalWrite | ibv.RemoteRead | ibv.RemoteWrite
	a, b := open(0, all), open(1, all)
	readOnly := Must(b.Register(b.Bytes, ibv.RemoteRead))
	handle := Must(a.NewHandle(gidOf(1)))
	try := func(what string, want uint32, opcode uint16, change func(r *ibv.Request)) {
		r := ibv.Request{
			Opcode: opcode, Local: a.Bytes[:100], LKey: a.LKey, Remote: ibv.Address(b.Bytes), RKey: b.RKey, To: &ibv.Peer{Handle: handle, QP: b.qp.Number, QKey: qkey},
		}
		if change != nil {
			change(&r)
		}
		if _, code := a.do(r)[0].Status(); code != want {
			t.Errorf("%s ended with the code %d, not %d", what, code, want)
		}
	}
	copy(a.Bytes, Pattern(100, 1))
	try("a write to one who has no handle for the origin", unknownPeer, ibv.Write, nil)
	Must(b.NewHandle(gidOf(0)))
	try("a wrong local key", badLocalKey, ibv.SendImm, func(r *ibv.Request) { r.LKey += 100 })
	try("memory outside the local key", badLocalKey, ibv.Read, func(r *ibv.Request) { r.Local = make([]byte, 1) })
	try("a send past the limit", tooLong, ibv.SendImm, func(r *ibv.Request) { r.Local = a.Bytes[:maxSend+1] })
	try("a send past its receive", receiveTooShort, ibv.SendImm, func(r *ibv.Request) { r.Local = a.Bytes[:101] })
	try("a local key for a remote one", badRemoteKey, ibv.Write, func(r *ibv.Request) { r.RKey = b.LKey })
	try("a write past the end", badRemoteKey, ibv.Write, func(r *ibv.Request) { r.Remote += uint64(len(b.Bytes)) - 99 })
	try("a read before the start", badRemoteKey, ibv.Read, func(r *ibv.Request) { r.Remote-- })
	try("a write to what is read-only", badRemoteKey, ibv.Write, func(r *ibv.Request) { r.RKey = readOnly.RKey })
	try("no such queue pair", badQueuePair, ibv.SendImm, func(r *ibv.Request) { r.To.QP++ })
	try("a wrong qkey", badQueuePair, ibv.Write, func(r *ibv.Request) { r.To.QKey++ })
	Expect(slices.Max(b.Bytes) == 0, "a request that failed has changed the target")
	try("a write with an immediate", success, ibv.WriteImm, func(r *ibv.Request) { r.Imm = 5 })
	n, imm, write := b.await(2)[1].Arrival()
	Expect(n == 100 && imm == 5 && write && bytes.HasPrefix(b.Bytes, Pattern(100, 1)), "it came as %d bytes with %d", n, imm)
	for range 62 {
		try("a send", success, ibv.SendImm, nil)
	}
	try("a send with no receive", notReady, ibv.SendImm, nil)
	testproc.Order(t, "cut")
	try("a peer that has stopped", peerStopped, ibv.Read, nil)
	try("a peer that never answered", neverReached, ibv.SendImm, func(r *ibv.Request) { r.To.Handle = Must(a.NewHandle(gidOf(2))) })
	Is(Err(a.NewHandle(gidOf(3))), unix.EINVAL)
	Is(a.Context.Close(), unix.EBUSY)
}

func TestAnOlderGenerationRefusesWhatItLacks(t *testing.T) {
	if testproc.OnModel(t, "65 -generation send") {
		e := open(0, ibv.LocalWrite)
		Is(Err(e.Register(e.Bytes, ibv.RemoteRead)), unix.EOPNOTSUPP)
		Expect(errors.Is(Err(e.queues.NewSRD(ibv.EFAAttr{Read: true}, 16, 0, qkey)), unix.EOPNOTSUPP), "it has reads")
	}
}

func TestItReordersUnlessToldNotTo(t *testing.T) {
	if !testproc.OnModel(t, "", "-reorder=false -devices 2") {
		return
	}
	a, b := open(0, 0), open(0, 0)
	var requests []ibv.Request
	for i := range uint32(64) {
		requests = append(requests, ibv.Request{ID: uint64(i), Imm: i, Opcode: ibv.SendImm, Local: a.Bytes[:1], LKey: a.LKey,
			To: &ibv.Peer{Handle: Must(a.NewHandle(gidOf(0))), QP: b.qp.Number, QKey: qkey}})
	}
	var completed, arrived []uint64
	for _, c := range a.do(requests...) {
		completed = append(completed, c.ID())
	}
	for _, c := range b.await(64) {
		_, imm, _ := c.Arrival()
		arrived = append(arrived, uint64(imm))
	}
	ordered := Err(ibv.Open(nameOf(1))) == nil // which is how it knows its flags
	Expect(slices.IsSorted(completed) == ordered && slices.IsSorted(arrived) == ordered, "they arrived as %v, and completed as %v", arrived, completed)
}
