package soak_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// card is the header of an invitation.
type card struct {
	Recipe       recipe
	Host, Number int64 // the root's rank in the job, and its count of invitations
}

// invitee is a lane's part in the calls of other ranks alone. It runs inside Advance.
type invitee struct {
	open     atomic.Int64        // parts that have not ended
	last     [ranks]atomic.Int64 // by host, the number of the latest invitation
	returned quarantine
}

func (v *invitee) handle(in *coll.Invitation) (coll.Call, error) {
	defer fatal()
	var c card
	Must(binary.Decode(in.Header, le, &c))
	Expect(in.Kind == c.Recipe.Kind && in.Root == int(c.Recipe.Root), "the invitation %+v came as %+v", c, in)
	v.open.Add(1)
	v.last[c.Host].Store(max(c.Number, v.last[c.Host].Load())) // one that was cancelled may come late
	s := c.Recipe.shareOf(in.Rank, in.Size)
	in.OnDone = func(err error) {
		defer fatal()
		_ = s.check(&v.returned, err, fmt.Sprint("an invitation from rank ", c.Host)) // its root judges an error
		v.returned.keep(4)                                                            // little, for the heap's growth counts it
		v.open.Add(-1)
	}
	return s.call, nil
}

// invite has most members call a collective alone, all at once. One that is cancelled must leave the group whole.
func (e *epoch) invite() error {
	n, me := len(e.members), e.group.Rank()
	succeeded := make([]int64, ranks) // by host, the number of its invitation
	if e.rng.IntN(4) > 0 {
		e.invitations++
		c := card{newRecipe(e.rng, coll.KindBroadcast+coll.Kind(e.rng.IntN(4)), n, largest/16/ranks), int64(e.Rank()), e.invitations}
		c.Recipe.Root = int64(me)
		s := c.Recipe.shareOf(me, n)
		p := e.group.Start(s.call.Invite(handlerID, Must(binary.Append(nil, le, c))))
		switch err := e.counted("invitation", s.check(&e.returned, e.await(e.everyone, p), "the root of an invitation")); {
		case err == nil:
			succeeded[e.Rank()] = c.Number
		case errors.Is(err, doorbell.ErrClosed): // a member has failed to form the group
			return fmt.Errorf("%w: %w", doorbell.ErrBroken, err)
		case !errors.Is(err, errCancelled):
			return err
		}
	}
	if err := e.group.Start(coll.Allreduce(succeeded, succeeded, coll.Max)).Wait(e.everyone); err != nil {
		return err
	}
	for host, number := range succeeded {
		Expect(host == e.Rank() || e.invitee.last[host].Load() >= number, "lane %d: invitation %d of rank %d succeeded without this rank", e.number, number, host)
	}
	return nil
}
