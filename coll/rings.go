package coll

// The algorithms here move each byte as few times as can be, and suit large sizes.

// cut is a buffer's division into a block for each member, of whole elements.
type cut struct{ elements, size, members int }

func (c cut) of(buf []byte, i int) []byte {
	return buf[c.elements*i/c.members*c.size : c.elements*(i+1)/c.members*c.size]
}

// ringReduceScatter leaves the reduction of this member's block in own. Each block goes
// round the ring from the member after its own, so the operation must commute.
func (p *plan) ringReduceScatter(t *team, c cut, own, src []byte) {
	var passing [2][]byte
	for i := range min(2, t.size-2) {
		passing[i] = p.temp((c.elements/t.size + 1) * c.size)
	}
	sum := c.of(src, t.ahead(-1))
	for round := 2; round <= t.size; round++ {
		p.send(t.at(t.ahead(1)), sum)
		mine := c.of(src, t.ahead(-round))
		if sum = own; round < t.size {
			sum = passing[round%2][:len(mine)]
		}
		p.merge(t.at(t.ahead(-1)), sum, mine, true)
		p.wait()
	}
}

// ringAllgather completes buf, in which this member has its own block. The member full,
// unless that is -1, has them all, and is not written to.
func (p *plan) ringAllgather(t *team, c cut, buf []byte, full int) {
	for round := range t.size - 1 {
		if t.ahead(1) != full {
			p.send(t.at(t.ahead(1)), c.of(buf, t.ahead(-round)))
		}
		if t.me != full {
			p.recv(t.at(t.ahead(-1)), c.of(buf, t.ahead(-round-1)))
		}
		p.wait()
	}
}

// fanOut is how many peers a rank deals with at once.
const fanOut = 8

// direct moves each member's own block between it and the root's all. The root does
// action, which is doSend or doRecv, and leaves its own block to the caller.
func (p *plan) direct(t *team, root int, action action, c cut, all, own []byte) {
	if t.me != root {
		p.add(doSend+doRecv-action, t.at(root), own, nil)
	}
	for distance := 1; t.me == root && distance < t.size; distance++ {
		if p.add(action, t.at(t.ahead(distance)), c.of(all, t.ahead(distance)), nil); distance%fanOut == 0 {
			p.wait()
		}
	}
	p.wait()
}

// pairwise is an all-to-all. dst and src do not overlap.
func (p *plan) pairwise(t *team, c cut, dst, src []byte) {
	for distance := 1; distance < t.size; distance++ {
		p.send(t.at(t.ahead(distance)), c.of(src, t.ahead(distance)))
		if p.recv(t.at(t.ahead(-distance)), c.of(dst, t.ahead(-distance))); distance%fanOut == 0 {
			p.wait()
		}
	}
	p.copy(c.of(dst, t.me), c.of(src, t.me))
	p.wait()
}
