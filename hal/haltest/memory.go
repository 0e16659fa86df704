package haltest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

func anySlice(s *side) {
	for round, n := range []int{0, 1, 4099, 1 << 20, 1 << 20, 1 << 20} {
		debug.FreeOSMemory() // fresh slices then reuse addresses, on other pages
		all := make([]byte, n+2)
		region, err := s.device.Register(all[1:n+1], hal.ReadWrite)
		s.must(err)
		remote := s.mustImport(s.swap(region.Key))
		source := append([]byte{0}, pattern(n, round)...)[1:]
		s.must(s.do(hal.Descriptor{Op: hal.OpPut, Remote: remote, Data: source}).Err)
		s.meet()
		s.must(s.device.Deregister(region))
		s.expect(bytes.Equal(all[1:n+1], source) && all[0] == 0 && all[n+1] == 0, "a slice of %d bytes got the wrong ones", n)
	}

	// Data may lie in a region, named or not.
	m := s.expose(true, 3<<16, hal.ReadWrite)
	s.expect(zero(m.mine.Bytes), "allocated memory is not zeroed")
	source, sink := m.mine.Bytes[1:1<<16], m.mine.Bytes[1<<17+1:]
	copy(source, pattern(len(source), 1))
	s.meet()
	s.must(s.do(hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Offset: 1 << 16, Data: source, Region: m.mine}).Err)
	s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Offset: 1 << 16, Data: sink}).Err)
	s.expect(bytes.Equal(sink, source), "data moved between regions is wrong")

	// Its region may be withdrawn while it moves.
	m, data := s.expose(false, large, hal.ReadWrite), pattern(large, 2)
	region, err := s.device.Register(data, hal.ReadOnly)
	s.must(err)
	cookie := s.post(hal.Descriptor{Op: hal.OpPut, Flags: hal.SignalRemote, Remote: m.theirs, Data: data})
	s.must(s.device.Deregister(region))
	s.must(s.wait(cookie).Err)
	s.meet()
	s.expect(bytes.Equal(m.mine.Bytes, data), "data whose region was withdrawn is wrong")
}

func readOnly(s *side) {
	kinds := []memory{s.expose(true, 64, hal.ReadOnly), s.expose(false, 64, hal.ReadOnly)}
	for _, m := range kinds {
		copy(m.mine.Bytes, pattern(64, 1))
		s.meet()
		got := make([]byte, 64)
		s.must(s.do(hal.Descriptor{Op: hal.OpGet, Remote: m.theirs, Data: got}).Err)
		s.expect(bytes.Equal(got, pattern(64, 1)), "read-only %s cannot be read", m.name)
		s.fails(s.do(hal.Descriptor{Op: hal.OpPut, Remote: m.theirs, Data: got[1:]}), "a put to read-only "+m.name, hal.ErrAccess)
		s.fails(s.do(hal.Descriptor{Op: hal.OpFetchAdd, Remote: m.theirs, Operand: 1}), "an atomic on read-only "+m.name, hal.ErrAccess)
	}
	s.meet()
	if liar := *kinds[1].theirs; s.id == 0 && liar.Mapping == nil {
		liar.Access = hal.ReadWrite
		s.fails(s.do(hal.Descriptor{Op: hal.OpPut, Remote: &liar, Data: make([]byte, 8)}), "a put by a peer that lies", hal.ErrAccess, hal.ErrKey)
	}
	s.meet()
	for _, m := range kinds {
		s.expect(bytes.Equal(m.mine.Bytes, pattern(64, 1)), "read-only %s has changed", m.name)
	}
}

func mapping(s *side) {
	m := s.expose(true, 5000, hal.ReadWrite)
	mapped := m.theirs.Mapping
	s.expect((mapped != nil) == (s.device.Info().Native&hal.CapMapping != 0), "CapMapping and the import disagree")
	if mapped == nil {
		return
	}
	s.expect(mapped.Live() && len(mapped.Bytes) == 5000, "a new mapping is not live, or has %d bytes", len(mapped.Bytes))
	copy(mapped.Bytes, pattern(5000, 1))
	s.meet()
	s.must(s.device.Deregister(m.mine))
	s.meet()
	s.expect(!mapped.Live() && errors.Is(mapped.Err(), hal.ErrKey), "the mapping of a withdrawn region is live, or says %v", mapped.Err())
	clear(mapped.Bytes)
	s.meet()
	s.expect(bytes.Equal(m.mine.Bytes, pattern(5000, 1)), "a late store reached a withdrawn region, or its bytes were lost")
	m.theirs.Close()
	clear(mapped.Bytes) // it must not fault
	s.expect(!mapped.Live(), "the mapping of a closed import is live")
}

