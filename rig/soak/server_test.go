package soak_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/tag"
)

// What a client asks of a server, as the tag of a message. Its Imm is the start of its text.
const (
	askKey       = iota     // of the client's first region, and the next tag of its second
	askEcho      = iota + 1 // the text
	askDismissal            // to be disconnected
	asks         = 4

	longestAsk = 256 << 10
)

// server runs beside a rank's job, for the loners of all ranks.
type server struct {
	*doorbell.Server
	running sync.WaitGroup
	clients atomic.Int64
}

func (r *rank) listen() *server {
	s := &server{Server: Must(doorbell.Listen(context.Background(), net.JoinHostPort(r.Hosts[r.Rank()], "0"), r.options()...))}
	s.running.Go(func() {
		for last := doorbell.ServerRank; ; {
			client, err := s.Accept(context.Background())
			if err != nil {
				Is(err, doorbell.ErrClosed)
				return
			}
			Expect(client != last, "client %d was accepted twice", client)
			last = client
			s.clients.Add(1)
			s.running.Go(func() { s.attend(client) })
		}
	})
	return s
}

// attend gives a client regions of its own and answers it, until it has left.
func (s *server) attend(client int) {
	defer s.clients.Add(-1)
	regions := [2]*dma.Region{newRegion(&s.Process, slotSize, true), newRegion(&s.Process, slotSize, false)}
	ctx, tags, buf := Must(s.PeerContext(client)), s.Tags(dataContext), make([]byte, longestAsk)
	var err error
	for number := uint64(0); err == nil; number++ {
		var got tag.Status
		if got, err = tags.RecvMatch(ctx, tag.Match{From: doorbell.Endpoint{Rank: client}, Ignore: ^uint64(0)}, doorbell.Bytes(buf)); err != nil {
			break
		}
		answer, ask := buf[:got.Size], got.Tag%asks
		Expect(got.Tag/asks == number, "message %d of client %d came as %+v", number, client, got)
		same(answer, text{int(got.Imm), got.Size}.bytes(), "a message from client %d", client)
		if ask == askDismissal {
			break
		} else if ask != askEcho {
			answer = Must(regions[ask-askKey].Key())
		}
		err = tags.Send(ctx, client, got.Tag, answer)
	}
	Expect(err == nil || errors.Is(err, doorbell.ErrPeerLost) || errors.Is(err, context.Canceled), "client %d: %v", client, err)
	s.Disconnect(client)
	<-ctx.Done()
	for _, region := range regions {
		OK(region.Close())
	}
}

// awaitLastClient runs once every loner has halted, is dead or has been given up.
func (s *server) awaitLastClient() {
	Expect(eventually(func() bool { return s.clients.Load() == 0 }), "the server still has %d clients", s.clients.Load())
}

func (s *server) close() {
	OK(s.Close())
	s.running.Wait()
}
