package hal

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
)

var registry struct {
	sync.Mutex
	drivers []Driver
}

// Register makes a backend known. Call it from init. It panics if the name is taken.
func Register(d Driver) {
	registry.Lock()
	defer registry.Unlock()
	name := d.Info().Name
	if slices.ContainsFunc(registry.drivers, func(o Driver) bool { return o.Info().Name == name }) {
		panic("hal: backend " + name + " is registered twice")
	}
	registry.drivers = append(registry.drivers, d)
	slices.SortFunc(registry.drivers, func(a, b Driver) int {
		x, y := a.Info(), b.Info()
		return cmp.Or(cmp.Compare(y.Priority, x.Priority), cmp.Compare(x.Name, y.Name))
	})
}

// Drivers returns the registered backends, the highest priority first.
func Drivers() []Driver {
	registry.Lock()
	defer registry.Unlock()
	return slices.Clone(registry.drivers)
}

// Lookup returns the backend with that name, in any letter case.
func Lookup(name string) (Driver, error) {
	var known []string
	for _, d := range Drivers() {
		if strings.EqualFold(d.Info().Name, strings.TrimSpace(name)) {
			return d, nil
		}
		known = append(known, d.Info().Name)
	}
	return nil, fmt.Errorf("%w: unknown backend %q; this program has %s", ErrInvalid, name, strings.Join(known, ", "))
}
