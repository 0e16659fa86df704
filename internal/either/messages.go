package either

import (
	"context"
	"errors"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/tag"
)

// Pending is an operation that has been started, or refused.
type Pending interface {
	Wait(ctx context.Context) error
	Cancel()
	Ended() bool
}

// Tags is a context of tagged messages.
type Tags interface {
	Send(to tag.Envelope, data doorbell.Layout) Pending
	Inject(to tag.Envelope, data []byte) error
	Recv(m tag.Match, into doorbell.Layout, status *tag.Status) Pending
	Probe(m tag.Match, status *tag.Status) Pending
	Claim(m tag.Match, claimed *tag.Claimed) Pending
	RecvClaimed(claimed tag.Claimed, into doorbell.Layout) Pending
	TryProbe(m tag.Match) (tag.Status, bool)
	TryClaim(m tag.Match) (tag.Claimed, bool)

	// These take the shortest paths, to and from the endpoint of the same number on a rank.
	SendPlain(ctx context.Context, rank int, tag uint64, data []byte) error
	RecvPlain(ctx context.Context, rank int, tag uint64, buf []byte) (tag.Status, error)
}

// Messages is active messages.
type Messages interface {
	Handle(id am.ID, handler am.Handler)
	Inject(ctx context.Context, to events.Endpoint, id am.ID, header, data []byte) error
	Call(to events.Endpoint, id am.ID, header, data []byte, reply *[]byte) Pending
}

// Group runs collectives.
type Group interface {
	Rank() int
	Size() int
	JobRank(rank int) int
	Start(call coll.Call) Pending
	Split(ctx context.Context, colour, key int) (Group, error)
	Handle(id am.ID, handler coll.Handler)
	Close() error
}

type sharedPending struct{ *events.SharedRequest }

func (p sharedPending) Ended() bool {
	select {
	case <-p.Done():
		return true
	default:
		return false
	}
}

type workerPending struct {
	events.Request
	worker  *worker
	refused error
}

// start gives f a request of its own.
func (w *worker) start(f func(*events.Request) error) Pending {
	p := &workerPending{worker: w}
	p.refused = f(&p.Request)
	return p
}

func (p *workerPending) Ended() bool { return p.Done() }

func (p *workerPending) Wait(ctx context.Context) error {
	if p.refused != nil {
		return p.refused
	}
	return p.worker.Wait(ctx, &p.Request)
}

func (s shared) Tags(context uint32) Tags  { return sharedTags{s.Job.Tags(context)} }
func (w *worker) Tags(context uint32) Tags { return workerTags{w.Worker.Tags(context), w} }

type sharedTags struct{ *tag.Context }

func (t sharedTags) Send(to tag.Envelope, data doorbell.Layout) Pending {
	return sharedPending{t.StartSendTo(to, data)}
}

func (t sharedTags) Recv(m tag.Match, into doorbell.Layout, status *tag.Status) Pending {
	return sharedPending{t.StartRecvMatch(m, into, status)}
}

func (t sharedTags) Probe(m tag.Match, status *tag.Status) Pending {
	return sharedPending{t.StartProbe(m, status)}
}

func (t sharedTags) Claim(m tag.Match, claimed *tag.Claimed) Pending {
	return sharedPending{t.StartClaim(m, claimed)}
}

func (t sharedTags) RecvClaimed(claimed tag.Claimed, into doorbell.Layout) Pending {
	return sharedPending{t.StartRecvClaimed(claimed, into)}
}

func (t sharedTags) SendPlain(ctx context.Context, rank int, tag uint64, data []byte) error {
	return t.Context.Send(ctx, rank, tag, data)
}

func (t sharedTags) RecvPlain(ctx context.Context, rank int, tag uint64, buf []byte) (tag.Status, error) {
	return t.Context.Recv(ctx, rank, tag, buf)
}

type workerTags struct {
	*tag.WorkerContext
	w *worker
}

func (t workerTags) Send(to tag.Envelope, data doorbell.Layout) Pending {
	return t.w.start(func(r *events.Request) error { return t.SendTo(to, data, r) })
}

