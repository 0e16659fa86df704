package coll

import (
	"encoding/binary"
	"fmt"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
)

// MaxValue bounds what one rank gives to Values.
const MaxValue = 1 << 20

// Values ends r once *all holds every rank's value, which may differ in size. The
// purpose names the caller in a few words, so that ranks which disagree get an error.
func (g *WorkerGroup) Values(purpose string, value []byte, all *[][]byte, r *events.Request) error {
	g.engine.worker.Enter()
	defer g.engine.worker.Leave()
	switch {
	case len(value) > MaxValue:
		return g.refuse(fmt.Errorf("%w: a value of %d bytes, limit %d", hal.ErrTooLarge, len(value), MaxValue))
	case all == nil || len(purpose) > 100:
		return g.refuse(fmt.Errorf("%w: Values needs a slice to fill, and a purpose of up to 100 bytes", hal.ErrInvalid))
	}
	op := g.newOperation()
	op.kind, op.purpose = kindValues, purpose
	op.custom = func(p *plan) {
		g.share([]uint64{uint64(len(value))}, func(sizes []uint64) {
			starts := make([]int, g.size+1)
			for i, size := range sizes {
				starts[i+1] = starts[i] + int(min(size, MaxValue))
			}
			buf, values := make([]byte, starts[g.size]), make([][]byte, g.size)
			for i := range values {
				values[i] = buf[starts[i]:starts[i+1]:starts[i+1]]
			}
			copy(values[g.me], value)
			p.bruckAllgather(&g.team, buf, func(i int) int { return starts[i] })
			p.then(func() { *all = values })
		})
	}
	return g.start(op, r)
}

// share plans an allgather of some words, and then f.
func (g *WorkerGroup) share(mine []uint64, f func(all []uint64)) {
	n := 8 * len(mine)
	buf := g.temp(n * g.size)
	_, _ = binary.Encode(buf[g.me*n:], binary.LittleEndian, mine) // it fits
	g.bruckAllgather(&g.team, buf, func(i int) int { return i * n })
	g.then(func() {
		all := make([]uint64, len(mine)*g.size)
		_, _ = binary.Decode(buf, binary.LittleEndian, all)
		f(all)
	})
}
