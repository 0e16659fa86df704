package coll

import "slices"

// The algorithms here take a logarithmic number of rounds, and suit small sizes. All keep
// the order of the ranks. With no bytes, reduce and broadcast tell the root that all have
// come, and all that the root has.

// disseminate is a barrier.
func (p *plan) disseminate(t *team) {
	for distance := 1; distance < t.size; distance *= 2 {
		p.send(t.at(t.ahead(distance)), nil)
		p.recv(t.at(t.ahead(-distance)), nil)
		p.wait()
	}
}

func (p *plan) treeBroadcast(t *team, root int, buf []byte) {
	var place tree
	children := t.tree(root, &place)
	if place.parent >= 0 {
		p.recv(t.at(place.parent), buf)
		p.wait()
	}
	for _, child := range children {
		p.send(t.at(child.index), buf)
	}
	p.wait()
}

// treeReduce uses dst on the root alone.
func (p *plan) treeReduce(t *team, root int, dst, src []byte) {
	var place tree
	children := t.tree(root, &place)
	if place.parent >= 0 && len(children) > 0 {
		dst = p.temp(len(src))
	}
	for _, child := range slices.Backward(children) {
		p.merge(t.at(child.index), dst, src, child.low < t.me)
		p.wait()
		src = dst
	}
	if place.parent >= 0 {
		p.send(t.at(place.parent), src)
	} else {
		p.copy(dst, src)
	}
	p.wait()
}

// branchBuffer returns where the blocks of this member's branch lie: in all on the root, and in own on a leaf.
func (p *plan) branchBuffer(place *tree, all, own []byte) []byte {
	if place.parent < 0 {
		return all
	} else if place.high-place.low == 1 {
		return own
	}
	return p.temp((place.high - place.low) * len(own))
}

func (p *plan) treeGather(t *team, root int, dst, src []byte) {
	var place tree
	children, n := t.tree(root, &place), len(src)
	buf := p.branchBuffer(&place, dst, src)
	p.copy(buf[(t.me-place.low)*n:], src)
	for _, child := range children {
		p.recv(t.at(child.index), buf[(child.low-place.low)*n:(child.high-place.low)*n])
	}
	if p.wait(); place.parent >= 0 {
		p.send(t.at(place.parent), buf)
		p.wait()
	}
}

func (p *plan) treeScatter(t *team, root int, dst, src []byte) {
	var place tree
	children, n := t.tree(root, &place), len(dst)
	buf := p.branchBuffer(&place, src, dst)
	if place.parent >= 0 {
		p.recv(t.at(place.parent), buf)
		p.wait()
	}
	for _, child := range children {
		p.send(t.at(child.index), buf[(child.low-place.low)*n:(child.high-place.low)*n])
	}
	p.wait()
	p.copy(dst, buf[(t.me-place.low)*n:][:n])
}

// doubling is an allreduce. Partners combine the same operands in the same order, so
// they get the same bits. Ranks beyond a power of two first pair up with a neighbour.
func (p *plan) doubling(t *team, dst, src []byte) {
	power, merges := 1, 0
	for ; 2*power <= t.size; power *= 2 {
		merges++
	}
	extra := t.size - power
	paired, me := t.me < 2*extra, t.me-extra
	if paired && t.me%2 == 1 {
		p.send(t.at(t.me-1), src)
		p.wait()
		p.recv(t.at(t.me-1), dst)
		p.wait()
		return
	} else if paired {
		me, merges = t.me/2, merges+1
	}

	// What is being sent cannot be written, so results alternate between two buffers, and end in dst.
	results := [2][]byte{nil, dst}
	if inPlace := address(dst) == address(src); merges > 1 || inPlace {
		if results[0] = p.temp(len(dst)); inPlace && merges%2 == 1 {
			p.copy(results[0], src)
			src = results[0]
		}
	}
	if paired {
		p.merge(t.at(t.me+1), results[merges%2], src, false)
		p.wait()
		src, merges = results[merges%2], merges-1
	}
	for distance := 1; distance < power; distance, merges = 2*distance, merges-1 {
		other := me ^ distance
		partner := t.at(other + min(other, extra))
		p.send(partner, src)
		p.merge(partner, results[merges%2], src, other < me)
		p.wait()
		src = results[merges%2]
	}
	if p.copy(dst, src); paired {
		p.send(t.at(t.me+1), dst)
		p.wait()
	}
}

// bruckAllgather completes buf, in which this member has its own block. Block i starts at start(i).
func (p *plan) bruckAllgather(t *team, buf []byte, start func(int) int) {
	// A run of blocks that wraps around takes two messages.
	run := func(action action, peer, first, count int) {
		end := first + count
		if p.add(action, t.at(peer), buf[start(first):start(min(end, t.size))], nil); end > t.size {
			p.add(action, t.at(peer), buf[:start(end-t.size)], nil)
		}
	}
	for distance := 1; distance < t.size; distance *= 2 {
		count := min(distance, t.size-distance)
		run(doSend, t.ahead(-distance), t.me, count)
		run(doRecv, t.ahead(distance), t.ahead(distance), count)
		p.wait()
	}
}

// bruckAlltoall forwards each block once for every bit of the distance that it has to go.
func (p *plan) bruckAlltoall(t *team, dst, src []byte) {
	n := len(src) / t.size
	blocks, out, in := p.temp(len(src)), p.temp(len(src)), p.temp(len(src))
	p.copy(blocks, src[t.me*n:])
	p.copy(blocks[(t.size-t.me)*n:], src[:t.me*n])
	for distance := 1; distance < t.size; distance *= 2 {
		packed := 0
		for i := distance; i < t.size; i += 2 * distance {
			run := blocks[i*n : min(i+distance, t.size)*n]
			p.copy(out[packed:], run)
			packed += len(run)
		}
		p.send(t.at(t.ahead(distance)), out[:packed])
		p.recv(t.at(t.ahead(-distance)), in[:packed])
		p.wait()
		for i, at := distance, 0; i < t.size; i, at = i+2*distance, at+distance*n {
			p.copy(blocks[i*n:], in[at:min(at+distance*n, packed)])
		}
	}
	for i := range t.size {
		p.copy(dst[t.ahead(-i)*n:], blocks[i*n:][:n])
	}
}
