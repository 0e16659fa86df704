package shm

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"runtime"
	"testing"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

// message is the i'th of a stream with every size that the ring treats differently.
func message(i int) []byte {
	rng := rand.New(rand.NewPCG(uint64(i), 1))
	n := []int{8, 8, 8, rng.IntN(linePayload + 2), rng.IntN(300), 0}[rng.IntN(6)]
	if i%500 == 0 {
		n = maxPayload - rng.IntN(100)
	}
	// All ones and all zeros are the payloads likeliest to pass for a word.
	return bytes.Repeat([]byte{[]byte{0xff, 0, byte(i)}[i%3]}, n)
}

func TestRingBetweenTwoThreads(t *testing.T) {
	const count = 200_000
	mem, err := mmap(-1, nil, int(unsafe.Sizeof(ring{})), readWrite, anonymous)
	if err != nil {
		t.Fatal(err)
	}
	w, r := writer{ring: ringAt(mem, 0)}, reader{ring: ringAt(mem, 0)}
	go func() {
		for i := range count {
			data := message(i)
			for w.packing = i%7 != 0; !w.write(uint64(i)<<32, data[:len(data)/3], data[len(data)/3:]); {
				runtime.Gosched()
			}
		}
	}()
	out := make([]hal.Completion, 50)
	for i := 0; i < count; {
		if r.due() {
			r.free()
		}
		n, err := r.read(out, 0)
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range out[:n] {
			if c.Kind != hal.Message || c.Imm != uint32(i) || !bytes.Equal(c.Data, message(i)) {
				t.Fatalf("message %d came as number %d, with %d bytes", i, c.Imm, len(c.Data))
			}
			i++
		}
		if n == 0 {
			runtime.Gosched()
		}
	}
	if r.ready() {
		t.Error("there is a message too many")
	}
}

func TestRingHoldsLentMessagesUntilFreed(t *testing.T) {
	for _, size := range []int{0, 8, 9, 41, linePayload, linePayload + 1, maxPayload} {
		shared := new(ring)
		w, r := writer{ring: shared}, reader{ring: shared, streaming: true}
		for lap := range 5 {
			written := 0
			for ; w.write(0, nil, bytes.Repeat([]byte{byte(written)}, size)); written++ {
			}
			out := make([]hal.Completion, ringCells)
			for got := 0; got < written || !r.due(); {
				n, err := r.read(out[got:], 0)
				if got += n; err != nil || n == 0 || got > written {
					t.Fatalf("size %d, lap %d: read %d of %d, %v", size, lap, got, written, err)
				}
			}
			if w.write(0, nil, make([]byte, size)) {
				t.Fatalf("size %d: a full ring took a message before it was freed", size)
			}
			for i, c := range out[:written] {
				if !bytes.Equal(c.Data, bytes.Repeat([]byte{byte(i)}, size)) {
					t.Fatalf("size %d: message %d was overwritten", size, i)
				}
			}
			r.free()
		}
	}
}

func FuzzRingReader(f *testing.F) {
	f.Add([]byte{0xff, 0xff, 0xff, 0xff}, uint64(0))
	f.Add([]byte{0x01, 1, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0x11, 7}, ^uint64(0))
	f.Add([]byte{0x01, 0, 16, 0, 0, 0, 0, 0}, uint64(1)<<63)
	f.Add([]byte{wordSkip | wordLap}, uint64(5))
	shared := new(ring)
	f.Fuzz(func(t *testing.T, junk []byte, freed uint64) {
		for at := 0; len(junk) > 0 && at < len(shared.cells); {
			at += copy(shared.cells[at:], junk)
		}
		shared.freedCells, shared.freedBulk = freed, freed
		w, r, out := writer{ring: shared}, reader{ring: shared, streaming: true}, make([]hal.Completion, 64)
		first, last := uintptr(unsafe.Pointer(&shared.cells)), uintptr(unsafe.Pointer(shared))+unsafe.Sizeof(*shared)
		for range 100 {
			n, err := r.read(out, 0)
			for _, c := range out[:n] {
				if start := uintptr(unsafe.Pointer(unsafe.SliceData(c.Data))); len(c.Data) > 0 && (start < first || start+uintptr(cap(c.Data)) > last) {
					t.Fatal("a message lies outside the ring")
				}
			}
			if err != nil && !errors.Is(err, hal.ErrProtocol) {
				t.Fatal(err)
			}
			w.write(0, nil, junk[:min(len(junk), maxPayload)])
		}
	})
}
