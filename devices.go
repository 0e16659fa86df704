package doorbell

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/doorbell/doorbell/hal"
	_ "github.com/doorbell/doorbell/hal/efa" // every program has these
	_ "github.com/doorbell/doorbell/hal/shm"
	_ "github.com/doorbell/doorbell/hal/tcp"
	_ "github.com/doorbell/doorbell/hal/verbs"
)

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

func closeDevices(devices []opened) error {
	var errs []error
	for _, d := range devices {
		errs = append(errs, d.Close())
	}
	return errors.Join(errs...)
}
