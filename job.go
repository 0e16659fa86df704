package doorbell

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/internal/control"
	"github.com/doorbell/doorbell/tag"
)

// lingerTime bounds how long Close keeps this rank's memory for ranks that still run.
const lingerTime = 5 * time.Second

// Job is this process's part in a job of ranks. Its methods are safe from any goroutine.
type Job struct {
	mesh       *control.Mesh
	cards      []card
	devices    []opened
	forced     bool
	passedOver error // why backends could not be used

	node   *events.Node
	shared *events.Shared
	mux    *am.Mux
	world  *coll.Group
	tags   *tag.Engine
	active *am.Shared
	memory *dma.Memory

	close func() error
}

// Join returns once every rank of the job has called it. The rank and the size come
// from doorbell-run, or from RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and
// DOORBELL_TOKEN. Without those, the process is a job of one.
//
// ctx bounds only the joining; with no deadline, Join waits five minutes.
func Join(ctx context.Context, options ...Option) (*Job, error) {
	s := &settings{values: make(map[string]string), log: slog.Default()}
	for _, option := range options {
		option(s)
	}
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, joinTimeout)
		defer cancel()
	}
	j := &Job{forced: s.get("DOORBELL_BACKEND") != ""}
	j.close = sync.OnceValue(j.leave)
	if err := j.meet(ctx, s); err != nil {
		return nil, errors.Join(fmt.Errorf("doorbell: %w", err), closeDevices(j.devices))
	}
	if err := j.start(s.log); err != nil {
		j.mesh.Close()
		return nil, errors.Join(fmt.Errorf("doorbell: %w", err), closeDevices(j.devices))
	}
	j.warnOfFallback(s)
	return j, nil
}

// meet opens the devices, and learns those of the other ranks.
func (j *Job) meet(ctx context.Context, s *settings) (err error) {
	config := control.Config{Log: s.log}
	if config.Rank, config.Size, err = s.place(); err != nil {
		return err
	}
	if config.Timeout, err = s.option("peer_timeout").Duration("peer_timeout", defaultPeerTimeout); err != nil {
		return err
	}
	if config.Interface, err = s.controlInterface(); err != nil {
		return err
	}
	if config.Ports, err = s.option("control_ports").Range("control_ports"); err != nil {
		return err
	}
	if config.Size > 1 {
		if config.MasterHost, config.MasterPort, err = s.master(); err != nil {
			return err
		}
		if config.Token, err = s.token(); err != nil {
			return err
		}
	}
	var mine card
	if mine.Host, err = os.Hostname(); err != nil {
		return err
	}
	if j.devices, err = s.openDevices(); err != nil {
		return err
	}
	j.passedOver = errors.Join(s.passedOver...)
	for _, d := range j.devices {
		mine.Wires = append(mine.Wires, d.wire)
	}
	if config.Card, err = json.Marshal(mine); err != nil {
		return err
	}
	j.mesh, err = control.Join(ctx, config)
	return err
}

// start picks the routes and builds the layers.
func (j *Job) start(log *slog.Logger) error {
	j.cards = make([]card, j.mesh.Size)
	for rank, encoded := range j.mesh.Cards {
		if err := json.Unmarshal(encoded, &j.cards[rank]); err != nil {
			return fmt.Errorf("rank %d: %w: %w", rank, ErrProtocol, err)
		}
	}
	if err := j.route(); err != nil {
		return err
	}
	config := events.Config{Rank: j.mesh.Rank, Size: j.mesh.Size, Job: j.mesh.Job, Route: j.deviceFor, Host: j.hosts(), Log: log, Send: j.mesh.Send}
	for _, d := range j.devices {
		config.Devices = append(config.Devices, d.Device)
	}
	j.node = events.NewNode(config)
	first, err := j.newWorker()
	if err != nil {
		return errors.Join(err, j.node.Close())
	}
	j.shared, j.mux = events.Share(first.Worker), first.mux
	j.tags, j.active = first.tags, am.Share(j.shared, first.messages)
	j.world, j.memory = coll.Share(j.shared, first.world), dma.New(j.shared, first.sync)
	j.mesh.Start(j.node)
	return nil
}

// Close leaves the job, and closes all that came from it. Calls that are under way
// fail with ErrClosed. It counts as a use of each open Worker, so stop their
// owners first, and do not call it from a Worker's callback.
//
// Messages that have been sent are still delivered. While this rank has a window
// or a region open, and on rank 0, Close first waits up to five seconds for the
// other ranks to close too. If they may need its memory for longer, call Barrier first.
func (j *Job) Close() error { return j.close() }

func (j *Job) leave() error {
	err := j.node.CloseWorkers(1)
	// Rank 0 tells the others when they can go.
	if j.memory.Exposed() || j.Rank() == 0 && j.Size() > 2 {
		j.mesh.Linger(lingerTime)
	}
	err = errors.Join(err, j.shared.Close(), j.node.Close())
	j.mesh.Close()
	return errors.Join(err, j.memory.Close(), closeDevices(j.devices))
}

// Rank returns this process's number in the job, from 0.
func (j *Job) Rank() int { return j.mesh.Rank }

// Size returns the number of ranks.
func (j *Job) Size() int { return j.mesh.Size }

// Host returns the name of this rank's host.
func (j *Job) Host() string { return j.cards[j.Rank()].Host }

// LocalRank returns this rank's number among those on its host.
func (j *Job) LocalRank() int { return j.neighbours(j.Rank()) }

// LocalSize returns the number of ranks on this host.
func (j *Job) LocalSize() int { return j.neighbours(j.Size()) }

func (j *Job) neighbours(below int) (n int) {
	for _, c := range j.cards[:below] {
		if c.Host == j.Host() {
			n++
		}
	}
	return n
}

// PeerContext returns a context that ends when that rank is lost or the job is
// closed; context.Cause says why. It ties a wait that names no rank, such as a
// receive, to the one that should end it. Such a wait first gets all that the
// rank had sent.
func (j *Job) PeerContext(rank int) (context.Context, error) {
	if err := j.node.CheckRank(rank); err != nil {
		return nil, err
	}
	j.mesh.Watch(rank)
	return j.node.Peer(rank), nil
}
