package dma

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/kernel"
	"github.com/doorbell/doorbell/internal/layout"
)

// confined serves a request, which must not reach outside the region, nor change a read-only one.
func confined(t *testing.T, request []byte, reply int) (served bool) {
	for _, access := range []hal.Access{hal.ReadOnly, hal.ReadWrite} {
		mem := make([]byte, 3*256)
		s := &service{bytes: mem[256:512], access: access, holder: 1}
		served = s.Serve(request, make([]byte, reply)) == nil
		s.unlist()
		if access == hal.ReadWrite {
			clear(s.bytes)
		}
		if bytes.Count(mem, []byte{0}) != len(mem) {
			t.Fatalf("the request %x wrote where it may not", request)
		}
	}
	return served
}

func soundRequests() (all [][]byte) {
	for kind := range transferAccumulate + 1 {
		request := appendHeader(nil, kind, &kernel.Combiner{Op: kernel.Sum, Type: kernel.Int32}, 1)
		request = appendRun(request, layout.Run{Offset: 200, Block: 8, Count: 2, Stride: 48})
		all = append(all, append(request, bytes.Repeat([]byte{1}, 16)...))
	}
	return append(all, appendAtomic(nil, &Atomic{Operand: 1}, 248))
}

func TestDamagedRequestsStayInTheirRegion(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for _, sound := range soundRequests() {
		if !confined(t, sound, 16) {
			t.Errorf("the request %x was refused", sound)
		}
		for range 3000 {
			request := bytes.Clone(sound)
			for range 1 + rng.IntN(3) {
				request[rng.IntN(len(request))] = byte(rng.IntN(1 << (1 + rng.IntN(8))))
			}
			confined(t, request[:len(request)-rng.IntN(2)*rng.IntN(len(request))], 16-rng.IntN(8)/7*rng.IntN(16))
		}
	}
}

func FuzzService(f *testing.F) {
	for _, request := range soundRequests() {
		f.Add(request, uint8(16))
	}
	f.Fuzz(func(t *testing.T, request []byte, reply uint8) { confined(t, request, int(reply)) })
}
