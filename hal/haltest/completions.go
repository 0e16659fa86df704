package haltest

import (
	"bytes"
	"math"

	"github.com/doorbell/doorbell/hal"
)

const large = 3<<20 + 5

// completesOnce relies on side.account to notice a completion too many.
func completesOnce(s *side) {
	s.bothKinds(64, func(m memory) {
		const count = 3 * hal.CQDepth / 2
		levels := []hal.Flags{hal.SignalLocal, hal.SignalRemote, hal.Signals}
		for i := range count {
			d := hal.Descriptor{Op: hal.Op(i % 5), Flags: levels[i%3], Remote: m.theirs}
			if !d.Atomic() {
				d.Offset, d.Data = 8, make([]byte, i%9)
			}
			s.post(d)
		}
		s.until("the other side's messages", func() bool { return len(s.messages) == (count+4)/5 })
		s.waitAll()
		s.idle()
		for _, c := range s.results {
			s.must(c.Err)
		}
		s.messages = nil
	})
}

func localCompletion(s *side) {
	s.bothKinds(large, func(m memory) {
		data := pattern(large, 1)
		cookie := s.post(hal.Descriptor{Op: hal.OpPut, Flags: hal.Signals, Remote: m.theirs, Data: data})
		s.until("a local completion", func() bool { return s.owed[cookie]&hal.SignalLocal == 0 })
		clear(data)
		s.must(s.wait(cookie).Err)
		s.meet()
		s.expect(bytes.Equal(m.mine.Bytes, pattern(large, 1)), "a put to %s read its source after its local completion", m.name)
	})
}

func remoteCompletion(s *side) {
	s.bothKinds(large, func(m memory) {
		for i, n := range []int{0, 1, 7, 8, 4097, s.limits.Inline, s.limits.Inline + 1, 100_000, large - 3} {
			s.must(s.do(hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Offset: 3, Data: pattern(n, i)}).Err)
			s.meet()
			s.expect(bytes.Equal(m.mine.Bytes[3:3+n], pattern(n, i)), "%d bytes put to %s were not there after their completion", n, m.name)
			got := make([]byte, n+2)
			s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Offset: 3, Data: got[1 : n+1]}).Err)
			s.expect(bytes.Equal(got[1:n+1], pattern(n, i)), "%d bytes got from %s were not there after their completion", n, m.name)
			s.expect(got[0] == 0 && got[n+1] == 0 && zero(m.mine.Bytes[:3]), "%d bytes spilled over their range", n)
			s.meet()
		}
	})
}

func lazyPuts(s *side) {
	s.bothKinds(large, func(m memory) {
		for round, count := range []int{1, 3, 700} {
			want := pattern(count*9, round)
			for i := range count {
				s.post(hal.Descriptor{Op: hal.OpPut, Flags: hal.SignalRemote | hal.Lazy, Remote: m.theirs, Offset: uint64(i * 9), Data: want[i*9:][:9]})
			}
			s.must(s.do(hal.Descriptor{Op: hal.OpPut}).Err)
			s.waitAll()
			s.meet()
			s.expect(bytes.Equal(m.mine.Bytes[:len(want)], want), "%d lazy puts were not in %s after their completions", count, m.name)
			s.meet()
		}
	})
}

