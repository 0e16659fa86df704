package coll

import (
	"bytes"
	"testing"
)

func seats(turn uint32) (first, second *seat) {
	shared := new(sheet)
	return &seat{sheet: shared, members: 2, turn: turn}, &seat{sheet: shared, me: 1, members: 2, turn: turn}
}

func (s *seat) broadcast(size int, fill byte) {
	c := Broadcast(bytes.Repeat([]byte{fill}, size), 1)
	s.write(&c, c.signature())
}

func TestASignatureSurvivesPacking(t *testing.T) {
	for _, c := range []Call{{}, Broadcast(make([]byte, maxValue), maxBoard-1), Allreduce(nil, make([]complex128, 3), Sum), Allreduce(nil, []uint64{1}, Xor)} {
		if got := unpacked(c.signature().packed()); got != c.signature() {
			t.Errorf("%s came back as %s", c.signature().describe(""), got.describe(""))
		}
	}
}

func TestOnlyAThoroughLookFindsAnotherSize(t *testing.T) {
	first, second := seats(slotsEach)
	first.broadcast(8, 1)
	second.broadcast(9, 1)
	for _, s := range []*seat{first, second} {
		if s.full(false) || !s.full(true) || s.dissenter() != 1-s.me {
			t.Errorf("member %d has seen %d entries, and takes %d to dissent", s.me, s.seen, s.dissenter())
		}
	}
}

// Some turns use one place, and then only the other is used until the count has come round.
func TestNoHeadOutlastsAWrap(t *testing.T) {
	const start = 100
	for _, sizes := range [][2]int{{8, 9}, {9, 8}} {
		first, second := seats(0)
		for i, turn := range []uint32{start, 3*refreshTurns - 2, start} {
			first.turn, second.turn = turn, turn
			for round := range byte(2 * slotsEach) {
				if first.broadcast(sizes[min(i, 1)], 0); first.full(true) {
					t.Fatalf("sizes %v: turn %d is full with one entry", sizes, first.turn)
				}
				if second.broadcast(sizes[min(i, 1)], round); !first.full(false) || !bytes.Equal(first.value(1), bytes.Repeat([]byte{round}, first.size)) {
					t.Fatalf("sizes %v: turn %d has the value %x", sizes, first.turn, first.value(1))
				}
			}
		}
	}
}
