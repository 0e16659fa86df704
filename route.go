package doorbell

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/doorbell/doorbell/hal"
	_ "github.com/doorbell/doorbell/hal/efa" // every program has these
	_ "github.com/doorbell/doorbell/hal/shm"
	_ "github.com/doorbell/doorbell/hal/tcp"
	_ "github.com/doorbell/doorbell/hal/verbs"
	"github.com/doorbell/doorbell/internal/sysfs"
)

// Route is how this rank reaches another.
type Route struct {
	Backend, Device string
	Reason          string
}

// card is what a rank tells the others about itself.
type card struct {
	Host  string
	Wires []wire
}

type wire struct {
	Name, Backend string
	Priority      int
	Maps          bool // it reaches only this host, by shared memory
}

// opened is a device of this process.
type opened struct {
	hal.Device
	wire     wire
	fallback bool
}

// openDevices opens the best device of each backend that may be used.
func (s *settings) openDevices() (devices []opened, err error) {
	drivers, forced, err := s.drivers()
	if err != nil {
		return nil, err
	}
	want := s.get("DOORBELL_DEVICE")
	found := want == ""
	for _, driver := range drivers {
		d, err := s.openDevice(driver, want)
		if err != nil {
			if err = fmt.Errorf("backend %s: %w", driver.Info().Name, err); errors.Is(err, ErrInvalid) {
				return nil, errors.Join(err, closeDevices(devices)) // a mistyped setting is not passed over
			}
			s.log.Debug("passed over a backend", "reason", err)
			s.passedOver = append(s.passedOver, err)
			continue
		}
		found = found || strings.EqualFold(d.Info().Name, want)
		devices = append(devices, opened{d, wire{d.Info().Wire, driver.Info().Name, driver.Info().Priority, d.Info().Native&hal.CapMapping != 0}, driver.Info().Fallback})
	}
	switch {
	case len(devices) == 0 || forced && len(s.passedOver) > 0:
		err = fmt.Errorf("%w: %w", ErrUnusable, errors.Join(s.passedOver...))
	case !found:
		var known []string
		for _, d := range devices {
			known = append(known, d.Info().Name)
		}
		err = errors.Join(fmt.Errorf("%w: no device %q can be opened, only %s", ErrUnusable, want, strings.Join(known, ", ")),
			errors.Join(s.passedOver...))
	}
	if err != nil {
		return nil, errors.Join(err, closeDevices(devices))
	}
	return devices, nil
}

func (s *settings) drivers() (drivers []hal.Driver, forced bool, err error) {
	var named []string
	for name := range strings.FieldsFuncSeq(s.get("DOORBELL_BACKEND"), func(r rune) bool { return r == ',' || r == ' ' }) {
		d, err := hal.Lookup(name)
		if err != nil {
			return nil, false, err
		}
		named = append(named, d.Info().Name)
	}
	return slices.DeleteFunc(hal.Drivers(), func(d hal.Driver) bool {
		return !slices.Contains(named, d.Info().Name) && (len(named) > 0 || d.Info().Explicit)
	}), len(named) > 0, nil
}

func (s *settings) openDevice(driver hal.Driver, want string) (hal.Device, error) {
	options := hal.OptionsFrom(driver, s.get)
	infos, err := driver.Probe(options)
	if err != nil {
		return nil, err
	}
	var reasons []string
	for _, info := range infos {
		switch {
		case want == "" && driver.Info().Exclusive && info.Unusable == "":
			reasons = append(reasons, fmt.Sprintf("it takes %s over only if DOORBELL_DEVICE names it", info.Name))
		case want != "" && !driver.Info().HostOnly && !strings.EqualFold(info.Name, want):
			reasons = append(reasons, fmt.Sprintf("%s is not %q", info.Name, want))
		case info.Unusable != "":
			reasons = append(reasons, strings.TrimSuffix(info.Name+": "+info.Unusable+"; "+info.Advice, "; "))
		default:
			return driver.Open(info.Name, options)
		}
	}
	return nil, errors.New(cmp.Or(strings.Join(reasons, "; "), "it has no device here"))
}

func closeDevices(devices []opened) error {
	var errs []error
	for _, d := range devices {
		errs = append(errs, d.Close())
	}
	return errors.Join(errs...)
}

