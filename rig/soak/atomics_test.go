package soak_test

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	. "github.com/doorbell/doorbell/internal/testjob"
)

var le = binary.LittleEndian

func (a *actor) update(s *slot, offset int, op dma.Atomic) (old uint64, err error) {
	err = a.try(context.Background(), func(ctx context.Context) (err error) {
		old, err = s.Atomic(ctx, offset, op)
		return err
	})
	return old, err
}

func (a *actor) atomic(target int) error {
	s, size := a.slot(target), 4<<a.rng.IntN(2)
	at := place(a.rng, size) / size * size
	return s.write(at, size, func(shadow []byte) error {
		var word [8]byte
		copy(word[:], shadow)
		x, y := le.Uint64(word[:]), a.rng.Uint64()
		op := dma.Atomic{Op: dma.AtomicOp(a.rng.IntN(6)), Bits: 8 * size, Operand: y, Compare: x ^ a.rng.Uint64N(2)}
		results := [...]uint64{dma.AtomicAdd: x + y, dma.AtomicAnd: x & y, dma.AtomicOr: x | y, dma.AtomicXor: x ^ y, dma.AtomicSwap: y, dma.AtomicCompareSwap: y}
		if op.Op != dma.AtomicCompareSwap || op.Compare == x {
			copy(shadow, le.AppendUint64(nil, results[op.Op]))
		}
		old, err := a.update(s, s.base+at, op)
		Expect(err != nil || old == x, "wrong byte: %s: %+v at %d found %#x, not %#x, after %v", s.name, op, at, old, x, s.cause)
		return err
	})
}

// contend changes the actor's byte of a word that seven others change too. An update that is not atomic undoes one of theirs.
func (a *actor) contend(target int) error {
	area := a.rng.IntN(len(a.areas))
	s := &a.commons[target][area]
	return s.write(0, 1, func(shadow []byte) error {
		word, shift, x, y := s.base&^7, s.base%8*8, uint64(shadow[0]), a.rng.Uint64N(256)
		op := dma.Atomic{Op: dma.AtomicAdd, Operand: (y - x) << shift}
		switch shadow[0] = byte(y); a.rng.IntN(3) {
		case 0:
			op = dma.Atomic{Op: dma.AtomicXor, Operand: (x ^ y) << shift}
		case 1:
			if area != deviceArea {
				return a.transfer(s, dma.Add(doorbell.Strided(word, 8), dma.ValuesOf([]uint64{op.Operand}), 1))
			}
		}
		old, err := a.update(s, word, op)
		Expect(err != nil || old>>shift&255 == x, "wrong byte: %s: byte %d of the common word %#x is not %#x, after %v", s.name, shift/8, old, x, s.cause)
		return err
	})
}

// lock rewrites, half by half, the record that the target's mutex guards. The halves are the same whenever that is free.
func (a *actor) lock(target int) error {
	const half = recordSize / 2
	ctx, area := context.Background(), a.rng.IntN(2)
	mutex, s := a.api.Sync().Mutex(target, uint64(area)), &a.slots[target][area]
	err := a.await(ctx, mutex.Lock())
	abandoned := errors.Is(err, doorbell.ErrAbandoned)
	if abandoned {
		a.count("recovered", 1)
		err = mutex.Recover(ctx)
	}
	if err != nil {
		return err
	}
	found, mine, kept := make([]byte, recordSize), text{a.rng.IntN(starts), half}.bytes(), make([]byte, half)
	err = cmp.Or(s.Get(ctx, commonSize, found), s.Put(ctx, commonSize, mine), s.Get(ctx, commonSize, kept), s.Put(ctx, commonSize+half, mine))
	// A reset takes the mutex from a holder that goes on writing.
	if err = cmp.Or(err, mutex.Unlock().Wait(ctx)); err == nil && !a.Resets {
		if same(kept, mine, "%s: the record changed under its mutex", s.name); !abandoned {
			same(found[:half], found[half:], "%s: the record was torn", s.name)
		}
	}
	return err
}
