package main

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// The limits of a device.
const (
	maxSend        = 8928
	maxInline      = 32
	maxRDMA        = 1 << 30
	maxRegion      = 1 << 36
	maxSendDepth   = 4096
	maxRecvDepth   = 32768
	maxCompletions = 1 << 20
	sendSegments   = 2
	recvSegments   = 3

	maxQPs     = 256
	maxCQs     = 512
	maxDomains = 256
	maxHandles = 1024
	maxRegions = 1 << 18
)

var commands = map[uint64]func(*command) error{
	0: getContext, 1: queryDevice, 2: queryPort,
	3: allocDomain, 4: destroyer[*domain],
	5: createHandle, 8: destroyer[*handleUse],
	9: registerRegion, 13: destroyer[*region],
	17: createChannel, 18: createCQ, 20: destroyer[*completionQueue],
	24: createQP, 25: queryQP, 26: modifyQP, 27: destroyer[*queuePair],
}

// device is one NIC, which all its contexts share.
type device struct {
	gid     [16]byte
	cut     bool
	qps     table[queuePair]
	cqs     table[completionQueue]
	domains table[domain]
	handles table[addressHandle]
	regions map[uint32]*region // by local key
	lastKey uint32
}

// table gives out the lowest number that is free, so numbers are reused at once.
type table[T any] []*T

func (t *table[T]) add(v *T, limit int) (uint16, error) {
	i := slices.Index(*t, nil)
	if i < 0 && len(*t) == limit {
		return 0, unix.ENOMEM
	} else if i < 0 {
		i, *t = len(*t), append(*t, nil)
	}
	(*t)[i] = v
	return uint16(i), nil
}

func (t table[T]) at(i uint16) *T {
	if int(i) < len(t) {
		return t[i]
	}
	return nil
}

// users counts the objects that depend on one.
type users int

func (u users) busy() bool { return u > 0 }

// subQueues is how many rings make one completion queue. With two, sends and receives complete apart.
func (m *model) subQueues() int { return 2 - m.generation/withWrite }

func getContext(c *command) (err error) {
	var fd uint32
	if c.async, fd, err = c.newPipe(c.close); err != nil {
		return err
	}
	const takesDriverData, vectors, leastDepth = 3, 2, 16
	return errors.Join(c.out(coreOut, fd, uint32(vectors)),
		c.out(driverOut, [2]uint32{0, takesDriverData}, [2]uint16{uint16(c.subQueues()), maxInline}, uint32(maxSendDepth*sendEntry), [2]uint16{0, leastDepth}))
}

func queryDevice(c *command) error {
	const canRead, canRetry, hasEvents, hasSources, canWrite = 1, 2, 4, 8, 32 // the kernel's numbers, which are not efadv.h's
	caps, rdma := uint32(hasSources), uint32(0)
	if c.events {
		caps |= hasEvents
	}
	if c.generation >= withRead {
		caps, rdma = caps|canRead|canRetry, maxRDMA
	}
	if c.generation >= withWrite {
		caps |= canWrite
	}
	return errors.Join(c.answer(struct {
		_                                                               [3]uint64
		Region, PageSizes                                               uint64
		Vendor, Part, Version, QPs, Requests, _, Segments, RDMASegments uint32
		CQs, Completions, Regions, Domains                              uint32
		_                                                               [14]uint32
		Handles                                                         uint32
		_                                                               [5]uint32
		PKeys                                                           uint16
		_, Ports                                                        uint8
		_                                                               uint32
	}{
		Region: maxRegion, PageSizes: 0xfffff000, Vendor: vendorID, Part: c.part(), Version: c.part(), QPs: maxQPs, Requests: maxSendDepth,
		Segments: sendSegments, RDMASegments: min(rdma, 1), CQs: maxCQs, Completions: maxCompletions, Regions: maxRegions, Domains: maxDomains,
		Handles: maxHandles, PKeys: 1, Ports: 1,
	}), c.out(driverOut, [3]uint32{0, maxSendDepth, maxRecvDepth}, [2]uint16{sendSegments, recvSegments}, rdma, caps))
}

func queryPort(c *command) error {
	var port uint8
	if c.request(&port); port != 1 {
		return unix.EINVAL
	}
	const active, mtu4096, width4X, edr, linkUp = 4, 5, 2, 32, 5
	return c.out(coreOut, [5]uint32{1: maxSend, 4: 1}, [3]uint16{1}, [...]uint8{active, mtu4096, mtu4096, 1, 1, 0, 0, 0, width4X, edr, linkUp})
}

