package soak_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// epoch is a lane's rounds from one trouble to the next, as one actor sees them.
type epoch struct {
	*actor
	serial  int
	members []int
	plan    *rand.Rand // the same on all members

	// The conductor's abort ends these, except for waits that a death has to end.
	anyone, everyone wait
	toward           [ranks]wait

	group    either.Group
	queue    either.Queue
	senders  [ranks]either.Sender
	slotSize int
	held     []io.Closer // what a round has open; after trouble, others may use it until the epoch's end
}

type wait struct {
	context.Context
	cancel context.CancelFunc
}

// The contexts of tagged messages.
const (
	dataContext = iota
	readyContext
	rallyContext
	silentContext
)

func newEpoch(o order) *epoch {
	e := &epoch{serial: o.Epoch, members: o.Ranks}
	e.anyone.Context, e.anyone.cancel = context.WithCancel(context.Background())
	e.everyone.Context, e.everyone.cancel = context.WithCancel(context.Background())
	for i := range e.toward {
		e.toward[i].Context, e.toward[i].cancel = context.WithCancel(context.Background())
	}
	return e
}

func (e *epoch) abort(doomed []int) {
	e.anyone.cancel()
	whole := true
	for _, rank := range e.members {
		if slices.Contains(doomed, rank) {
			whole = false
		} else {
			e.toward[rank].cancel()
		}
	}
	if whole {
		e.everyone.cancel()
	}
}

func (e *epoch) run() {
	e.plan = rand.New(rand.NewPCG(e.Seed, uint64(e.serial<<8|e.number<<6|63)))
	for _, rank := range e.members {
		defer e.watch(rank)()
	}
	err := e.form()
	all := &team{e, e.group, e.plan, fmt.Sprint("lane ", e.number, ", group ", e.members)}
	joint := []func() error{e.exchangeTagged, e.fillQueue, e.raiseEvents, e.playRally, e.notify, all.collective, all.series, all.split, e.invite}
	if e.Withdraws {
		joint = append(joint, e.withdraw)
	}
	for round := 0; err == nil; round++ {
		if round%len(joint) == 0 { // so that a short run has some of each
			e.plan.Shuffle(len(joint), func(i, j int) { joint[i], joint[j] = joint[j], joint[i] })
		}
		for range 4 {
			e.solo()
		}
		if err = joint[round%len(joint)](); err == nil {
			err = e.barrier()
		}
		if err == nil {
			e.step()
			err = e.anyone.Err()
		}
	}
	e.complain(err)
}

// over reports whether the conductor has ended the epoch. It lets a Worker see a reason for that.
func (e *epoch) over() bool {
	if e.number == workerLane {
		e.worker.Advance()
	}
	return e.anyone.Err() != nil
}

func (e *epoch) barrier() error { return e.group.Start(coll.Call{}).Wait(e.everyone) }

func (e *epoch) complain(err error) {
	r := report{Actor: e.number, Epoch: e.serial, Text: err.Error()}
	switch {
	case errors.Is(err, errCancelled):
		r.Verb = cancelled
	case errors.Is(err, doorbell.ErrBroken), errors.Is(err, context.Canceled) && e.anyone.Err() != nil:
		r.Verb = broken
	case errors.Is(err, doorbell.ErrKey):
		r.Verb = stale
	default:
		Expect(errors.Is(err, doorbell.ErrPeerLost), "lane %d, epoch %d: %v", e.number, e.serial, err)
		r.Verb = lost
	}
	e.say(r)
}

// watch complains when the connection to a rank fails, for that may drop messages whose sends
// have ended. It has a receive wait for what never comes.
func (e *epoch) watch(rank int) (stop func()) {
	ended := func(err error) {
		if !errors.Is(err, context.Canceled) {
			e.complain(err)
		}
	}
	if e.number == sharedLane {
		ctx, cancel := context.WithCancel(context.Background())
		r, done := e.Tags(silentContext).StartRecv(rank, 0, nil, nil), make(chan struct{})
		go func() { ended(r.Await(ctx)); close(done) }()
		return func() { cancel(); <-done }
	}
	r := &events.Request{OnDone: func(r *events.Request) { ended(r.Err()) }}
	if err := e.worker.Tags(silentContext).Recv(rank, 0, nil, nil, r); err != nil {
		ended(err)
	}
	return func() { r.Cancel(); _ = e.worker.Wait(context.Background(), r) }
}

// form makes the epoch's group and its queues.
func (e *epoch) form() (err error) {
	e.sweep()
	e.createQueue()
	if e.group, err = e.api.Survivors(e.anyone); err != nil {
		return err
	}
	if got := membersOf(e.group); !slices.Equal(got, e.members) {
		return fmt.Errorf("%w: the survivors are %v, not %v", doorbell.ErrBroken, got, e.members)
	}
	e.count("survivors", 1)
	return e.openQueues()
}

// close runs once no member uses the epoch any more.
func (e *epoch) close() {
	e.release()
	for _, c := range []interface{ Close() error }{e.group, e.queue} {
		if c != nil {
			OK(c.Close())
		}
	}
	for _, s := range e.senders {
		if s != nil {
			OK(s.Close())
		}
	}
}

func (e *epoch) release() {
	for _, c := range slices.Backward(e.held) {
		OK(c.Close())
	}
	e.held = nil
}

func (e *epoch) at(rank int) events.Endpoint { return events.Endpoint{Rank: rank, Worker: e.number} }
func (e *epoch) pick() int                   { return e.members[e.plan.IntN(len(e.members))] }
