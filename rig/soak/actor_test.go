package soak_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// actor is a goroutine that makes calls.
type actor struct {
	*rank
	number   int
	api      either.API
	rng      *rand.Rand
	epochs   chan *epoch
	slots    [ranks + 1][2]slot // by target and area; the last are at a server
	commons  [ranks][3]slot
	sent     [ranks][lanes]numbering // active messages, by endpoint
	returned quarantine

	invitations int64 // that it has made
	invitee     invitee
}

type operation struct {
	name string
	run  func(a *actor, target int) error
}

// solos are the operations that need nothing of another actor. The transfers need nothing but slots.
var solos = append([]operation{
	{"contended-atomic", (*actor).contend}, {"mutex", (*actor).lock}, {"call", (*actor).call}, {"inject", (*actor).inject},
}, transfers...)

var transfers = []operation{
	{"put", (*actor).put}, {"get", (*actor).get}, {"shaped-put", (*actor).putShape}, {"shaped-get", (*actor).getShape},
	{"accumulate", (*actor).accumulate}, {"atomic", (*actor).atomic},
}

func operations() (names []string) {
	for _, op := range solos {
		names = append(names, op.name)
	}
	return append(names, "tagged", "queued", "event", "rally", "notification", "withdrawal", "collective", "series", "split", "invitation", "survivors", "visit")
}

func newActor(r *rank, number int) *actor {
	a := &actor{rank: r, number: number, api: Must(either.New(r.Job, either.Shared)), epochs: make(chan *epoch, 1)}
	if a.rng = rand.New(rand.NewPCG(r.Seed, uint64(a.id()))); number == workerLane {
		a.api = either.Of(r.worker)
	}
	if a.claimSlots(); number < lanes {
		a.api.Messages().Handle(handlerID, r.handler())
		a.api.World().Handle(handlerID, a.invitee.handle)
	}
	return a
}

// id numbers the actors of all ranks.
func (a *actor) id() int { return a.Rank()*actors + a.number }

// follow runs the epochs of the actor's lane, until it is given none.
func (a *actor) follow() {
	for last := new(epoch); ; {
		if a.say(report{Verb: idle, Actor: a.number}); a.number == workerLane {
			OK(a.worker.Until(context.Background(), func() bool { return len(a.epochs) > 0 }))
		}
		e := <-a.epochs
		if last.close(); e == nil {
			return
		}
		last, e.actor = e, a
		e.run()
	}
}

// roam is the loner's work.
func (a *actor) roam() {
	for !a.halted.Load() {
		if a.rng.IntN(40) == 0 {
			a.perform(operation{"visit", (*actor).visitServer})
		}
		a.solo()
		a.step()
	}
	a.say(report{Verb: idle, Actor: a.number})
}

func (a *actor) step() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.steps[a.number]++
}

func (a *actor) solo() { a.perform(solos[a.rng.IntN(len(solos))]) }

// perform runs an operation on some rank. Nothing but its own cancelling helps it to end.
func (a *actor) perform(op operation) {
	target := a.rng.IntN(ranks)
	if Must(a.PeerContext(target)).Err() != nil && a.rng.IntN(10) > 0 {
		target = a.Rank()
	}
	switch err := op.run(a, target); {
	case err == nil:
		a.count(op.name, 1)
	case errors.Is(err, doorbell.ErrKey):
		a.say(report{Verb: stale, Actor: a.number, Text: fmt.Sprintf("%s: %v", op.name, err)})
	case !errors.Is(err, errCancelled):
		Expect(errors.Is(err, doorbell.ErrPeerLost), "actor %d: %s on rank %d: %v", a.number, op.name, target, err)
		a.count("failed", 1)
		a.say(report{Verb: lost, Actor: a.number, Text: fmt.Sprintf("%s: %v", op.name, err)})
	}
}

// errCancelled is how a call ends that its actor chose to cancel.
var errCancelled = errors.New("cancelled on purpose")

// rash reports whether to cancel a call, which happens once in so many.
func (a *actor) rash(odds int) bool { return a.Cancels && a.rng.IntN(odds) == 0 }

// try makes a blocking call, at times with a deadline that is too near.
func (a *actor) try(ctx context.Context, call func(context.Context) error) error {
	return a.risk(ctx, 5, call)
}

// risk is try, with that deadline once in so many.
func (a *actor) risk(ctx context.Context, odds int, call func(context.Context) error) error {
	if !a.rash(odds) {
		return call(ctx)
	}
	return a.hurry(ctx, call)
}

// insist tries a call until it ends for another reason than that deadline.
func (a *actor) insist(ctx context.Context, call func(context.Context) error) error {
	for {
		if err := a.try(ctx, call); !errors.Is(err, errCancelled) {
			return err
		}
	}
}

func (a *actor) hurry(ctx context.Context, call func(context.Context) error) error {
	soon, cancel := context.WithTimeout(ctx, time.Duration(upTo(a.rng, 20_000))*time.Microsecond)
	defer cancel()
	return a.excuse(call(soon), context.DeadlineExceeded)
}

// await is try for a request, which it may also cancel outright.
func (a *actor) await(ctx context.Context, p either.Pending) error {
	if !a.rash(10) {
		return a.try(ctx, p.Wait)
	}
	p.Cancel()
	return a.excuse(p.Wait(context.Background()), context.Canceled)
}

func (a *actor) excuse(err, asked error) error {
	if !errors.Is(err, asked) {
		return err
	}
	a.count("cancelled", 1)
	return errCancelled
}