// domain is a protection domain.
type domain struct {
	users
	device *device
	number uint16
}

func allocDomain(c *command) (err error) {
	d := &domain{device: c.device}
	if d.number, err = c.device.domains.add(d, maxDomains); err != nil {
		return err
	}
	return errors.Join(c.out(coreOut, c.add(d)), c.out(driverOut, uint32(0), d.number))
}

func (d *domain) destroy() { d.device.domains[d.number] = nil }

// The kinds of access to a region.
const (
	localWrite, remoteWrite, remoteRead = 1, 2, 4
	optionalAccess                      = 0x3ff00000

	remoteKey = 1 << 24 // is set in a region's remote key, and not in its local one
)

// region is registered memory. Peers name its first byte by base.
type region struct {
	users
	domain              *domain
	process             process
	start, length, base uint64
	access, key         uint32
}

func registerRegion(c *command) (err error) {
	var asked struct {
		Start, Length, Base uint64
		Domain, Access      uint32
	}
	c.request(&asked)
	d, r := c.device, &region{process: c.process, start: asked.Start, length: asked.Length, base: asked.Base, access: asked.Access &^ optionalAccess}
	switch r.domain, err = find[*domain](c.context, asked.Domain); {
	case err != nil, r.length == 0, r.length > maxRegion, r.access&(remoteWrite|localWrite) == remoteWrite:
		return unix.EINVAL
	case r.access&^[...]uint32{localWrite, localWrite | remoteRead, localWrite | remoteRead | remoteWrite}[c.generation] != 0:
		return unix.EOPNOTSUPP
	case len(d.regions) == maxRegions:
		return unix.ENOMEM
	case errors.Join(c.process.read(make([]byte, 1), r.start), c.process.read(make([]byte, 1), r.start+r.length-1)) != nil:
		return unix.EFAULT
	}
	for r.key == 0 || d.regions[r.key] != nil {
		d.lastKey++
		r.key = d.lastKey % remoteKey
	}
	d.regions[r.key] = r
	r.domain.users++
	return c.out(coreOut, c.add(r), r.key, r.key|remoteKey)
}

func (r *region) destroy() {
	delete(r.domain.device.regions, r.key)
	r.domain.users--
}

// segment is memory as a request names it.
type segment struct {
	length, key uint32
	address     uint64
}

// reach returns where a segment is, if its key is of this domain, covers it and allows the access.
func (d *domain) reach(s segment, access uint32) (p process, address uint64, ok bool) {
	if access&(remoteRead|remoteWrite) != 0 {
		s.key ^= remoteKey
	}
	r := d.device.regions[s.key]
	if r == nil || r.domain != d || r.access&access != access || s.address-r.base > r.length || uint64(s.length) > r.length-(s.address-r.base) {
		return 0, 0, false
	}
	return r.process, r.start + s.address - r.base, true
}

// addressHandle is a domain's way to a device. Asking for it again gives the same one.
type addressHandle struct {
	users
	domain   *domain
	to       *device
	number   uint16
	answered bool // the peer has been heard from
}

// handleUse is one creation of an addressHandle.
type handleUse struct{ *addressHandle }

func (d *domain) handleTo(to *device) *addressHandle {
	for _, h := range d.device.handles {
		if h != nil && h.domain == d && h.to == to {
			return h
		}
	}
	return nil
}

func createHandle(c *command) (err error) {
	var asked struct {
		_         uint64
		Domain, _ uint32
		GID       [16]byte
		_         [13]byte
		Global    bool
		Port      uint8
	}
	c.request(&asked)
	d, err := find[*domain](c.context, asked.Domain)
	to := slices.IndexFunc(c.devices, func(d *device) bool { return d.gid == asked.GID })
	if err != nil || to < 0 || asked.Port != 1 || !asked.Global {
		return unix.EINVAL
	}
	h := d.handleTo(c.devices[to])
	if h == nil {
		h = &addressHandle{domain: d, to: c.devices[to]}
		if h.number, err = c.device.handles.add(h, maxHandles); err != nil {
			return err
		}
	}
	h.users++
	d.users++
	return errors.Join(c.out(coreOut, c.add(&handleUse{h})), c.out(driverOut, uint32(0), h.number))
}

func (h *handleUse) busy() bool { return false }

func (h *handleUse) destroy() {
	h.domain.users--
	if h.users--; h.users == 0 {
		h.domain.device.handles[h.number] = nil
	}
}
