package soak_test

import (
	"bytes"
	"context"
	"fmt"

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

	// After a write that failed, the bytes from doubtAt on may also be as they were.
	doubtAt int
	doubt   []byte
	cause   error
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

// settle finds out what a failed write has left. Nothing of it may land after the flush.
func (s *slot) settle() error {
	if s.doubt == nil {
		return nil
	}
	ctx, got := context.Background(), make([]byte, len(s.doubt))
	if err := s.Flush(ctx); err != nil {
		return err
	}
	if err := s.Get(ctx, s.base+s.doubtAt, got); err != nil {
		return err
	}
	want := s.shadow[s.doubtAt:][:len(got)]
	for i, b := range got {
		if b == s.doubt[i] {
			want[i] = b
		}
	}
	same(got, want, "%s, at %d, after a write that ended with %q", s.name, s.doubtAt, s.cause)
	s.doubt = nil
	return nil
}

// write runs an operation that changes n bytes of the slot. It gives that those bytes of the shadow, to change likewise.
func (s *slot) write(at, n int, operation func(shadow []byte) error) error {
	if err := s.settle(); err != nil {
		return err
	}
	before := bytes.Clone(s.shadow[at:][:n])
	err := operation(s.shadow[at:][:n])
	if err != nil {
		s.doubtAt, s.doubt, s.cause = at, before, err
	}
	return err
}
