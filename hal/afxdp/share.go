package afxdp

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/roce"
	"github.com/doorbell/doorbell/internal/xsk"
)

// engines has those that run, by interface. A queue takes one socket, so all of a process's devices share it.
var engines struct {
	sync.Mutex
	byIndex map[int]*engine
}

// share returns the interface's engine, which then receives for address too.
func share(index int, address netip.Addr, o options) (e *engine, err error) {
	engines.Lock()
	defer engines.Unlock()
	if e = engines.byIndex[index]; e == nil {
		if e, err = start(index, o); err != nil {
			return nil, err
		}
		if engines.byIndex == nil {
			engines.byIndex = make(map[int]*engine)
		}
		engines.byIndex[index] = e
	}
	if e.users++; o.mode != "" && (o.mode == xsk.Generic) != (e.nic.Mode == xsk.Generic) {
		err = fmt.Errorf("%w: %w: this process has it in the other mode", hal.ErrInvalid, xsk.ErrAttach)
	} else {
		err = e.nic.Accept(address)
	}
	if err != nil {
		return nil, errors.Join(err, e.leave())
	}
	return e, nil
}

func start(index int, o options) (*engine, error) {
	link, err := netlink.LinkByIndex(index)
	if err != nil {
		return nil, err
	}
	e := &engine{born: time.Now(), due: roce.Never, byQP: make(map[uint32]*conn), lastQP: uint16(rand.Uint32())}
	e.take, e.mtu = e.arrive, roce.MTU(link.Attrs().MTU, netip.IPv4Unspecified())
	e.timer = time.AfterFunc(roce.Never, e.ring)
	config := xsk.Config{
		Index: index, Mode: o.mode, BusyPoll: o.busyPoll,
		Frame: roce.FrameSize(e.mtu), LinkFrame: link.Attrs().MTU + roce.EthernetSize + 2*roce.TagSize + 4, // drivers allow for two tags and the checksum
	}
	if link.Type() == "bond" && o.mode == "" {
		config.Mode = xsk.Generic // a native program would run on the members, whose packets no socket of the bond takes
	}
	if e.nic, err = xsk.Open(config, e.ring); errors.Is(err, xsk.ErrNoMultiBuffer) {
		e.mtu = min(e.mtu, 2048)
		config.Frame, config.Whole = roce.FrameSize(e.mtu), true
		e.nic, err = xsk.Open(config, e.ring)
	}
	if err != nil {
		e.timer.Stop()
		return nil, err
	}
	e.tap.listen(index, &e.mu)
	return e, nil
}

func (e *engine) release() error {
	engines.Lock()
	defer engines.Unlock()
	return e.leave()
}

// leave ends one use. The caller holds the lock of engines.
func (e *engine) leave() error {
	if e.users--; e.users > 0 {
		return nil
	}
	delete(engines.byIndex, e.nic.Index)
	e.timer.Stop()
	e.tap.close()
	return e.nic.Close()
}
