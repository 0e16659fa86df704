package hwprobe

import (
	"slices"
	"strings"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/hal"
)

func backendNames() (names []string) {
	for _, d := range hal.Drivers() {
		names = append(names, d.Info().Name)
	}
	return names
}

// lookUpBackends reads a list as DOORBELL_BACKEND takes it.
func lookUpBackends(list string) (map[string]hal.Driver, error) {
	drivers := make(map[string]hal.Driver)
	for name := range strings.FieldsSeq(strings.ReplaceAll(list, ",", " ")) {
		d, err := hal.Lookup(name)
		if err != nil {
			return nil, err
		}
		drivers[d.Info().Name] = d
	}
	return drivers, nil
}

// explicit reports whether a backend is used only when it is named.
func explicit(backend string) bool {
	d, err := hal.Lookup(backend)
	return err == nil && d.Info().Explicit
}

// backendsOf returns the backends that reach the other ranks, or this one if it is alone.
func backendsOf(job *doorbell.Job) (names []string, err error) {
	for rank := range job.Size() {
		route, err := job.Route(rank)
		if err != nil {
			return nil, err
		} else if (rank != job.Rank() || job.Size() == 1) && !slices.Contains(names, route.Backend) {
			names = append(names, route.Backend)
		}
	}
	return names, nil
}
