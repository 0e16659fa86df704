package dma_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func eachKind(t *testing.T, ranks int, body func(r *Rank, kind string)) {
	for _, kind := range Scale(Kinds, []string{Kinds[0], Kinds[2], Kinds[3]}) { // a window is allocated too
		t.Run(kind, func(t *testing.T) { Both(t, ranks, func(r *Rank) { body(r, kind) }) })
	}
}

func TestEverySizeToEveryRankAndItself(t *testing.T) {
	sizes := []int{0, 1, 7, 8, 9, 56, 57, 4095, 32 << 10, 32<<10 + 1, 128<<10 + 1, 1<<20 + 3}
	const span = 1<<20 + 16
	eachKind(t, 3, func(r *Rank, kind string) {
		mine, all := r.Expose(kind, 3*span)
		for i, n := range sizes {
			for rank, remote := range all {
				m, at, got := r.API.Memory(remote), r.Rank()*span+i, make([]byte, n)
				OK(m.Put(r.Ctx, at, Pattern(n, r.Rank()*3+rank)))
				OK(m.Get(r.Ctx, at, got))
				Expect(bytes.Equal(got, Pattern(n, r.Rank()*3+rank)), "%d bytes came back wrong from rank %d", n, rank)
			}
			r.Sync()
			for from := range 3 {
				Expect(bytes.Equal(mine[from*span+i:][:n], Pattern(n, from*3+r.Rank())), "%d bytes from rank %d are wrong", n, from)
			}
			r.Sync()
		}
	})
}

func TestAtomicsSumExactly(t *testing.T) {
	adds := uint64(Scale(500, 100))
	eachKind(t, 3, func(r *Rank, kind string) {
		_, all := r.Expose(kind, 16)
		m := r.API.Memory(all[1])
		for guess, i := uint64(0), uint64(0); i < adds; i++ {
			Must(m.FetchAdd(r.Ctx, 0, 1))
			for {
				old := Must(m.CompareSwap(r.Ctx, 8, guess, guess+1))
				if old == guess {
					break
				}
				guess = old
			}
		}
		r.Sync()
		for offset := 0; offset < 16; offset += 8 {
			sum := Must(m.FetchAdd(r.Ctx, offset, 0))
			Expect(sum == 3*adds, "the word at %d is %d", offset, sum)
		}
		r.Sync()
	})
}

func TestBadArgumentsChangeNothing(t *testing.T) {
	eachKind(t, 2, func(r *Rank, kind string) {
		mine, all := r.Expose(kind, 100)
		m, ones := r.API.Memory(all[1-r.Rank()]), bytes.Repeat([]byte{1}, 101)
		for range 2 { // before the region is imported, and after
			for _, offset := range []int{93, 101, -1, -8, math.MaxInt, math.MaxInt - 7, math.MinInt} {
				Is(m.Put(r.Ctx, offset, ones[:8]), doorbell.ErrRange)
				Is(m.PutEvent(r.Ctx, offset, ones[:8], 1), doorbell.ErrRange)
				Is(m.Get(r.Ctx, offset, ones[:8]), doorbell.ErrRange)
				Is(Err(m.FetchAdd(r.Ctx, offset, 1)), doorbell.ErrRange)
			}
			err := m.Put(r.Ctx, 0, ones)
			Expect(strings.Contains(err.Error(), "101 bytes") && strings.Contains(err.Error(), "100 bytes"), "%q lacks the value or the limit", err)
			Is(Err(m.FetchAdd(r.Ctx, 4, 1)), doorbell.ErrAlign)
			Is(Err(m.CompareSwap(r.Ctx, 9, 0, 1)), doorbell.ErrAlign)
			Is(errors.Join(m.PostPut(99, ones[:2]), m.Flush(r.Ctx)), doorbell.ErrRange)
			OK(m.Flush(r.Ctx))
			OK(m.Put(r.Ctx, 100, nil))
		}
		r.Sync()
		Expect(bytes.Equal(mine, make([]byte, 100)) && !bytes.Contains(ones, []byte{0}), "a refused call had an effect")
	})
}