func atomics(s *side) {
	for _, m := range []memory{s.expose(true, 16, hal.ReadWrite), s.expose(false, 16, hal.ReadWrite), s.expose(true, 16, hal.DeviceAtomics)} {
		for _, step := range []struct {
			op                    hal.Op
			operand, compare, old uint64
		}{
			{hal.OpFetchAdd, 1<<63 + 5, 0, 0},
			{hal.OpCompareSwap, 9, 5, 1<<63 + 5},
			{hal.OpCompareSwap, 0x0102030405060708, 1<<63 + 5, 1<<63 + 5},
			{hal.OpFetchAdd, ^uint64(0), 0, 0x0102030405060708},
		} {
			c := s.do(hal.Descriptor{Op: step.op, Remote: m.theirs, Offset: 8, Operand: step.operand, Compare: step.compare})
			s.must(c.Err)
			s.expect(c.Value == step.old, "an atomic on %s returned %#x, not %#x", m.name, c.Value, step.old)
		}

		// Side 0 adds to side 1's word, while that side's CPU does if it may.
		const adds = 2000
		word, local := (*atomic.Uint64)(unsafe.Pointer(&m.mine.Bytes[0])), uint64(0)
		if s.id == 0 {
			clear(s.results)
			for range adds {
				s.post(hal.Descriptor{Op: hal.OpFetchAdd, Flags: hal.SignalRemote, Remote: m.theirs, Operand: 1 << 32})
			}
			s.waitAll()
			seen := map[uint64]bool{}
			for _, c := range s.results {
				seen[c.Value>>32] = true
			}
			s.expect(len(seen) == adds, "%d fetch-adds on %s returned %d different values", adds, m.name, len(seen))
		} else if m.mine.Access == hal.ReadWrite {
			for ; local < 1<<24 && word.Load()>>32 < adds; local++ {
				word.Add(1)
			}
		}
		s.meet()
		s.expect(s.id == 0 || word.Load() == adds<<32|local, "the sum in %s is %#x, not %#x", m.name, word.Load(), adds<<32|local)
		second := (*atomic.Uint64)(unsafe.Pointer(&m.mine.Bytes[8])).Load()
		s.expect(second == 0x0102030405060707, "the CPU reads the word in %s as %#x", m.name, second)
	}
}

// reverser is a service that replies with its request, backwards.
type reverser struct{}

func (reverser) Serve(request, reply []byte) error {
	if len(request) != len(reply) {
		return hal.ErrRange
	}
	copy(reply, request)
	slices.Reverse(reply)
	return nil
}

func service(s *side) {
	s.bothKinds(8, func(m memory) {
		ask := func(request, reply []byte) uint64 {
			return s.post(hal.Descriptor{Op: hal.OpServe, Flags: hal.SignalRemote, Remote: m.theirs, Data: request, Reply: reply})
		}
		s.fails(s.wait(ask(nil, nil)), "a request to "+m.name+" with no service", hal.ErrInvalid)
		s.meet()
		s.expect(m.mine.Attach != nil, "%s takes no service", m.name)
		m.mine.Attach(reverser{})
		if s.meet(); s.id == 0 {
			replies := map[uint64][]byte{}
			for _, n := range []int{0, 1, 100, s.limits.Inline, s.limits.Inline - 1} {
				reply := make([]byte, n)
				replies[ask(pattern(n, 1), reply)] = reply
			}
			for cookie, reply := range replies {
				s.must(s.wait(cookie).Err)
				slices.Reverse(reply)
				s.expect(bytes.Equal(reply, pattern(len(reply), 1)), "a reply of %d bytes is wrong", len(reply))
			}
			s.fails(s.wait(ask([]byte{1}, nil)), "a request that its service refuses", hal.ErrRange)
			s.fails(s.wait(ask(nil, make([]byte, s.limits.Inline+1))), "a reply past the limit", hal.ErrTooLarge)
		}
		s.meet()
		s.must(s.device.Deregister(m.mine))
		s.meet()
		s.fails(s.wait(ask(nil, nil)), "a request to withdrawn "+m.name, hal.ErrKey)
	})
}

// staleKey allows a device to end the connection at the first stale key, as RC does.
func staleKey(s *side) {
	s.bothKinds(64, func(m memory) {
		copy(m.mine.Bytes, pattern(64, 1))
		s.must(s.device.Deregister(m.mine))
		s.expect(errors.Is(s.device.Deregister(m.mine), hal.ErrClosed), "a second Deregister of %s did not return ErrClosed", m.name)
		again, err := s.device.Register(m.mine.Bytes, hal.ReadWrite)
		s.must(err)
		if s.meet(); s.id == 0 {
			remotes := []*hal.Remote{m.theirs}
			if late, err := s.device.Import(context.Background(), m.key); err == nil {
				defer late.Close()
				remotes = append(remotes, late)
			} else {
				s.fails(hal.Completion{Err: err}, "the import of a stale key", hal.ErrKey)
			}
			for _, remote := range remotes {
				for op := hal.OpPut; op <= hal.OpCompareSwap; op++ {
					d := hal.Descriptor{Op: op, Remote: remote, Operand: 1, Compare: binary.NativeEndian.Uint64(pattern(64, 1))}
					if !d.Atomic() {
						d.Data = make([]byte, 64)
					}
					s.fails(s.do(d), "an operation with the stale key of "+m.name, hal.ErrKey, hal.ErrPeerLost)
					s.expect(zero(d.Data), "a get with a stale key fetched data")
				}
			}
		}
		s.meet()
		s.must(s.device.Deregister(again))
		s.expect(bytes.Equal(m.mine.Bytes, pattern(64, 1)), "withdrawn %s has changed", m.name)
	})
}

func malformedKey(s *side) {
	s.bothKinds(64, func(m memory) {
		otherVersion := append([]byte{m.key[0] ^ 0x40}, m.key[1:]...)
		for _, key := range [][]byte{nil, m.key[:1], m.key[:len(m.key)-1], append(bytes.Clone(m.key), 0), otherVersion, make([]byte, 1<<16)} {
			_, err := s.device.Import(context.Background(), key)
			s.fails(hal.Completion{Err: err}, "the import of a malformed key", hal.ErrKey)
		}
	})
}
