package soak_test

import (
	"bytes"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"sync"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
)

const (
	largest = 4 << 20 // message
	starts  = 1 << 20 // of a text within the noise
	poison  = 0xdb
)

var noise = sync.OnceValue(func() []byte { return Pattern(starts+largest, 1) })

// text names some random bytes, which any rank can look up.
type text struct{ Start, Size int }

func newText(rng *rand.Rand, most int) text { return text{rng.IntN(starts), upTo(rng, most)} }

func (t text) bytes() []byte { return noise()[t.Start:][:t.Size] }

// blank returns a buffer that does not pass for memory which is still zero.
func blank(n int) []byte { return bytes.Repeat([]byte{poison}, n) }

// upTo returns 0 to most. Each number of bits is as likely as another, but that
// those over 16 are rarer. Many results are at or beside a power of two.
func upTo(rng *rand.Rand, most int) int {
	width := rng.IntN(bits.Len(uint(most)) + 1)
	if width > 16 && rng.IntN(3) > 0 {
		width -= 10
	}
	if rng.IntN(4) == 0 {
		return min(most, 1<<width+rng.IntN(3)-1)
	}
	return min(most, rng.IntN(1<<width))
}

// same fails the rank at the first byte that differs.
func same(got, want []byte, format string, args ...any) {
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	panic(fmt.Sprintf("wrong byte: %s: %d bytes for %d, which from %d on are %.16x, not %.16x", fmt.Sprintf(format, args...), len(got), len(want), at, got[at:], want[at:]))
}

// scattered returns buf, at times as a list of its parts.
func scattered(rng *rand.Rand, buf []byte) doorbell.Layout {
	if rng.IntN(3) > 0 {
		return doorbell.Bytes(buf)
	}
	var list [][]byte
	for range rng.IntN(8) {
		n := upTo(rng, len(buf))
		list, buf = append(list, buf[:n]), buf[n:]
	}
	return doorbell.List(append(list, buf)...)
}

// quarantine holds the buffers of calls that were cancelled or failed.
type quarantine struct {
	held [][]byte
	size int
}

// take poisons the buffer of a call that ended with err, which it returns. A peer's check then shows
// a late read, and the quarantine a late write.
func (q *quarantine) take(buf []byte, err error) error {
	if len(buf) == 0 {
		return err
	}
	buf[0] = poison
	for n := 1; n < len(buf); n *= 2 {
		copy(buf[n:], buf[:n])
	}
	if err != nil {
		q.held, q.size = append(q.held, buf), q.size+len(buf)
		q.keep(256)
	}
	return err
}

// keep checks and drops the oldest buffers, until at most n and 16 MiB are left.
func (q *quarantine) keep(n int) {
	for len(q.held) > n || q.size > 16<<20 {
		buf := q.held[0]
		q.held[0], q.held, q.size = nil, q.held[1:], q.size-len(buf)
		if bytes.Count(buf, []byte{poison}) != len(buf) {
			same(buf, blank(len(buf)), "a buffer was written after its call had returned")
		}
	}
}