func TestWrongRankAndClosedHandles(t *testing.T) {
	Both(t, 2, func(r *Rank) {
		win := Must(r.NewWindow(r.Ctx, 64))
		word := make([]byte, 8)
		for _, rank := range []int{-1, 2, math.MaxInt} {
			m := r.API.Memory(win.At(rank))
			Is(m.Put(r.Ctx, 0, word), doorbell.ErrRange)
			Is(m.Get(r.Ctx, 0, word), doorbell.ErrRange)
			Is(m.Flush(r.Ctx), doorbell.ErrRange)
			Is(Err(win.Slice(r.Ctx, rank)), doorbell.ErrRange)
		}
		win.StartPut(7, 0, word)
		Is(win.FlushAll(r.Ctx), doorbell.ErrRange)
		OK(win.FlushAll(r.Ctx))

		m := r.API.Memory(win.At(1 - r.Rank()))
		OK(m.Put(r.Ctx, 0, word))
		OK(win.Close(r.Ctx))
		OK(win.Close(r.Ctx))
		Is(m.Put(r.Ctx, 0, word), doorbell.ErrClosed)
		Is(Err(m.FetchAdd(r.Ctx, 0, 1)), doorbell.ErrClosed)
		Is(m.Flush(r.Ctx), doorbell.ErrClosed)
		Expect(win.Bytes() == nil, "a closed window has bytes")

		m = r.API.Memory(Must(r.NewWindow(r.Ctx, 64)).At(1 - r.Rank()))
		OK(m.Get(r.Ctx, 0, word))
		OK(r.Close())
		Is(m.Get(r.Ctx, 0, word), doorbell.ErrClosed)
		Is(Err(r.Alloc(1, doorbell.ReadWrite)), doorbell.ErrClosed)
		Is(Err(r.Register(word, doorbell.ReadWrite)), doorbell.ErrClosed)
		Is(Err(r.NewWindow(r.Ctx, 1)), doorbell.ErrClosed)
		Is(Err(r.NewWorker()), doorbell.ErrClosed)
	})
}

func TestWindowThatOneRankCannotAllocate(t *testing.T) {
	Run(t, 3, func(r *Rank) {
		Is(Err(r.Alloc(-1, doorbell.ReadWrite)), doorbell.ErrInvalid)
		_, err := r.NewWindow(r.Ctx, []int{8, math.MaxInt, 8}[r.Rank()])
		Expect(err != nil && strings.Contains(err.Error(), "too large"), "got %v", err)
		win := Must(r.NewWindow(r.Ctx, r.Rank()))
		Expect(win.Size(0) == 0 && win.Size(2) == 2 && len(win.Bytes()) == r.Rank(), "the parts have the wrong sizes")
	})
}

func TestKeys(t *testing.T) {
	var foreign []byte
	Run(t, 1, func(r *Rank) { foreign = Must(Must(r.Alloc(8, doorbell.ReadWrite)).Key()) })
	Both(t, 2, func(r *Rank) {
		Is(Err(r.Import(r.Ctx, foreign)), doorbell.ErrKey)
		for _, region := range []*dma.Region{Must(r.Alloc(64, doorbell.ReadWrite)), Must(r.Register(make([]byte, 64), doorbell.ReadWrite))} {
			key := Must(r.Allgather(r.Ctx, Must(region.Key())))[1-r.Rank()]
			for i := range key {
				damaged := bytes.Clone(key)
				damaged[i] ^= 1
				Is(Err(r.Import(r.Ctx, damaged)), doorbell.ErrKey)
				Is(Err(r.Import(r.Ctx, key[:i])), doorbell.ErrKey)
			}
			remote := Must(r.Import(r.Ctx, key))
			Expect(remote.Rank() == 1-r.Rank() && remote.Size() == 64, "the import is of rank %d, %d bytes", remote.Rank(), remote.Size())
			m := r.API.Memory(remote)
			OK(m.Put(r.Ctx, 0, Pattern(64, 1)))
			r.Sync()
			OK(region.Withdraw())
			Is(Err(region.Key()), doorbell.ErrClosed)
			r.Sync()
			Is(m.Put(r.Ctx, 0, make([]byte, 8)), doorbell.ErrKey)
			r.Sync()
			Expect(bytes.Equal(region.Bytes(), Pattern(64, 1)), "a withdrawn region lost its bytes")
			OK(remote.Close())
			Is(m.Get(r.Ctx, 0, make([]byte, 8)), doorbell.ErrClosed)
			OK(region.Close())
		}
	})
}

