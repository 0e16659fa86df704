package coll

const (
	// largeBlock is the share of one rank from which bytes cost more than rounds do.
	largeBlock = 16 << 10

	// tinyBlock is the share up to which an all-to-all gains by forwarding.
	tinyBlock = 256
)

// choose plans a call. It looks only at what all ranks agree on.
//
// Every plan has each rank hear, at first or second hand, from every other. So no call
// succeeds anywhere unless all ranks have made the same one.
func (g *WorkerGroup) choose(op *operation) {
	t, dst, src := &g.team, op.dst, op.src
	if op.kind != KindBarrier && op.custom == nil {
		src = g.separate(op)
	}
	if g.invited {
		g.chooseInvited(op, src)
		return
	}
	if op.suitsBoard(g.size) {
		g.considerBoard()
	}
	switch op.kind {
	case KindBarrier:
		g.barrier()
	case KindAllreduce:
		g.allreduce(dst, src)
	case KindBroadcast, KindScatter, KindGather, KindReduce:
		g.rooted(op.kind, op.root, dst, src)
	case KindReduceScatter:
		if c := g.cut(t, src); g.ring(t, src) {
			g.ringReduceScatter(t, c, dst, src)
		} else {
			all := g.temp(len(src))
			g.allreduce(all, src)
			g.copy(dst, c.of(all, t.me))
		}
	case KindAllgather:
		if g.copy(dst[t.me*len(src):], src); len(src) >= largeBlock {
			g.ringAllgather(t, g.cut(t, dst), dst, -1)
		} else {
			g.bruckAllgather(t, dst, func(i int) int { return i * len(src) })
		}
	case KindAlltoall:
		if t.size > fanOut && len(src) <= tinyBlock*t.size {
			g.bruckAlltoall(t, dst, src)
		} else {
			g.pairwise(t, g.cut(t, src), dst, src)
		}
	default:
		op.custom(&g.plan)
	}
}

// rooted plans a call whose data goes only one way, and an empty one that goes the other.
// Between two ranks, neither has to wait for the other.
func (g *WorkerGroup) rooted(kind Kind, root int, dst, src []byte) {
	outwards := kind == KindBroadcast || kind == KindScatter
	pair, gives := g.size == 2, outwards == (g.me == root)
	if pair && !gives {
		g.send(g.successor(), nil)
	} else if !pair && outwards {
		g.reduce(root, nil, nil)
	}
	switch kind {
	case KindBroadcast:
		g.broadcast(root, dst)
	case KindScatter:
		g.scatter(root, dst, src)
	case KindGather:
		g.gather(root, dst, src)
	default:
		g.reduce(root, dst, src)
	}
	if pair && gives {
		g.recv(g.successor(), nil)
	} else if !pair && !outwards {
		g.broadcast(root, nil)
	}
}

// separate returns the call's source, or a copy of it if the algorithms cannot work in place on it.
func (g *WorkerGroup) separate(op *operation) []byte {
	dst, src := op.dst, op.src
	if !overlap(dst, src) || op.kind.rooted() && op.root != g.me {
		return src
	}
	switch op.kind {
	case KindBroadcast, KindScatter, KindGather, KindAllgather: // a rank's own block moves first, or last
		return src
	case KindReduce, KindAllreduce:
		if address(dst) == address(src) {
			return src
		}
	case KindReduceScatter:
		if address(dst) == address(src[g.me*len(dst):]) {
			return src
		}
	}
	spare := g.temp(len(src))
	g.copy(spare, src)
	return spare
}

func (p *plan) cut(t *team, buf []byte) cut {
	size := p.group.active.element.Size()
	return cut{len(buf) / size, size, t.size}
}

// ring reports whether a reduction should go round the ring. Each rank more makes doubling move more, so the share that pays falls.
func (p *plan) ring(t *team, src []byte) bool {
	return len(src) >= largeBlock*min(t.size, max(4, t.size/2)) && t.size > 1 && p.group.active.op.f == nil
}

