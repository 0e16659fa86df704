package hwprobe

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/order"
	"github.com/doorbell/doorbell/internal/spin"
)

// Each loop is written out for each API: an interface between them would be timed too.

// expose gives the first two ranks n bytes each, and returns this rank's and the
// other's. Later ranks get nothing.
func (t *trial) expose(n int) (mine []byte, theirs *dma.Remote, err error) {
	rank := t.job.Rank()
	if n += t.Offset; rank > 1 {
		n = t.Offset
	}
	if !t.Registered {
		win, err := t.job.NewWindowWith(t.ctx, n, t.access())
		if err != nil {
			return nil, nil, err
		}
		t.cleanUp = append(t.cleanUp, func() error { return win.Close(t.ctx) })
		return win.Bytes()[t.Offset:], win.At(rank ^ 1), nil
	}
	region, err := t.job.Register(make([]byte, n), t.access())
	if err != nil {
		return nil, nil, err
	}
	key, err := region.Key()
	if err != nil {
		return nil, nil, err
	}
	keys, err := t.job.Allgather(t.ctx, key)
	if err != nil {
		return nil, nil, err
	}
	if theirs, err = t.job.Import(t.ctx, keys[(rank^1)%len(keys)]); err != nil {
		return nil, nil, err
	}
	t.cleanUp = append(t.cleanUp, theirs.Close, region.Close)
	return region.Bytes()[t.Offset:], theirs, nil
}

func (t *trial) access() hal.Access {
	if t.DeviceAtomics {
		return doorbell.DeviceAtomics
	}
	return doorbell.ReadWrite
}

// transfer sets up count operations from rank 0 on rank 1, each on its own bytes.
// It returns rank 0's buffer, and a nil remote on other ranks.
func (t *trial) transfer(count int, put bool) (buf []byte, remote *dma.Remote, err error) {
	n := count * t.size
	mine, remote, err := t.expose(n)
	switch rank := t.job.Rank(); {
	case err != nil:
	case rank == 0 && put:
		return t.payload(n), remote, nil
	case rank == 0:
		return t.sink(n), remote, nil
	case rank == 1 && put:
		t.verify(func() []byte { return mine }, n)
	case rank == 1:
		copy(mine, t.payload(n))
	}
	return nil, nil, err
}

// depth is how many operations go to a flush: 64, or as many as make 64 MiB.
func (t *trial) depth() int { return min(64, max(1, 64<<20/max(t.size, 1))) }

func (t *trial) puts() error { return t.stream(true) }
func (t *trial) gets() error { return t.stream(false) }

func (t *trial) stream(put bool) error {
	depth, size, base := t.depth(), t.size, t.Offset
	t.ops = depth * t.Goroutines
	buf, remote, err := t.transfer(t.ops, put)
	if remote == nil {
		return err
	}
	if t.worker == nil {
		t.loop = func(n int) error {
			return t.together(func(g int) (err error) {
				for round := 0; round < n && err == nil; round++ {
					for i, at := 0, g*depth*size; i < depth; i, at = i+1, at+size {
						if put {
							remote.StartPut(base+at, buf[at:at+size]).Release()
						} else {
							remote.StartGet(base+at, buf[at:at+size]).Release()
						}
					}
					err = remote.Flush(t.ctx)
				}
				return err
			})
		}
		return nil
	}
	view, r := remote.On(t.worker), new(events.Request)
	t.loop = func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			for i, at := 0, 0; i < depth && err == nil; i, at = i+1, at+size {
				if put {
					err = view.Put(base+at, buf[at:at+size], nil)
				} else {
					err = view.Get(base+at, buf[at:at+size], nil)
				}
			}
			if err == nil {
				err = t.wait(view.Flush(r), r)
			}
		}
		return err
	}
	return nil
}

// wait finishes the Worker's call that returned err.
func (t *trial) wait(err error, r *events.Request) error {
	if err != nil {
		return err
	}
	return t.worker.Wait(t.ctx, r)
}

func (t *trial) putLatency() error {
	buf, remote, err := t.transfer(1, true)
	if remote == nil {
		return err
	}
	view, r := t.view(remote)
	t.loop = func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			if t.worker == nil {
				err = remote.Put(t.ctx, t.Offset, buf)
			} else if err = view.Put(t.Offset, buf, r); err == nil {
				err = t.worker.Wait(t.ctx, r)
			}
		}
		return err
	}
	return nil
}

func (t *trial) getLatency() error {
	buf, remote, err := t.transfer(1, false)
	if remote == nil {
		return err
	}
	view, r := t.view(remote)
	t.loop = func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			if t.worker == nil {
				err = remote.Get(t.ctx, t.Offset, buf)
			} else if err = view.Get(t.Offset, buf, r); err == nil {
				err = t.worker.Wait(t.ctx, r)
			}
		}
		return err
	}
	return nil
}