func TestReadOnlyRegions(t *testing.T) {
	Both(t, 1, func(r *Rank) {
		for _, region := range []*dma.Region{Must(r.Alloc(8, doorbell.ReadOnly)), Must(r.Register(make([]byte, 8), doorbell.ReadOnly))} {
			copy(region.Bytes(), "readonly")
			m, got := r.API.Memory(Must(r.Import(r.Ctx, Must(region.Key())))), make([]byte, 8)
			Is(m.Put(r.Ctx, 0, got), doorbell.ErrAccess)
			Is(Err(m.FetchAdd(r.Ctx, 0, 1)), doorbell.ErrAccess)
			OK(m.Get(r.Ctx, 0, got))
			Expect(string(got) == "readonly", "got %q", got)
		}
	})
}

// Whatever put reported success before the withdrawal is there after it, and none lands later.
func TestWithdrawalRacesWithPuts(t *testing.T) {
	Both(t, 2, func(r *Rank) {
		for round := range 40 {
			region := Must(r.Register(make([]byte, 8), doorbell.ReadWrite))
			if round%2 == 0 {
				region = Must(r.Alloc(8, doorbell.ReadWrite))
			}
			remote := Must(r.Import(r.Ctx, Must(r.Allgather(r.Ctx, Must(region.Key())))[1]))
			m, word := r.API.Memory(remote), make([]byte, 8)
			var count uint64
			if r.Sync(); r.Rank() == 0 {
				var err error
				for ; err == nil; count++ {
					binary.NativeEndian.PutUint64(word, count+1)
					err = m.Put(r.Ctx, 0, word)
				}
				Is(err, doorbell.ErrKey)
			} else {
				for binary.NativeEndian.Uint64(word) < 10 {
					OK(m.Get(r.Ctx, 0, word))
				}
				OK(region.Withdraw())
				count = binary.NativeEndian.Uint64(region.Bytes())
			}
			tried := binary.NativeEndian.Uint64(Must(r.Allgather(r.Ctx, binary.NativeEndian.AppendUint64(nil, count)))[0])
			if r.Rank() == 1 {
				Expect(count == tried || count == tried-1, "%d puts succeeded, and the region shows %d", tried-1, count)
				Expect(binary.NativeEndian.Uint64(region.Bytes()) == count, "a put landed after the withdrawal")
			}
			OK(errors.Join(remote.Close(), region.Close()))
		}
	})
}

func TestSlice(t *testing.T) {
	Run(t, 2, func(r *Rank) {
		win := Must(r.NewWindow(r.Ctx, 5))
		theirs, err := win.Slice(r.Ctx, 1-r.Rank())
		if Must(r.Route(1-r.Rank())).Backend != "shm" {
			Is(err, doorbell.ErrNotMapped)
			return
		}
		OK(err)
		copy(theirs, "hello")
		r.Sync()
		Expect(string(win.Bytes()) == "hello" && cap(theirs) == 5, "the window holds %q", win.Bytes())
		_, all := r.Expose("registered", 8)
		Is(Err(all[0].Slice(r.Ctx)), doorbell.ErrNotMapped)
	})
}

func TestOffsetsPast32Bits(t *testing.T) {
	t.Setenv("DOORBELL_BACKEND", "shm") // a NIC would pin all of it
	Processes(t, 2, func(r *Rank) {
		const size = 1<<32 + 4096
		win := Must(r.NewWindow(r.Ctx, size))
		sparse := Must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))
		region := Must(r.Register(sparse, doorbell.ReadWrite))
		heap := Must(r.Import(r.Ctx, Must(r.Allgather(r.Ctx, Must(region.Key())))[1-r.Rank()]))
		for _, name := range []string{either.Shared, either.Worker} {
			r.API = Must(either.New(r.Job, name))
			for i, remote := range []*dma.Remote{win.At(1 - r.Rank()), heap} {
				m, mine, got := r.API.Memory(remote), [][]byte{win.Bytes(), sparse}[i], make([]byte, 12)
				for _, offset := range []int{1<<31 - 4, 1 << 31, 1<<32 - 4, 1 << 32} {
					want := Pattern(12, offset>>20+int(name[0]))
					OK(m.Put(r.Ctx, offset, want))
					OK(m.Get(r.Ctx, offset, got))
					Must(m.FetchAdd(r.Ctx, 1<<32+64, 1))
					r.Sync()
					Expect(bytes.Equal(got, want) && bytes.Equal(mine[offset:][:12], want), "wrong bytes at offset %d", offset)
					Expect(bytes.Equal(mine[:128], make([]byte, 128)), "an offset wrapped around")
					r.Sync()
				}
				at, values := doorbell.Strided(256, 4, doorbell.Level{Count: 3, Stride: 1 << 31}), doorbell.AsBytes([]int32{1, 2, 3})
				OK(m.Do(r.Ctx, dma.Put(at, doorbell.Bytes(values))))
				OK(m.Do(r.Ctx, dma.Add(at, dma.ValuesOf([]int32{1, 2, 3}), 10)))
				OK(m.Do(r.Ctx, dma.Get(at, doorbell.Bytes(got))))
				r.Sync()
				Expect(bytes.Equal(got, doorbell.AsBytes([]int32{11, 22, 33})) && mine[1<<31+256] == 22 && mine[1<<32+256] == 33, "a stride of 2 GiB gave %v", got)
				r.Sync()
			}
		}
		OK(errors.Join(region.Close(), unix.Munmap(sparse)))
	})
}

