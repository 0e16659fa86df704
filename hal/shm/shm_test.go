package shm

import (
	"testing"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/haltest"
)

func TestConformance(t *testing.T) { haltest.Run(t, driver{}, nil) }

// fencing is the driver in a process that may not use membarrier.
type fencing struct{ driver }

func (fencing) Open(string, hal.Options) (hal.Device, error) { return open(probe(), false) }

func TestConformanceWithoutMembarrier(t *testing.T) { haltest.Run(t, fencing{}, nil) }
