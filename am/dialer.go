package am

import (
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
)

// Dialer keeps a stream to the channel of one id on each endpoint that has been used.
type Dialer struct {
	recent  []*Stream // by rank
	streams map[events.Endpoint]*Stream

	// OnFail, if set, runs inside Advance when a stream has failed, which is after its
	// peer's last message. The next use opens another.
	OnFail func(*Stream)

	mux  *Mux
	id   string
	mode Mode
}

// Known returns the stream to an endpoint if it is at hand, or nil. It is small enough to inline.
func (d *Dialer) Known(to events.Endpoint) *Stream {
	if uint(to.Rank) < uint(len(d.recent)) {
		if s := d.recent[to.Rank]; s != nil && s.worker == to.Worker {
			return s
		}
	}
	return nil
}

// To returns the stream to an endpoint.
func (d *Dialer) To(to events.Endpoint) (s *Stream, err error) {
	if s = d.Known(to); s != nil {
		return s, nil
	}
	if s = d.streams[to]; s == nil {
		s, err = d.mux.start(to, &Stream{worker: to.Worker, id: d.id, mode: d.mode, credits: window, size: hal.MaxRegion, eager: MaxLent, onFail: d.failed})
		if err != nil {
			return nil, err
		}
		if d.streams == nil {
			d.streams = make(map[events.Endpoint]*Stream)
		}
		d.streams[to] = s
	}
	d.recent = append(d.recent, make([]*Stream, max(0, to.Rank+1-len(d.recent)))...)
	d.recent[to.Rank] = s
	return s, nil
}

func (d *Dialer) failed(s *Stream) {
	delete(d.streams, s.Peer())
	if d.recent[s.Peer().Rank] = nil; d.OnFail != nil {
		d.OnFail(s)
	}
}
