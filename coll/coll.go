// Package coll has operations that every rank of a job calls together. Programs
// reach them through package doorbell.
//
// All ranks must call the same operations in the same order. One that fails or
// is cancelled breaks the group: all later ones fail, on every rank.
package coll

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// MaxValue bounds what one rank gives to an Allgather.
const MaxValue = 1 << 20

const (
	barrier = "Barrier"

	// grace lets a collective that a dead rank had finished end on the others too.
	grace = 500 * time.Millisecond
)

// ErrBroken is wrapped, beside the cause where that is known, by the errors of a broken group.
var ErrBroken = errors.New("the group is broken")

// Group is the Workers that have one number, on every rank. It belongs to its Worker's owner.
type Group struct {
	mux    *am.Mux
	self   events.Endpoint
	size   int
	rounds []round
	err    error

	queue fifo.Queue[*operation] // the first is under way
	free  fifo.Free[operation]
	round int
	sent  bool
	out   []byte // this round's message: its purpose, then each value after its length
	have  int    // values in out
}

// round is one step of Bruck's algorithm: each rank sends what it has to the one
// 2^k before it, and so gets that of the one 2^k after it.
type round struct {
	to, from *am.Stream // from carries nothing, and only fails when its rank is lost
	inbox    *am.Channel
	sending  events.Request
}

func channelID(round int) string { return "collectives, round " + strconv.Itoa(round) }

// New returns the group of mux's Worker.
func New(mux *am.Mux) (*Group, error) {
	w := mux.Worker()
	g := &Group{mux: mux, self: w.Endpoint(), size: w.Node().Size}
	g.rounds = make([]round, bits.Len(uint(g.size-1)))
	for i := range g.rounds {
		inbox, err := mux.Handle(channelID(i), am.MaxSize, 8)
		if err != nil {
			return nil, err
		}
		g.rounds[i].inbox, inbox.OnMessage = inbox, g.step
	}
	death := w.Node().Death()
	context.AfterFunc(death, func() {
		time.AfterFunc(grace, func() { w.Schedule(func() { g.fail(context.Cause(death)) }) })
	})
	return g, nil
}

// Barrier ends r once every rank has called it.
func (g *Group) Barrier(r *events.Request) error { return g.Allgather(barrier, nil, nil, r) }

// Allgather ends r once *all, unless it is nil, holds every rank's value. The
// purpose names the caller, so that ranks which disagree get an error.
func (g *Group) Allgather(purpose string, value []byte, all *[][]byte, r *events.Request) error {
	w := g.mux.Worker()
	w.Enter()
	defer w.Leave()
	if len(value) > MaxValue { // the other ranks must not pair with this one's next call
		g.fail(fmt.Errorf("rank %d: %w: a value of %d bytes, limit %d", g.self.Rank, hal.ErrTooLarge, len(value), MaxValue))
	}
	if g.err != nil && !w.Closed() {
		return g.err
	}
	op := g.free.Get()
	if op == nil {
		op = &operation{group: g}
	}
	if err := events.Begin(w, r, op); err != nil {
		return err
	}
	op.purpose, op.value, op.all, op.request = purpose, value, all, r
	g.queue.Push(op)
	g.step()
	return nil
}

type operation struct {
	group   *Group
	purpose string
	value   []byte
	all     *[][]byte
	request *events.Request
}

func (op *operation) Cancel() {
	r := op.request
	op.request = nil
	op.group.fail(fmt.Errorf("rank %d cancelled a %s", op.group.self.Rank, op.purpose))
	events.Finish(r, hal.ErrCanceled)
}

// step goes as far as the messages that have come allow.
func (g *Group) step() {
	for g.queue.Len() > 0 {
		op := *g.queue.At(0)
		if g.have == 0 {
			g.out, g.have = appendField(appendField(g.out[:0], op.purpose), op.value), 1
		}
		for ; g.round < len(g.rounds); g.round, g.sent = g.round+1, false {
			if done, err := g.exchange(op); err != nil {
				g.fail(err)
				return
			} else if !done {
				return
			}
		}
		if op.all != nil {
			*op.all = g.values()
		}
		g.round, g.have = 0, 0
		g.finish(nil)
	}
}