func (t workerTags) Recv(m tag.Match, into doorbell.Layout, status *tag.Status) Pending {
	return t.w.start(func(r *events.Request) error { return t.RecvMatch(m, into, status, r) })
}

func (t workerTags) Probe(m tag.Match, status *tag.Status) Pending {
	return t.w.start(func(r *events.Request) error { return t.WorkerContext.Probe(m, status, r) })
}

func (t workerTags) Claim(m tag.Match, claimed *tag.Claimed) Pending {
	return t.w.start(func(r *events.Request) error { return t.WorkerContext.Claim(m, claimed, r) })
}

func (t workerTags) RecvClaimed(claimed tag.Claimed, into doorbell.Layout) Pending {
	return t.w.start(func(r *events.Request) error { return t.WorkerContext.RecvClaimed(claimed, into, r) })
}

func (t workerTags) SendPlain(ctx context.Context, rank int, tag uint64, data []byte) error {
	return t.w.wait(ctx, t.WorkerContext.Send(rank, tag, data, &t.w.request))
}

func (t workerTags) RecvPlain(ctx context.Context, rank int, tag uint64, buf []byte) (status tag.Status, err error) {
	err = t.w.wait(ctx, t.WorkerContext.Recv(rank, tag, buf, &status, &t.w.request))
	return status, err
}

func (s shared) Messages() Messages  { return sharedMessages{s.Job.Messages()} }
func (w *worker) Messages() Messages { return workerMessages{w.Worker.Messages(), w} }

type sharedMessages struct{ *am.Shared }

func (m sharedMessages) Call(to events.Endpoint, id am.ID, header, data []byte, reply *[]byte) Pending {
	return sharedPending{m.StartCall(to, id, header, data, reply)}
}

type workerMessages struct {
	*am.Handlers
	w *worker
}

func (m workerMessages) Inject(ctx context.Context, to events.Endpoint, id am.ID, header, data []byte) error {
	for {
		if err := m.Handlers.Inject(to, id, header, data); !errors.Is(err, doorbell.ErrFull) || ctx.Err() != nil {
			return err
		}
		m.w.Advance()
	}
}

func (m workerMessages) Call(to events.Endpoint, id am.ID, header, data []byte, reply *[]byte) Pending {
	return m.w.start(func(r *events.Request) error { return m.Handlers.Call(to, id, header, data, reply, r) })
}

func (s shared) World() Group  { return sharedGroup{s.Job.World()} }
func (w *worker) World() Group { return workerGroup{w.Worker.World(), w} }

func (s shared) Survivors(ctx context.Context) (Group, error) {
	group, err := s.Job.Survivors(ctx)
	if err != nil {
		return nil, err
	}
	return sharedGroup{group}, nil
}

func (w *worker) Survivors(ctx context.Context) (Group, error) {
	var group *coll.WorkerGroup
	if err := w.wait(ctx, w.Worker.Survivors(&group, &w.request)); err != nil {
		return nil, err
	}
	return workerGroup{group, w}, nil
}

type sharedGroup struct{ *coll.Group }

func (g sharedGroup) Start(call coll.Call) Pending { return sharedPending{g.Group.Start(call)} }

func (g sharedGroup) Split(ctx context.Context, colour, key int) (Group, error) {
	part, err := g.Group.Split(ctx, colour, key)
	if part == nil {
		return nil, err
	}
	return sharedGroup{part}, nil
}

type workerGroup struct {
	*coll.WorkerGroup
	w *worker
}

func (g workerGroup) Start(call coll.Call) Pending {
	return g.w.start(func(r *events.Request) error { return g.WorkerGroup.Start(call, r) })
}

func (g workerGroup) Split(ctx context.Context, colour, key int) (Group, error) {
	var part *coll.WorkerGroup
	if err := g.w.wait(ctx, g.WorkerGroup.Split(colour, key, &part, &g.w.request)); part == nil {
		return nil, err
	}
	return workerGroup{part, g.w}, nil
}
