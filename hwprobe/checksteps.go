package hwprobe

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/either"
	"github.com/doorbell/doorbell/queue"
)

var checkSteps = []struct {
	name string
	run  func(*checker) error
}{
	{"window", func(c *checker) error { return c.window(doorbell.ReadWrite) }},
	{"window with the device's atomics", func(c *checker) error { return c.window(doorbell.DeviceAtomics) }},
	{"allocated region", func(c *checker) error { return c.region(c.job.Alloc(checkSpan, doorbell.ReadWrite)) }},
	{"registered region", func(c *checker) error { return c.region(c.job.Register(make([]byte, checkSpan), doorbell.ReadWrite)) }},
	{"strided and vector transfers", (*checker).transfers},
	{"accumulates", (*checker).accumulates},
	{"a mutex and notifications", (*checker).ordering},
	{"queue", (*checker).queue},
	{"active messages", (*checker).activeMessages},
	{"tagged messages", (*checker).taggedMessages},
	{"collectives", (*checker).collectives},
	{"a collective of the root alone", (*checker).rootAlone},
}

// checkSizes straddle the sizes at which backends change their ways.
var checkSizes = []int{0, 1, 8, 57, 1025, 4097, 32<<10 + 1, 1<<20 + 3}

const (
	checkWords = 64 // bytes kept for atomics, before the data
	checkSpan  = 2 << 20
)

// checker runs steps on one rank. A step returns the errors that stop it, and
// notes wrong bytes, which do not.
type checker struct {
	ctx   context.Context
	job   *doorbell.Job
	api   either.API
	wrong string
}

func (c *checker) expect(ok bool, format string, args ...any) {
	if !ok && c.wrong == "" {
		c.wrong = fmt.Sprintf(format, args...)
	}
}

func (c *checker) next() int     { return (c.job.Rank() + 1) % c.job.Size() }
func (c *checker) previous() int { return (c.job.Rank() + c.job.Size() - 1) % c.job.Size() }

// pattern returns n bytes that depend on n and on the seed.
func pattern(n, seed int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], uint64(seed)<<32^uint64(n))
	b := make([]byte, n)
	_, _ = rand.NewChaCha8(key).Read(b) // never fails
	return b
}

func (c *checker) window(access hal.Access) error {
	win, err := c.job.NewWindowWith(c.ctx, checkSpan, access)
	if err != nil {
		return err
	}
	// Every pair of ranks carries some data, each rank with itself too.
	for rank := range c.job.Size() {
		if _, err := c.api.Memory(win.At(rank)).FetchAdd(c.ctx, 16, uint64(c.job.Rank()+1)); err != nil {
			return err
		}
	}
	if err := c.memory(win.At(c.next()), win.Bytes()); err != nil {
		return err
	}
	sum, n := binary.NativeEndian.Uint64(win.Bytes()[16:]), uint64(c.job.Size())
	c.expect(sum == n*(n+1)/2, "all ranks' fetch-adds sum to %d, not %d", sum, n*(n+1)/2)
	return win.Close(c.ctx)
}

func (c *checker) region(region *dma.Region, err error) error {
	if err != nil {
		return err
	}
	key, err := region.Key()
	if err != nil {
		return err
	}
	keys, err := c.job.Allgather(c.ctx, key)
	if err != nil {
		return err
	}
	remote, err := c.job.Import(c.ctx, keys[c.next()])
	if err != nil {
		return err
	}
	if err := c.memory(remote, region.Bytes()); err != nil {
		return err
	}
	if err := errors.Join(region.Withdraw(), c.api.Barrier(c.ctx)); err != nil {
		return err
	}
	err = c.api.Memory(remote).Put(c.ctx, 0, []byte{0xff})
	c.expect(errors.Is(err, doorbell.ErrKey), "a put to a withdrawn region gave %v", err)
	return errors.Join(remote.Close(), region.Close())
}

// memory works on the next rank's region, while the previous rank works on mine.
func (c *checker) memory(remote *dma.Remote, mine []byte) error {
	m := c.api.Memory(remote)
	landed, err := c.api.NewEvent(len(checkSizes))
	if err != nil {
		return err
	}
	defer landed.Close()
	offset := checkWords + 1
	for _, n := range checkSizes {
		first, second, got := pattern(n, -1), pattern(n, c.job.Rank()), make([]byte, n)
		if err := errors.Join(m.PostPut(offset, first), m.Flush(c.ctx), m.Get(c.ctx, offset, got)); err != nil {
			return err
		}
		c.expect(bytes.Equal(got, first), "a get of %d bytes differs from the put before it", n)
		if err := errors.Join(m.PutEvent(c.ctx, offset, second, landed.ID()), m.PostGet(offset, got), m.Flush(c.ctx)); err != nil {
			return err
		}
		c.expect(bytes.Equal(got, second), "a flushed get of %d bytes differs from the put before it", n)
		offset += n + 1
	}

	if err := landed.Wait(c.ctx); err != nil {
		return err
	}
	offset = checkWords + 1
	for _, n := range checkSizes {
		c.expect(bytes.Equal(mine[offset:offset+n], pattern(n, c.previous())), "a put of %d bytes was not there when its event fired", n)
		c.expect(mine[offset-1] == 0 && mine[offset+n] == 0, "a put of %d bytes wrote outside its range", n)
		offset += n + 1
	}
	err = m.Get(c.ctx, checkSpan-1, make([]byte, 2))
	c.expect(errors.Is(err, doorbell.ErrRange), "a get past the end gave %v", err)
	return errors.Join(c.atomics(m), c.api.Barrier(c.ctx))
}

func (c *checker) atomics(m either.Memory) error {
	zero, err1 := m.FetchAdd(c.ctx, 8, 5)
	missed, err2 := m.CompareSwap(c.ctx, 8, 4, 100)
	hit, err3 := m.CompareSwap(c.ctx, 8, 5, 1<<40)
	last, err4 := m.FetchAdd(c.ctx, 8, 0)
	got, want := [4]uint64{zero, missed, hit, last}, [4]uint64{0, 5, 5, 1 << 40}
	c.expect(got == want, "atomics returned %d, not %d", got, want)
	return errors.Join(err1, err2, err3, err4)
}

func (c *checker) queue() error {
	q, err := c.api.NewQueue("check", queue.Config{SlotSize: checkSpan, Slots: len(checkSizes)})
	if err != nil {
		return err
	}
	defer q.Close()
	s, err := c.api.OpenQueue(c.ctx, c.at(c.next()), "check")
	if err != nil {
		return err
	}
	defer s.Close()
	for _, n := range checkSizes {
		if err := s.Send(c.ctx, pattern(n, c.job.Rank())); err != nil {
			return err
		}
	}
	for _, n := range checkSizes {
		m, err := q.Recv(c.ctx, nil)
		if err != nil {
			return err
		}
		c.expect(m.From() == c.at(c.previous()), "a message of rank %d came as from %v", c.previous(), m.From())
		c.expect(bytes.Equal(m.Data, pattern(n, c.previous())), "a message of %d bytes is wrong or out of order", n)
	}
	return c.api.Barrier(c.ctx)
}
