package soak_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/tag"
)

// atServer is the target whose slots are the regions that a server has given the actor.
const atServer = ranks

// visit is an actor as the client of a server.
type visit struct {
	*actor
	client *doorbell.Client
	asked  uint64
}

// visitServer dials the target's server, uses it for a while, and leaves or is disconnected.
func (a *actor) visitServer(target int) error {
	v, alive := &visit{actor: a}, Must(a.PeerContext(target))
	if alive.Err() != nil { // its port may be another program's by now
		return context.Cause(alive)
	}
	err := a.try(alive, func(ctx context.Context) (err error) {
		v.client, err = doorbell.Dial(ctx, string(a.servers[target]), a.options()...)
		return err
	})
	if err == nil {
		err = v.stay()
		OK(v.client.Close())
		a.slots[atServer] = [2]slot{}
	} else if !errors.Is(err, errCancelled) {
		err = fmt.Errorf("%w: %w", doorbell.ErrPeerLost, err)
	}
	if errors.Is(err, doorbell.ErrPeerLost) { // the conductor knows ranks of the job alone
		return fmt.Errorf("%w: the server of rank %d: %s", doorbell.ErrPeerLost, target, strings.ReplaceAll(err.Error(), "rank ", "peer "))
	}
	return err
}

func (v *visit) stay() error {
	for area := range v.slots[atServer] {
		key, err := v.ask(askKey+uint64(area), text{})
		if err != nil {
			return err
		}
		remote, err := v.client.Import(context.Background(), key)
		if err != nil {
			return v.unlessDismissed(err)
		}
		v.slots[atServer][area] = slot{Memory: v.api.Memory(remote), name: fmt.Sprintf("client %d in its region %d", v.client.Rank(), area), shadow: make([]byte, slotSize)}
	}
	for range 8 + upTo(v.rng, v.Run) {
		run := transfers[v.rng.IntN(len(transfers))].run
		if v.rng.IntN(4) == 0 {
			run = v.echo
		}
		if err := run(v.actor, atServer); err != nil && !errors.Is(err, errCancelled) {
			return v.unlessDismissed(err)
		}
	}
	err := cmp.Or(v.slots[atServer][0].settle(), v.slots[atServer][1].settle())
	if err == nil && v.rng.IntN(3) == 0 {
		_, err = v.ask(askDismissal, text{})
		Is(err, doorbell.ErrPeerLost)
		return nil
	}
	return v.unlessDismissed(err)
}

// unlessDismissed returns err, but for a stale key of a client whose server has closed its regions upon losing it.
func (v *visit) unlessDismissed(err error) error {
	if server := Must(v.client.PeerContext(doorbell.ServerRank)); errors.Is(err, doorbell.ErrKey) && eventually(func() bool { return server.Err() != nil }) {
		return context.Cause(server)
	}
	return err
}

func (v *visit) echo(*actor, int) error {
	t := newText(v.rng, longestAsk)
	answer, err := v.ask(askEcho, t)
	if err == nil {
		same(answer, t.bytes(), "the echo to client %d", v.client.Rank())
	}
	return err
}

// ask starts its receive first, so that a connection which drops the message or its answer fails that.
func (v *visit) ask(what uint64, t text) ([]byte, error) {
	ctx, tags, to := context.Background(), v.client.Tags(dataContext), tag.Envelope{Tag: v.asked*asks + what, Imm: uint64(t.Start)}
	v.asked++
	var status tag.Status
	answer, data := make([]byte, max(t.Size, 4096)), bytes.Clone(t.bytes())
	received := tags.StartRecv(doorbell.ServerRank, to.Tag, answer, &status)
	if err := v.returned.take(data, tags.SendTo(ctx, to, scattered(v.rng, data))); err != nil {
		return nil, err // closing the client ends the receive
	}
	err := received.Wait(ctx)
	return answer[:status.Size], err
}
