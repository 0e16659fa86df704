package hwprobe

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
)

// duplex is a queue each way between the first two ranks, through one API or the other.
type duplex struct {
	*trial
	in       *queue.Queue
	out      *queue.Sender
	workerIn *queue.WorkerQueue
	workerTo *queue.WorkerSender
	bufs     [][]byte // what each goroutine received last
}

// duplex returns nil on the other ranks.
func (t *trial) duplex() (d *duplex, err error) {
	if t.job.Rank() > 1 {
		return nil, nil
	}
	d = &duplex{trial: t, bufs: make([][]byte, t.Goroutines)}
	config, peer := queue.Config{SlotSize: max(t.size, 8)}, t.job.Rank()^1
	if t.worker == nil {
		if d.in, err = t.job.NewQueue("bench", config); err != nil {
			return nil, err
		}
		d.out, err = t.job.OpenQueue(t.ctx, peer, "bench")
		t.cleanUp = append(t.cleanUp, d.out.Close, d.in.Close)
		return d, err
	}
	if d.workerIn, err = t.worker.NewQueue("bench", config); err != nil {
		return nil, err
	}
	d.workerTo, err = t.worker.OpenQueue(events.Endpoint{Rank: peer, Worker: t.worker.Endpoint().Worker}, "bench", nil)
	t.cleanUp = append(t.cleanUp, d.workerTo.Close, d.workerIn.Close)
	return d, err
}

func (d *duplex) send(data []byte, n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		if d.worker == nil {
			err = d.out.Send(d.ctx, data)
		} else {
			err = d.workerTo.Send(d.ctx, data)
		}
	}
	return err
}

// recv leaves the last of n messages in bufs[g].
func (d *duplex) recv(g, n int) (err error) {
	m := queue.Message{Data: d.bufs[g]}
	for ; n > 0 && err == nil; n-- {
		if d.worker == nil {
			m, err = d.in.Recv(d.ctx, m.Data)
		} else {
			m, err = d.workerIn.Recv(d.ctx)
		}
	}
	d.bufs[g] = m.Data
	return err
}

func (d *duplex) last() []byte { return d.bufs[0] }

func (t *trial) queueLatency() error {
	d, err := t.duplex()
	if d == nil || err != nil {
		return err
	}
	t.ops = 2
	t.verify(d.last, t.size)
	data, first := t.payload(t.size), t.job.Rank() == 0
	t.loop = func(n int) (err error) {
		for turn := 0; turn < 2*n && err == nil; turn++ {
			if (turn%2 == 0) == first {
				err = d.send(data, 1)
			} else {
				err = d.recv(0, 1)
			}
		}
		return err
	}
	return nil
}

// queueStream ends each batch with an answer, so all that was sent has been received.
func (t *trial) queueStream() error {
	d, err := t.duplex()
	if d == nil || err != nil {
		return err
	}
	t.ops = t.Goroutines
	if t.job.Rank() == 1 {
		t.verify(d.last, t.size)
		t.loop = func(n int) error {
			return errors.Join(t.together(func(g int) error { return d.recv(g, n) }), d.send(nil, 1))
		}
		return nil
	}
	data := t.payload(t.size)
	t.loop = func(n int) error {
		if err := t.together(func(int) error { return d.send(data, n) }); err != nil {
			return err
		}
		return d.recv(0, 1)
	}
	return nil
}

func (t *trial) wakeLatency() error {
	t.size = 8
	d, err := t.duplex()
	if d == nil || err != nil {
		return err
	}
	t.loop = func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			if t.job.Rank() == 1 {
				time.Sleep(3 * time.Millisecond) // long enough for rank 0 to fall asleep
				err = d.send(binary.LittleEndian.AppendUint64(nil, uint64(time.Now().UnixNano())), 1)
			} else if err = d.recv(0, 1); err == nil {
				t.elapsed += time.Since(time.Unix(0, int64(binary.LittleEndian.Uint64(d.last()))))
			}
		}
		return err
	}
	return nil
}