func TestEventsBetweenAnyEndpoints(t *testing.T) {
	for _, kind := range Kinds {
		t.Run(kind, func(t *testing.T) {
			Run(t, 2, func(r *Rank) {
				const endpoints, size = 3, 5000
				mine, all := r.Expose(kind, 2*endpoints*endpoints*size)
				apis := []either.API{Must(either.New(r.Job, either.Shared)), Must(either.New(r.Job, either.Worker)), Must(either.New(r.Job, either.Worker))}
				var landed []either.Event
				for _, api := range apis {
					landed = append(landed, Must(api.NewEvent(2*endpoints)))
				}
				for from, api := range apis {
					for rank := range all {
						for to := range apis {
							slot := to*2*endpoints + r.Rank()*endpoints + from
							OK(api.Memory(all[rank]).PutEvent(r.Ctx, slot*size, Pattern(size, slot), landed[to].ID()))
						}
					}
				}
				for to, event := range landed {
					OK(event.Wait(r.Ctx))
					for slot := to * 2 * endpoints; slot < (to+1)*2*endpoints; slot++ {
						Expect(bytes.Equal(mine[slot*size:][:size], Pattern(size, slot)), "slot %d is wrong at its event", slot)
					}
					Expect(event.Count() == 2*endpoints, "event %d counts %d", to, event.Count())
				}
				r.Sync()
			})
		})
	}
}

func TestSharedFromManyGoroutines(t *testing.T) {
	for _, kind := range Kinds {
		t.Run(kind, func(t *testing.T) {
			Run(t, 2, func(r *Rank) {
				const goroutines, rounds, size = 16, 100, 200
				_, all := r.Expose(kind, (goroutines+1)*size)
				remote, landed := all[1-r.Rank()], Must(r.NewEvent(goroutines*rounds))
				errs := make([]error, goroutines)
				var group sync.WaitGroup
				for g := range errs {
					group.Go(func() { errs[g] = hammer(r.Ctx, remote, (g+1)*size, size, rounds, landed.ID()) })
				}
				group.Wait()
				OK(errors.Join(errs...))
				OK(landed.Wait(r.Ctx))
				Expect(Must(remote.FetchAdd(r.Ctx, 0, 0)) == goroutines*rounds, "fetch-adds were lost")
				r.Sync()
			})
		})
	}
}

func hammer(ctx context.Context, remote *dma.Remote, offset, size, rounds int, event events.EventID) error {
	got := make([]byte, size)
	for round := range rounds {
		want := Pattern(size, offset+round)
		put := remote.StartPutEvent(offset, want, event)
		<-put.Done()
		remote.StartGet(offset, got)
		add := remote.StartFetchAdd(0, 1, nil)
		if err := errors.Join(put.Err(), remote.StartFlush().Wait(ctx), add.Await(ctx)); err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return errors.New("a flushed get differs from the put before it")
		}
	}
	return nil
}

func TestCloseWhileOthersPut(t *testing.T) {
	for _, kind := range Kinds {
		t.Run(kind, func(t *testing.T) {
			Run(t, 1, func(r *Rank) {
				_, all := r.Expose(kind, 1<<16)
				errs := make(chan error)
				for range 4 {
					go func() {
						data := make([]byte, 1<<16)
						errs <- all[0].Put(r.Ctx, 0, data)
						for {
							if err := all[0].Put(r.Ctx, 0, data); err != nil {
								errs <- err
								return
							}
						}
					}()
					OK(<-errs)
				}
				OK(r.Close())
				for range 4 {
					Is(<-errs, doorbell.ErrClosed)
				}
			})
		})
	}
}