// layered reports whether to work within each host first or last, so that only one rank of
// each uses the network. That changes the order of the ranks, which a user's function may need.
func (g *WorkerGroup) layered() bool { return g.size > 2 && g.layers().layered && g.active.op.f == nil }

func (g *WorkerGroup) barrier() {
	if !g.layered() {
		g.disseminate(&g.team)
		return
	}
	if g.treeReduce(&g.hosts.local, 0, nil, nil); g.hosts.local.me == 0 {
		g.disseminate(&g.hosts.leaders)
	}
	g.treeBroadcast(&g.hosts.local, 0, nil)
}

func (g *WorkerGroup) allreduce(dst, src []byte) {
	if !g.layered() {
		g.flatAllreduce(&g.team, dst, src)
		return
	}
	if g.flatReduce(&g.hosts.local, 0, dst, src); g.hosts.local.me == 0 {
		g.flatAllreduce(&g.hosts.leaders, dst, dst)
	}
	g.flatBroadcast(&g.hosts.local, 0, dst)
}

func (p *plan) flatAllreduce(t *team, dst, src []byte) {
	if !p.ring(t, src) {
		p.doubling(t, dst, src)
		return
	}
	c := p.cut(t, src)
	p.ringReduceScatter(t, c, c.of(dst, t.me), src)
	p.ringAllgather(t, c, dst, -1)
}

func (g *WorkerGroup) reduce(root int, dst, src []byte) {
	if !g.layered() {
		g.flatReduce(&g.team, root, dst, src)
		return
	}
	leaders, top, head := g.around(root)
	leads := g.hosts.local.me == head
	if leads && g.me != root {
		dst = g.temp(len(src))
	}
	if g.flatReduce(&g.hosts.local, head, dst, src); leads {
		g.flatReduce(&leaders, top, dst, dst)
	}
}

func (p *plan) flatReduce(t *team, root int, dst, src []byte) {
	if t.size <= 2 || !p.ring(t, src) {
		p.treeReduce(t, root, dst, src)
		return
	}
	c := p.cut(t, src)
	var own []byte
	if t.me == root {
		own = c.of(dst, t.me)
	} else {
		own = p.temp(len(c.of(src, t.me)))
	}
	p.ringReduceScatter(t, c, own, src)
	p.direct(t, root, doRecv, c, dst, own)
}

func (g *WorkerGroup) broadcast(root int, buf []byte) {
	if !g.layered() {
		g.flatBroadcast(&g.team, root, buf)
		return
	}
	leaders, top, head := g.around(root)
	if g.hosts.local.me == head {
		g.flatBroadcast(&leaders, top, buf)
	}
	g.flatBroadcast(&g.hosts.local, head, buf)
}

// flatBroadcast scatters a large buffer and gathers it everywhere, which pays once the tree is over two deep.
func (p *plan) flatBroadcast(t *team, root int, buf []byte) {
	if t.size <= 4 || len(buf) < largeBlock*t.size {
		p.treeBroadcast(t, root, buf)
		return
	}
	c := p.cut(t, buf)
	p.direct(t, root, doSend, c, buf, c.of(buf, t.me))
	p.ringAllgather(t, c, buf, root)
}

func (g *WorkerGroup) scatter(root int, dst, src []byte) {
	if t := &g.team; len(dst) < largeBlock {
		g.treeScatter(t, root, dst, src)
	} else if g.direct(t, root, doSend, g.cut(t, src), src, dst); t.me == root {
		g.copy(dst, src[root*len(dst):][:len(dst)])
	}
}

func (g *WorkerGroup) gather(root int, dst, src []byte) {
	t := &g.team
	if len(src) < largeBlock {
		g.treeGather(t, root, dst, src)
		return
	}
	if t.me == root {
		g.copy(dst[root*len(src):], src)
	}
	g.direct(t, root, doRecv, g.cut(t, dst), dst, src)
}
