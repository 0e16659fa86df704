package haltest

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// ending ends side 0's connection in the middle of large gets.
func ending(s *side, end func()) {
	m := s.expose(false, large, hal.ReadWrite)
	copy(m.mine.Bytes, pattern(large, 1))
	if s.meet(); s.id == 1 {
		s.meet()
		s.until("news of the break", func() bool {
			s.try(hal.Descriptor{Op: hal.OpSend}) // some devices notice only when they send
			return s.broken[conn] != nil
		})
		s.expect(s.do(hal.Descriptor{Op: hal.OpSend}).Err != nil, "a send succeeded on a broken connection")
		return
	}
	got := make([]byte, 4*large)
	for i := range 4 {
		s.post(hal.Descriptor{Op: hal.OpGet, Flags: hal.Signals, Remote: m.theirs, Data: got[i*large:][:large]})
	}
	end()
	clear(got)
	for s.poll() > 0 {
	}
	s.expect(len(s.owed) == 0, "%d descriptors had no completion waiting", len(s.owed))
	s.meet()
	time.Sleep(settle)
	s.expect(zero(got), "the device wrote to memory that it had given back")
	s.expect(s.do(hal.Descriptor{Op: hal.OpSend}).Err != nil, "a send succeeded on a connection that has ended")
}

func closeDelivers(s *side) {
	const count = 100
	if s.id == 0 {
		for i := range uint32(count) {
			s.post(hal.Descriptor{Op: hal.OpSend, Imm: i, Data: pattern(100, 1)})
		}
		s.post(hal.Descriptor{Op: hal.OpPut, Flags: hal.RaiseEvent, Imm: 7})
		s.must(s.port.Close())
		s.meet()
		return
	}
	s.meet()
	for s.poll() > 0 {
	}
	s.expect(len(s.messages) == count && s.events[7] == 1, "%d of %d messages, and %d of 1 events, were there after their sender closed",
		len(s.messages), count, s.events[7])
}

// Loop returns the two ends of a handshake within one process.
func Loop() (near, far hal.Handshake) {
	a, b := make(chan []byte, 2), make(chan []byte, 2)
	return loop{a, b}, loop{b, a}
}

type loop struct{ out, in chan []byte }

func (l loop) Swap(ctx context.Context, mine []byte) ([]byte, error) {
	l.out <- bytes.Clone(mine)
	select {
	case theirs := <-l.in:
		return theirs, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// connectSelf connects near to far on this side's port, while its owner polls.
func (s *side) connectSelf(near, far hal.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	a, b := Loop()
	done := make(chan error, 2)
	go func() { done <- s.port.Connect(ctx, near, a) }()
	go func() { done <- s.port.Connect(ctx, far, b) }()
	s.until("the end of Connect", func() bool { return len(done) == 2 })
	s.must(errors.Join(<-done, <-done))
}

func connectToSelf(s *side) {
	m := s.expose(false, 8, hal.ReadWrite)
	mine := s.mustImport(m.mine.Key)
	for round := range 3 { // with the same names each time, and on another thread
		s.connectSelf(1, 200)
		moved := make(chan bool)
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			_, taken := s.try(hal.Descriptor{Op: hal.OpSend, Conn: 1, Imm: uint32(round)})
			moved <- taken
		}()
		if !<-moved {
			s.post(hal.Descriptor{Op: hal.OpSend, Conn: 1, Imm: uint32(round)})
		}
		got := s.receive()
		s.expect(got.Conn == 200 && got.Imm == uint32(round), "message %d came on connection %d as number %d", round, got.Conn, got.Imm)
		c := s.do(hal.Descriptor{Op: hal.OpFetchAdd, Conn: 200, Remote: mine, Operand: 1})
		s.expect(c.Err == nil && c.Value == uint64(round), "fetch-add %d on the port's own region gave %d, %v", round, c.Value, c.Err)
		s.port.Disconnect(1)
		s.port.Disconnect(200)
		s.idle()
		s.expect(s.broken[1] == nil && s.broken[200] == nil, "a connection was reported broken after Disconnect")
	}

	ctx, cancel := context.WithTimeout(context.Background(), settle)
	defer cancel()
	unanswered, _ := Loop()
	err := s.port.Connect(ctx, 1, unanswered)
	s.expect(err != nil, "Connect succeeded with no peer")
	s.connectSelf(1, 200)
}

func deadPeer(s *side) {
	kinds := []memory{s.expose(true, large, hal.ReadWrite), s.expose(false, large, hal.ReadWrite)}
	if s.id == 1 {
		s.must(s.do(hal.Descriptor{Op: hal.OpSend, Imm: 42}).Err)
		s.meet()
		time.Sleep(patience)
		return
	}
	s.connectSelf(1, 2)
	for _, m := range kinds {
		s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Data: make([]byte, 1)}).Err) // a first use may need the peer
	}
	s.meet()
	s.peer.Stop()
	for _, m := range kinds {
		s.post(hal.Descriptor{Op: hal.OpGet, Flags: hal.SignalRemote, Remote: m.theirs, Data: make([]byte, large)})
	}
	s.peer.Kill()
	s.wire = nil
	s.until("news of the death", func() bool {
		s.try(hal.Descriptor{Op: hal.OpSend}) // some devices notice only when they send
		return s.broken[conn] != nil
	})
	s.waitAll()
	_, taken := s.try(hal.Descriptor{Op: hal.OpSend})
	s.expect(!taken, "a broken connection took a send that cannot report its loss")
	s.fails(hal.Completion{Err: s.broken[conn]}, "the connection", hal.ErrPeerLost)
	s.expect(len(s.messages) == 1 && s.receive().Imm == 42, "the peer's last message was lost")
	for _, m := range kinds {
		s.fails(s.do(hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Data: make([]byte, 8)}), "a put to a dead peer's "+m.name, hal.ErrPeerLost)
		if mapped := m.theirs.Mapping; mapped != nil {
			s.until("the end of a dead peer's mapping", func() bool { return !mapped.Live() })
		}
	}
	s.must(s.do(hal.Descriptor{Op: hal.OpSend, Conn: 1}).Err)
	s.expect(s.receive().Conn == 2, "another connection suffered")
}

func cancelWhileStopped(s *side) {
	m := s.expose(false, large, hal.ReadWrite)
	copy(m.mine.Bytes, pattern(large, 1))
	if s.meet(); s.id == 1 {
		return
	}
	s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Data: make([]byte, 1)}).Err) // a first use may need the peer
	s.peer.Stop()
	defer s.peer.Continue()
	got, source := make([]byte, large), pattern(large, 1)
	for _, cookie := range []uint64{
		s.post(hal.Descriptor{Op: hal.OpGet, Flags: hal.SignalRemote, Remote: m.theirs, Data: got}),
		s.post(hal.Descriptor{Op: hal.OpPut, Flags: hal.Signals, Remote: m.theirs, Data: source}),
	} {
		s.idle()
		s.port.Cancel(conn, cookie)
		if c := s.wait(cookie); c.Err != nil { // a NIC may serve a stopped process
			s.fails(c, "a cancelled descriptor", hal.ErrCanceled)
		}
	}
	clear(got)
	clear(source)
	s.peer.Continue()
	again := make([]byte, large)
	s.idle()
	s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Data: again}).Err)
	s.expect(bytes.Equal(again, pattern(large, 1)), "a cancelled put read its source after giving it back")
	s.expect(zero(got), "a cancelled get wrote to memory that it had given back")
}