func (t *trial) view(remote *dma.Remote) (dma.WorkerRemote, *events.Request) {
	if t.worker == nil {
		return dma.WorkerRemote{}, nil
	}
	return remote.On(t.worker), new(events.Request)
}

func (t *trial) fetchAdds() error {
	return t.atomics(func(remote *dma.Remote, view dma.WorkerRemote, r *events.Request, n int, _ uint64, old *uint64) (err error) {
		for ; n > 0 && err == nil && t.worker == nil; n-- {
			*old, err = remote.FetchAdd(t.ctx, 0, 1)
		}
		for ; n > 0 && err == nil; n-- {
			if err = view.FetchAdd(0, 1, old, r); err == nil {
				err = t.worker.Wait(t.ctx, r)
			}
		}
		return err
	})
}

func (t *trial) compareSwaps() error {
	return t.atomics(func(remote *dma.Remote, view dma.WorkerRemote, r *events.Request, n int, count uint64, old *uint64) (err error) {
		for ; n > 0 && err == nil; n, count = n-1, count+1 {
			if t.worker == nil {
				*old, err = remote.CompareSwap(t.ctx, 0, count, count+1)
			} else if err = view.CompareSwap(0, count, count+1, old, r); err == nil {
				err = t.worker.Wait(t.ctx, r)
			}
		}
		return err
	})
}

// atomics has loop add one, n times, to the word on rank 1 that holds count.
func (t *trial) atomics(loop func(remote *dma.Remote, view dma.WorkerRemote, r *events.Request, n int, count uint64, old *uint64) error) error {
	_, remote, err := t.expose(8)
	if err != nil || t.job.Rank() != 0 {
		return err
	}
	view, r := t.view(remote)
	var count, old uint64
	t.loop = func(n int) error {
		err := loop(remote, view, r, n, count, &old)
		if count += uint64(n); err == nil && old != count-1 {
			return fmt.Errorf("the word held %d after %d updates", old, count-1)
		}
		return err
	}
	return nil
}

func (t *trial) eventLatency() error {
	mine, remote, err := t.expose(t.size)
	if err != nil || t.job.Rank() > 1 {
		return err
	}
	t.ops = 2
	t.verify(func() []byte { return mine }, t.size)
	buf, first := t.payload(t.size), t.job.Rank() == 0
	if t.worker == nil {
		event, err := t.job.NewEvent(0)
		if err != nil {
			return err
		}
		t.cleanUp = append(t.cleanUp, event.Close)
		t.loop = func(n int) (err error) {
			for turn := 0; turn < 2*n && err == nil; turn++ {
				if (turn%2 == 0) == first {
					err = remote.PutEvent(t.ctx, t.Offset, buf, event.ID())
				} else {
					event.Rearm(1)
					err = event.Wait(t.ctx)
				}
			}
			return err
		}
		return nil
	}
	event, err := t.worker.NewEvent(0)
	if err != nil {
		return err
	}
	t.cleanUp = append(t.cleanUp, event.Close)
	view, r := t.view(remote)
	t.loop = func(n int) (err error) {
		for turn := 0; turn < 2*n && err == nil; turn++ {
			if (turn%2 == 0) == first {
				err = view.PutEvent(t.Offset, buf, event.ID(), nil)
			} else {
				event.Rearm(1)
				err = event.Wait(t.ctx)
			}
		}
		return errors.Join(err, t.wait(view.Flush(r), r))
	}
	return nil
}

// lineLatency uses the library only to share memory. It shows how far apart the two cores are.
func (t *trial) lineLatency() error {
	t.plan = &plan{Time: min(t.Time, 30*time.Millisecond)}
	mine, remote, err := t.expose(8)
	if err != nil || t.job.Rank() > 1 {
		return err
	}
	theirs, err := remote.Slice(t.ctx)
	if err != nil {
		return err
	}
	partner, err := t.job.PeerContext(t.job.Rank() ^ 1)
	if err != nil {
		return err
	}
	t.ops = 2
	in, out, first := (*uint64)(unsafe.Pointer(&mine[0])), (*uint64)(unsafe.Pointer(&theirs[0])), t.job.Rank() == 0
	t.loop = func(n int) error {
		for count := binary.NativeEndian.Uint64(theirs) + 1; n > 0; n, count = n-1, count+1 {
			if first {
				order.StoreRelease(out, count)
			}
			for polls := 1; atomic.LoadUint64(in) != count; polls++ {
				if polls%4096 == 0 {
					if spin.Yield(); partner.Err() != nil {
						return context.Cause(partner)
					}
				}
			}
			if !first {
				order.StoreRelease(out, count)
			}
		}
		return nil
	}
	return nil
}