// choose returns the index of the device by which to reach a peer, or -1. The
// peer comes to the same wire, since the rule is symmetric.
func choose(mine []opened, theirs []wire) (best int) {
	best, score := -1, 0
	for i, d := range mine {
		for _, w := range theirs {
			sum := d.wire.Priority + w.Priority
			if w.Name == d.wire.Name && (best < 0 || cmp.Or(sum-score, strings.Compare(mine[best].wire.Name, w.Name)) > 0) {
				best, score = i, sum
			}
		}
	}
	return best
}

// readCard decodes a rank's card, and returns the index of the device that reaches it.
func (p *Process) readCard(rank int, encoded []byte, c *card) (int, error) {
	if err := json.Unmarshal(encoded, c); err != nil {
		return 0, fmt.Errorf("rank %d: %w: %w", rank, ErrProtocol, err)
	}
	i := choose(p.devices, c.Wires)
	if i < 0 {
		return 0, fmt.Errorf("%w: nothing reaches rank %d on host %q: it has %s, and rank %d has %s",
			ErrUnusable, rank, c.Host, describe(c.Wires), p.Rank(), describe(p.mine.Wires))
	}
	return i, nil
}

// keepDevices closes those that are not needed.
func (p *Process) keepDevices(needed []bool) error {
	var kept, spare []opened
	for i, d := range p.devices {
		if needed[i] {
			kept = append(kept, d)
		} else {
			spare = append(spare, d)
		}
	}
	p.devices = kept
	return closeDevices(spare)
}

func describe(wires []wire) string {
	var parts []string
	for _, w := range wires {
		parts = append(parts, fmt.Sprintf("%q", w.Name))
	}
	return strings.Join(parts, ", ")
}

// warnOfFallback reports whether a rank is reached slowly, and logs that if this host has an RDMA NIC.
func (p *Process) warnOfFallback(s *settings, rank int) bool {
	if !p.devices[p.deviceFor(rank)].fallback {
		return false
	}
	if route, _ := p.Route(rank); !p.forced && s.get("DOORBELL_DEVICE") == "" && len(sysfs.RDMADevices(sysfs.Live)) > 0 {
		s.log.Warn("doorbell has passed over an RDMA device", "rank", rank, "backend", route.Backend, "reason", route.Reason)
	}
	return true
}

// deviceFor gives any device for a rank that is not connected, where all fails anyway.
func (p *Process) deviceFor(rank int) int {
	if c := p.cardOf(rank); c != nil {
		return choose(p.devices, c.Wires)
	}
	return 0
}

// hosts returns a function that gives each rank the first that it shares memory with.
func hosts(cards []card) func(rank int) int {
	hosts, first := make([]int, len(cards)), make(map[string]int)
	for rank, c := range cards {
		hosts[rank] = rank
		if i := slices.IndexFunc(c.Wires, func(w wire) bool { return w.Maps }); i < 0 {
			continue
		} else if other, ok := first[c.Wires[i].Name]; ok {
			hosts[rank] = other
		} else {
			first[c.Wires[i].Name] = rank
		}
	}
	return func(rank int) int { return hosts[rank] }
}

// Route returns the backend and the device that reach a rank, and why they were chosen.
func (p *Process) Route(rank int) (Route, error) {
	if err := p.node.CheckRank(rank); err != nil {
		return Route{}, err
	}
	theirs := p.cardOf(rank)
	if theirs == nil {
		return Route{}, cmp.Or(context.Cause(p.node.Peer(rank)), ErrPeerLost)
	}
	d := p.devices[choose(p.devices, theirs.Wires)]
	route := Route{d.wire.Backend, d.Info().Name, "the fastest that both ranks have"}
	switch {
	case len(p.mine.Wires) == 1 && p.forced:
		route.Reason = "it was asked for"
	case d.fallback:
		route.Reason = fmt.Sprintf("the two ranks have nothing faster in common: that one has %s, and this one %s",
			describe(theirs.Wires), describe(p.mine.Wires))
		if p.passedOver != nil {
			route.Reason += "; " + strings.ReplaceAll(p.passedOver.Error(), "\n", "; ")
		}
	case theirs.Host == p.Host() && d.Info().Native&hal.CapMapping != 0:
		route.Reason = "both ranks are on one host"
	}
	return route, nil
}
