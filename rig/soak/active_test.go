package soak_test

import (
	"bytes"
	"context"
	"encoding/binary"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
)

const handlerID = 1

// numbering counts an actor's active messages to one endpoint: all that it began, and those that must have come.
type numbering struct{ Begun, Sure int64 }

// header says what an active message holds, and what its reply shall.
type header struct {
	Actor       int64
	Before      numbering
	Data, Reply [2]int64
}

func textOf(pair [2]int64) text { return text{int(pair[0]), int(pair[1])} }

// handler checks the bytes of each message, and that none is lost, repeated or overtaken.
func (r *rank) handler() am.Handler {
	var seen [ranks * actors]numbering
	return func(m *am.Message) error {
		defer fatal()
		var h header
		Must(binary.Decode(m.Header, le, &h))
		last := &seen[h.Actor]
		Expect(int(h.Actor)/actors == m.From.Rank && h.Before.Begun >= last.Begun && (r.Resets || h.Before.Sure <= last.Sure),
			"the active message %+v came from %v after %+v", h, m.From, *last)
		*last = numbering{h.Before.Begun + 1, h.Before.Sure + 1}
		answer := func(m *am.Message, err error) error {
			if err != nil { // its sender has cancelled it, or is lost
				return nil
			}
			defer fatal()
			same(m.Data, textOf(h.Data).bytes(), "an active message from %v", m.From)
			return m.Reply(textOf(h.Reply).bytes())
		}
		if m.Size <= am.MaxLent {
			return answer(m, nil)
		}
		return m.Land(make([]byte, m.Size), answer)
	}
}

// fatal carries a handler's panic past the library, which would make an error of it.
func fatal() {
	if p := recover(); p != nil {
		go panic(p)
		select {}
	}
}

func (a *actor) sendActive(target int, data, reply text, send func(to events.Endpoint, header, data []byte) error) error {
	to, buf := events.Endpoint{Rank: target, Worker: a.rng.IntN(lanes)}, bytes.Clone(data.bytes())
	n := &a.sent[target][to.Worker]
	h := header{int64(a.id()), *n, [2]int64{int64(data.Start), int64(data.Size)}, [2]int64{int64(reply.Start), int64(reply.Size)}}
	err := a.returned.take(buf, send(to, Must(binary.Append(nil, le, h)), buf))
	if n.Begun++; err == nil {
		n.Sure++
	}
	return err
}

func (a *actor) call(target int) error {
	want := newText(a.rng, largest/4)
	return a.sendActive(target, newText(a.rng, largest), want, func(to events.Endpoint, header, data []byte) error {
		buf := make([]byte, want.Size)
		reply := buf[:0]
		err := a.await(context.Background(), a.api.Messages().Call(to, handlerID, header, data, &reply))
		if err == nil {
			same(reply, want.bytes(), "a reply from %v", to)
		}
		return a.returned.take(buf, err)
	})
}

func (a *actor) inject(target int) error {
	return a.sendActive(target, newText(a.rng, am.MaxLent), text{}, func(to events.Endpoint, header, data []byte) error {
		return a.api.Messages().Inject(context.Background(), to, handlerID, header, data)
	})
}