// exchange does the current round, and reports whether it is over.
func (g *Group) exchange(op *operation) (bool, error) {
	r := &g.rounds[g.round]
	if !g.sent {
		if err := g.connect(g.round); err != nil {
			return false, err
		}
		if g.sent = true; !r.to.Inject(g.out) {
			if err := r.to.Send(g.out, &r.sending); err != nil {
				return false, err
			}
		}
	}
	switch {
	case !r.sending.Done() || r.sending.Err() != nil:
		return false, r.sending.Err()
	case r.inbox.Len() == 0:
		return false, r.from.Err()
	}
	message, origin := r.inbox.Front()
	defer r.inbox.Pop()
	purpose, values, ok := cutField(message)
	switch {
	case ok && len(purpose) == 0:
		return false, news(values)
	case string(purpose) != op.purpose:
		return false, fmt.Errorf("%w: rank %d called %s where rank %d called %q",
			hal.ErrInvalid, g.self.Rank, op.purpose, origin.Rank, purpose)
	}
	for want := min(2*g.have, g.size); g.have < want; g.have++ {
		var value []byte
		if value, values, ok = cutField(values); !ok {
			return false, fmt.Errorf("%v: %w: too few values", origin, hal.ErrProtocol)
		}
		g.out = appendField(g.out, value)
	}
	return true, nil
}

func (g *Group) connect(round int) (err error) {
	r := &g.rounds[round]
	open := func(distance int) (*am.Stream, error) {
		s, err := g.mux.Open(events.Endpoint{Rank: (g.self.Rank + distance) % g.size, Worker: g.self.Worker}, channelID(round), nil)
		if err == nil {
			s.OnFail = func(error) { g.step() }
		}
		return s, err
	}
	if r.to == nil {
		r.sending.OnDone = func(*events.Request) { g.step() }
		if r.to, err = open(g.size - 1<<round); err != nil {
			return err
		}
	}
	if r.from == nil {
		r.from, err = open(1 << round)
	}
	return err
}

// values returns copies of the gathered values, by rank.
func (g *Group) values() [][]byte {
	all := make([][]byte, g.size)
	_, rest, _ := cutField(slices.Clone(g.out))
	for i := range all {
		all[(g.self.Rank+i)%g.size], rest, _ = cutField(rest)
	}
	return all
}

func (g *Group) finish(err error) {
	op := g.queue.Pop()
	r := op.request
	*op = operation{group: g}
	g.free.Put(op)
	events.Finish(r, err)
}

// fail breaks the group, and tells each rank that would wait for this one.
func (g *Group) fail(cause error) {
	if g.err != nil {
		return
	}
	g.err = fmt.Errorf("%w: %w", ErrBroken, cause)
	for g.queue.Len() > 0 {
		g.finish(g.err)
	}
	message := appendField(nil, "")
	if message = append(message, 0); errors.Is(cause, hal.ErrPeerLost) {
		message[len(message)-1] = 1
	}
	message = append(message, cause.Error()...)
	for i := range g.rounds {
		if g.connect(i) == nil {
			_ = g.rounds[i].to.Send(message, new(events.Request)) // a lost rank needs no telling
		}
	}
}

// news is another rank's reason for breaking the group: whether a peer was lost, then its text.
type news string

func (n news) Error() string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return -1
	}, string(n))
}

func (n news) Is(target error) bool { return target == hal.ErrPeerLost && n != "" && n[0] == 1 }

func appendField[T string | []byte](b []byte, field T) []byte {
	return append(binary.LittleEndian.AppendUint32(b, uint32(len(field))), field...)
}

func cutField(b []byte) (field, rest []byte, ok bool) {
	if len(b) < 4 {
		return nil, nil, false
	}
	n := int(binary.LittleEndian.Uint32(b))
	if b = b[4:]; n > len(b) {
		return nil, nil, false
	}
	return b[:n:n], b[n:], true
}
