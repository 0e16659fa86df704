package soak_test

import (
	"bytes"
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
)

// An area starts with a byte for each actor, in words that they share. The record that a mutex
// guards follows, and then a slot for each actor.
const (
	commonSize = 64
	recordSize = 4032
	slotSize   = 1<<20 + 64<<10
	areaSize   = commonSize + recordSize + ranks*actors*slotSize

	deviceArea = 2 // it has the common words alone
)

func slotOf(id int) int { return commonSize + recordSize + id*slotSize }

// slot is bytes of a target that only one actor writes, which thus knows them.
type slot struct {
	either.Memory
	name   string
	base   int
	shadow []byte

	unread doorbell.Piece // the last write
	before []byte         // what that was to replace, if it failed
	cause  error
}

func (a *actor) claimSlots() {
	for target := range ranks {
		for i, area := range a.areas {
			s := slot{Memory: a.api.Memory(area.all[target]), name: fmt.Sprintf("actor %d in the %s of rank %d", a.number, area.name, target)}
			s.base, s.shadow = a.id(), make([]byte, 1)
			if a.commons[target][i] = s; i != deviceArea {
				s.base, s.shadow = slotOf(a.id()), make([]byte, slotSize)
				a.slots[target][i] = s
			}
		}
	}
}

// admit changes want where got has the other bytes that it may have.
func admit(want, got, other []byte) {
	for i, b := range other {
		if got[i] == b {
			want[i] = b
		}
	}
}

// settle reads the last write back. Of one that failed, any part may have landed, but none after the flush.
func (s *slot) settle() error {
	if s.unread.Len == 0 {
		return nil
	}
	ctx, got, want := context.Background(), blank(s.unread.Len), s.shadow[s.unread.Offset:][:s.unread.Len]
	if s.before != nil {
		if err := s.Flush(ctx); err != nil {
			return err
		}
	}
	if err := s.Get(ctx, s.base+s.unread.Offset, got); err != nil {
		return err
	}
	admit(want, got, s.before)
	same(got, want, "%s: the write of %+v, where the last to fail had %v", s.name, s.unread, s.cause)
	s.unread, s.before = doorbell.Piece{}, nil
	return nil
}

// write runs an operation that changes n bytes of the slot. It gives that those bytes of the shadow, to change likewise.
func (s *slot) write(at, n int, operation func(shadow []byte) error) error {
	if err := s.settle(); err != nil {
		return err
	}
	before := bytes.Clone(s.shadow[at:][:n])
	err := operation(s.shadow[at:][:n])
	if s.unread, s.before = (doorbell.Piece{Offset: at, Len: n}), nil; err != nil {
		s.before, s.cause = before, err
	}
	return err
}