func wrongDescriptors(s *side) {
	s.bothKinds(64, func(m memory) {
		ones := bytes.Repeat([]byte{1}, s.limits.MaxSend+1)
		for _, wrong := range []struct {
			what string
			d    hal.Descriptor
			err  error
		}{
			{"a put past the end", hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Offset: 60, Data: ones[:5]}, hal.ErrRange},
			{"a put whose end overflows", hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Offset: math.MaxUint64 - 1, Data: ones[:4]}, hal.ErrRange},
			{"a get past the end", hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Offset: 64, Data: ones[:1]}, hal.ErrRange},
			{"an atomic past the end", hal.Descriptor{Op: hal.OpFetchAdd, Remote: m.theirs, Offset: 64, Operand: 1}, hal.ErrRange},
			{"a misaligned atomic", hal.Descriptor{Op: hal.OpCompareSwap, Remote: m.theirs, Offset: 4, Operand: 1}, hal.ErrAlign},
			{"a put to no region", hal.Descriptor{Op: hal.OpPut, Data: ones[:1]}, hal.ErrInvalid},
			{"an unknown operation", hal.Descriptor{Op: 99, Remote: m.theirs}, hal.ErrInvalid},
			{"an oversized send", hal.Descriptor{Op: hal.OpSend, Data: ones}, hal.ErrTooLarge},
			{"a send on no connection", hal.Descriptor{Op: hal.OpSend, Conn: 77}, hal.ErrClosed},
		} {
			s.fails(s.do(wrong.d), wrong.what, wrong.err)
		}
		s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Data: make([]byte, 64)}).Err)
		s.meet()
		s.idle()
		s.expect(zero(m.mine.Bytes) && ones[0] == 1 && len(s.messages) == 0, "a wrong descriptor had an effect on %s", m.name)
	})
}

// targetChecksRange plays a peer that lies about a region's size.
func targetChecksRange(s *side) {
	all := make([]byte, 200_000)
	region, err := s.device.Register(all[:100_000], hal.ReadWrite)
	s.must(err)
	remote := *s.mustImport(s.swap(region.Key))
	if s.id == 0 && remote.Mapping == nil {
		remote.Size *= 2
		c := s.do(hal.Descriptor{Op: hal.OpPut, Remote: &remote, Offset: 99_999, Data: pattern(50_000, 1)})
		s.fails(c, "a put past the target's region", hal.ErrRange, hal.ErrKey)
	}
	s.meet()
	s.must(s.device.Deregister(region))
	s.expect(zero(all), "a put past the end changed the target's memory")
}

func eventFollowsData(s *side) {
	s.bothKinds(large, func(m memory) {
		for round, n := range []int{0, 1, 8, 5000, s.limits.Inline + 1, 500_000, large} {
			event := ^uint32(round)
			d := hal.Descriptor{Op: hal.OpPut, Flags: hal.RaiseEvent | hal.SignalLocal, Imm: event, Data: pattern(n, round)}
			if n > 0 {
				d.Remote = m.theirs
			}
			want := pattern(n, round)
			if s.id == 0 {
				s.must(s.wait(s.post(d)).Err)
			} else {
				s.until("an event", func() bool { return s.events[event] > 0 })
				tail := max(0, n-64) // the likeliest to be late, so it is read first
				s.expect(bytes.Equal(m.mine.Bytes[tail:n], want[tail:]) && bytes.Equal(m.mine.Bytes[:n], want),
					"an event rose before its %d bytes were in %s", n, m.name)
			}
			s.meet()
		}
		s.idle()
		for event, count := range s.events {
			s.expect(count == 1 && s.id == 1, "event %#x rose by %d", event, count)
		}
		clear(s.events)
	})
}

func progressWithoutTarget(s *side) {
	s.bothKinds(large, func(m memory) {
		const events = 5000
		if s.id == 0 {
			got := make([]byte, large)
			s.must(s.do(hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Data: pattern(large, 1)}).Err)
			s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Data: got}).Err)
			s.expect(bytes.Equal(got, pattern(large, 1)), "a get from %s differs from the put before it", m.name)
			s.must(s.do(hal.Descriptor{Op: hal.OpFetchAdd, Remote: m.theirs}).Err)
			for i := range uint32(events) {
				s.post(hal.Descriptor{Op: hal.OpPut, Flags: hal.RaiseEvent | hal.SignalRemote, Imm: i % 2, Remote: m.theirs, Data: got[:1]})
			}
			s.waitAll()
		}
		if s.meet(); s.id == 1 {
			s.until("the events", func() bool { return s.events[0]+s.events[1] >= events })
			s.expect(s.events[0] == events/2 && s.events[1] == events/2, "%d puts raised their events by %v", events, s.events)
			clear(s.events)
		}
	})
}
