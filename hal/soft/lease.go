package soft

import (
	"fmt"
	"sync"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// A NIC answers a stale key by ending the connection, with all else that it
// carries. So an origin first asks for a lease on a region, and an owner recalls
// the leases before it withdraws the region. Only a peer that is stopped, or that
// lies, gets as far as the NIC with a stale key.

// lease is an origin's leave to use one region natively on one connection.
type lease struct {
	region    *imported // the import that asked
	granted   bool
	recalled  bool
	transfers int
}

// leases is both sides of a connection's.
type leases struct {
	leased   map[regionID]*lease
	recalled []regionID // held, and to be given back once their transfers have ended

	given   map[regionID]*grant
	recalls []regionID // still to be sent
}

// grant is a lease as the region's owner sees it.
type grant struct {
	port     *Port
	conn     *conn
	returned chan struct{}
}

// leaseFor returns the lease that a native operation needs. Without one it has
// asked, or else the region is stale.
func (p *Port) leaseFor(c *conn, region *imported) *lease {
	if l := c.leased[region.id]; l != nil {
		if l.granted && !l.recalled {
			return l
		}
		return nil
	}
	if c.requests.Len() < maxRequests {
		if c.leased == nil {
			c.leased = make(map[regionID]*lease)
		}
		c.leased[region.id] = &lease{region: region}
		c.requests.Push(request{frame: frame{kind: kindLease, args: [maxArgs]uint64{uint64(region.id)}}})
		p.schedule(c)
	}
	return nil
}

// leaseAnswered takes the answer to a kindLease.
func (c *conn) leaseAnswered(id regionID, granted bool) {
	if l := c.leased[id]; l == nil {
		return
	} else if l.granted = granted; !granted {
		l.region.stale.Store(true)
		delete(c.leased, id)
	}
}

// grantLease serves a kindLease.
func (p *Port) grantLease(c *conn, id regionID) status {
	if c.given[id] != nil {
		return statusOK
	}
	g := &grant{p, c, make(chan struct{})}
	if !p.regions.grant(id, g) {
		return statusKey
	}
	if c.given == nil {
		c.given = make(map[regionID]*grant)
	}
	c.given[id] = g
	return statusOK
}

// recall is called by a region's owner, from any goroutine.
func (g *grant) recall(id regionID) {
	p := g.port
	p.mu.Lock()
	defer p.mu.Unlock()
	if g.conn.err == nil {
		g.conn.recalls = append(g.conn.recalls, id)
		p.schedule(g.conn)
		(*responder)(p).Step()
		p.standby.TakeOver()
	}
}

// leaseRecalled takes a kindRecall. It may overtake the grant.
func (p *Port) leaseRecalled(c *conn, id regionID) error {
	l := c.leased[id]
	if l == nil || l.recalled {
		return fmt.Errorf("%w: it recalls a lease that is not held", hal.ErrProtocol)
	}
	l.recalled, c.recalled = true, append(c.recalled, id)
	c.hurry = true
	p.schedule(c)
	return nil
}

// leaseReturned takes a kindReturn.
func (p *Port) leaseReturned(c *conn, id regionID) {
	if g := c.given[id]; g != nil {
		delete(c.given, id)
		p.regions.ungrant(id, g)
		close(g.returned)
	}
}

// sendLeases sends recalls and returns, and reports whether any left.
func (p *Port) sendLeases(c *conn) (worked bool) {
	for len(c.recalls) > 0 && p.emit(c, &frame{kind: kindRecall, args: [maxArgs]uint64{uint64(c.recalls[0])}}) {
		c.recalls, worked = c.recalls[1:], true
	}
	for len(c.recalled) > 0 {
		id := c.recalled[0]
		if l := c.leased[id]; l != nil && (l.transfers > 0 || !l.granted) || !p.emit(c, &frame{kind: kindReturn, args: [maxArgs]uint64{uint64(id)}}) {
			break
		}
		delete(c.leased, id)
		c.recalled, worked = c.recalled[1:], true
	}
	return worked
}

// grants is the leases on a device's regions.
type grants struct {
	mu   sync.Mutex
	byID map[regionID]map[*grant]struct{}
}

func (t *Regions) grant(id regionID, g *grant) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.byID[id] == nil {
		return false
	}
	t.grants.mu.Lock()
	defer t.grants.mu.Unlock()
	if t.grants.byID == nil {
		t.grants.byID = make(map[regionID]map[*grant]struct{})
	}
	if t.grants.byID[id] == nil {
		t.grants.byID[id] = make(map[*grant]struct{})
	}
	t.grants.byID[id][g] = struct{}{}
	return true
}

func (t *Regions) ungrant(id regionID, g *grant) {
	t.grants.mu.Lock()
	defer t.grants.mu.Unlock()
	delete(t.grants.byID[id], g)
}

// recallTimeout bounds how long a withdrawal waits for peers that are stopped or cut off.
const recallTimeout = hal.CloseTimeout

// recall ends the leases on a region that can get no new ones.
func (t *Regions) recall(id regionID) {
	t.grants.mu.Lock()
	given := t.grants.byID[id]
	delete(t.grants.byID, id)
	t.grants.mu.Unlock()
	if len(given) == 0 {
		return
	}
	for g := range given {
		g.recall(id)
	}
	timeout := time.After(recallTimeout)
	for g := range given {
		select {
		case <-g.returned:
		case <-timeout:
			return
		}
	}
}
