package coll

import "slices"

// team is the ranks that an algorithm runs on: a group, or a part of one.
type team struct {
	ranks    []int // in the job; nil for all of them
	size, me int

	// The rank at index standIn, unless that is -1, is replaced by this one.
	standIn, replacement int
}

// at returns the job's rank of the member with that index.
func (t *team) at(i int) int {
	if t.ranks == nil {
		return i
	} else if i == t.standIn {
		return t.replacement
	}
	return t.ranks[i]
}

// has reports whether a rank of the job is a member of a group.
func (t *team) has(rank int) bool { return t.ranks == nil || slices.Contains(t.ranks, rank) }

// ahead returns the index that lies distance after this rank's, around the ring.
func (t *team) ahead(distance int) int {
	i := t.me + distance
	if i < 0 {
		return i + t.size
	} else if i >= t.size {
		return i - t.size
	}
	return i
}

// branch is a member and the members below it, which are those from low up to high.
type branch struct{ index, low, high int }

// tree is one member's place in a binomial tree. Any root will do, and each branch is a
// run of neighbours, so reductions keep the order of the ranks.
type tree struct {
	parent    int // -1 at the root
	low, high int
	room      [20]branch
}

// tree fills out, and returns the children, the largest first.
func (t *team) tree(root int, out *tree) []branch {
	children := out.room[:0]
	out.parent, out.low, out.high = -1, 0, t.size
	for held := (branch{root, 0, t.size}); held.high-held.low > 1; {
		// The half without the holder goes to its first member.
		middle := (held.low + held.high) / 2
		other := branch{middle, middle, held.high}
		if held.index < middle {
			held.high = middle
		} else {
			other, held.low = branch{held.low, held.low, middle}, middle
		}
		switch t.me {
		case held.index:
			children = append(children, other)
		case other.index:
			out.parent, out.low, out.high = held.index, other.low, other.high
		}
		if t.me >= other.low && t.me < other.high {
			held = other
		}
	}
	return children
}

// hosts is a group as its hosts divide it.
type hosts struct {
	layered bool  // it has several hosts, and several ranks on one
	local   team  // the ranks on this host
	leaders team  // the first rank of each host; me is this host's index
	host    []int // by rank in the group, the index of its host
	place   []int // and its index among the ranks there
}

func (g *WorkerGroup) layers() *hosts {
	if g.hosts != nil {
		return g.hosts
	}
	h := &hosts{host: make([]int, g.size), place: make([]int, g.size)}
	hostOf, indexes, counts := g.engine.worker.Node().Host, make(map[int]int), []int{}
	mine := hostOf(g.at(g.me))
	for i := range g.size {
		host := hostOf(g.at(i))
		index, known := indexes[host]
		if !known {
			index, indexes[host], counts = len(counts), len(counts), append(counts, 0)
			h.leaders.ranks = append(h.leaders.ranks, g.at(i))
		}
		h.host[i], h.place[i] = index, counts[index]
		if counts[index]++; host == mine {
			h.local.ranks = append(h.local.ranks, g.at(i))
		}
	}
	h.local.size, h.local.me, h.local.standIn = len(h.local.ranks), h.place[g.me], -1
	h.leaders.size, h.leaders.me, h.leaders.standIn = len(counts), h.host[g.me], -1
	h.layered, g.hosts = len(counts) > 1 && len(counts) < g.size, h
	return h
}

// around returns the leaders with root standing for its host, root's index among them,
// and the index on this host of the rank that stands for it.
func (g *WorkerGroup) around(root int) (leaders team, top, head int) {
	h := g.hosts
	leaders, top = h.leaders, h.host[root]
	if leaders.standIn, leaders.replacement = top, g.at(root); top == leaders.me {
		head = h.place[root]
	}
	return leaders, top, head
}
