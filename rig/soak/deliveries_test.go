package soak_test

import (
	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/tag"
)

// delivery is a text that each member puts, in parts, into its slot at the next of a ring.
type delivery struct {
	text
	to, from        int
	area, at, parts int
}

func (e *epoch) newDelivery() delivery {
	n, me := len(e.members), e.group.Rank()
	shift, t := e.plan.IntN(n), newText(e.plan, slotSize)
	return delivery{t, e.members[(me+shift)%n], e.members[(me+n-shift)%n], e.plan.IntN(2), place(e.plan, t.Size), 1 + e.plan.IntN(4)}
}

func (d delivery) part(i int) (first, end int) {
	return i * d.Size / d.parts, (i + 1) * d.Size / d.parts
}

// ready gives a word to the member that delivers here, and waits for that of the one that this delivers to.
func (e *epoch) ready(d delivery, word uint64) (uint64, error) {
	tags := e.api.Tags(readyContext)
	if err := tags.Inject(tag.Envelope{To: e.at(d.from), Tag: e.tagOf(0), Imm: word}, nil); err != nil {
		return 0, err
	}
	var theirs tag.Status
	err := tags.Recv(tag.Match{From: e.at(d.to), Tag: e.tagOf(0)}, doorbell.Bytes(nil), &theirs).Wait(e.toward[d.to])
	return theirs.Imm, err
}

// written returns the slot, in this rank's own memory, that this lane of a rank writes.
func (e *epoch) written(by, area int) []byte {
	return e.areas[area].mine[slotOf(by*actors+e.number):][:slotSize]
}
