package dma_test

import (
	"bytes"
	"encoding/binary"
	"flag"
	"slices"
	"testing"

	"pgregory.net/rapid"

	. "github.com/doorbell/doorbell/internal/testjob"
)

// pending is an operation that has not been flushed. Others may not overlap it.
type pending struct {
	rank, offset int
	got, want    []byte
}

// Rank 0 works on its own memory and two other ranks', and each read must agree
// with a plain slice.
func TestRandomOperationsAgainstAModel(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		OK(flag.Set("rapid.seed", "1"))
	}
	const size = 300_000
	for _, kind := range Kinds {
		t.Run(kind, func(t *testing.T) {
			Both(t, 3, func(r *Rank) {
				_, all := r.Expose(kind, size)
				defer r.Sync()
				if r.Rank() != 0 {
					return
				}
				model := [][]byte{make([]byte, size), make([]byte, size), make([]byte, size)}
				rapid.Check(t, func(t *rapid.T) {
					var open []pending
					flush := func(rank int) {
						OK(r.API.Memory(all[rank]).Flush(r.Ctx))
						open = slices.DeleteFunc(open, func(p pending) bool {
							if p.rank == rank && !bytes.Equal(p.got, p.want) {
								t.Errorf("%d bytes from offset %d of rank %d differ from the model", len(p.got), p.offset, rank)
							}
							return p.rank == rank
						})
					}
					for range rapid.IntRange(1, 30).Draw(t, "steps") {
						rank := rapid.IntRange(0, 2).Draw(t, "rank")
						n := rapid.OneOf(rapid.Just(8), rapid.IntRange(0, 100), rapid.IntRange(0, size/2)).Draw(t, "size")
						offset := rapid.IntRange(0, size-n-8).Draw(t, "offset")
						op := rapid.SampledFrom([]string{"put", "get", "post put", "post get", "add", "flush"}).Draw(t, "op")
						if op == "add" {
							offset, n = offset&^7, 8
						}
						if op == "flush" || slices.ContainsFunc(open, func(p pending) bool {
							return p.rank == rank && p.offset < offset+n && offset < p.offset+len(p.got)
						}) {
							flush(rank)
						}
						m, mirror, buf := r.API.Memory(all[rank]), model[rank][offset:][:n], Pattern(n, offset)
						switch op {
						case "put":
							OK(m.Put(r.Ctx, offset, buf))
							copy(mirror, buf)
						case "post put":
							OK(m.PostPut(offset, buf))
							copy(mirror, buf)
						case "get":
							OK(m.Get(r.Ctx, offset, buf))
							if !bytes.Equal(buf, mirror) {
								t.Errorf("%d bytes from offset %d of rank %d differ from the model", n, offset, rank)
							}
						case "post get":
							OK(m.PostGet(offset, buf))
						case "add":
							old := Must(m.FetchAdd(r.Ctx, offset, 12345))
							if want := binary.NativeEndian.Uint64(mirror); old != want {
								t.Errorf("a fetch-add returned %#x, and the model has %#x", old, want)
							}
							binary.NativeEndian.PutUint64(mirror, old+12345)
						}
						if op == "post put" || op == "post get" {
							open = append(open, pending{rank, offset, buf, bytes.Clone(mirror)})
						}
					}
					for rank := range all {
						whole := make([]byte, size)
						flush(rank)
						OK(r.API.Memory(all[rank]).PostGet(0, whole))
						open = append(open, pending{rank, 0, whole, model[rank]})
						flush(rank)
					}
				})
			})
		})
	}
}
