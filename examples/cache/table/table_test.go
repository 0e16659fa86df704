package table_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/doorbell/doorbell/examples/cache/table"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// interrupted is memory whose every get has something happen part of the way through.
type interrupted struct {
	mem    []byte
	rng    *rand.Rand
	midway func()
}

func (m *interrupted) Size() int { return len(m.mem) }

func (m *interrupted) Get(_ context.Context, offset int, buf []byte) error {
	n := copy(buf[:m.rng.IntN(len(buf)+1)], m.mem[offset:])
	m.midway()
	copy(buf[n:], m.mem[offset+n:offset+len(buf)])
	return nil
}

func TestReadsAmidWritesAndEviction(t *testing.T) {
	rng, mem := rand.New(rand.NewPCG(1, 2)), make([]byte, 16<<10)
	store, latest := table.NewStore(mem), make(map[string][]byte)
	var key string
	var during [][]byte // the key's values while it is being read
	write := func() {
		k, value := fmt.Sprint(rng.IntN(60)), Pattern(rng.IntN(1<<rng.IntN(14)), rng.IntN(1<<20))
		OK(store.Set([]byte(k), value))
		Expect(bytes.Equal(Must(store.Get([]byte(k))), value), "the value that was just set differs")
		if latest[k] = value; k == key {
			during = append(during, value)
		}
	}
	reader, hits, evicted := &table.Reader{Memory: &interrupted{mem, rng, write}}, 0, 0
	for range 20_000 {
		key = fmt.Sprint(rng.IntN(60))
		during = [][]byte{latest[key]}
		got, err := reader.Get(t.Context(), []byte(key))
		if errors.Is(err, table.ErrMiss) {
			evicted++
			continue
		}
		OK(err)
		right := false
		for _, value := range during {
			right = right || bytes.Equal(got, value)
		}
		Expect(right, "key %s gave %d bytes that it never held", key, len(got))
		hits++
	}
	Expect(hits > 2000 && evicted > 2000 && reader.Torn > 100, "%d hits, %d misses, %d torn", hits, evicted, reader.Torn)
	Expect(store.Set(nil, mem) != nil, "a value as large as the cache was taken")
}
