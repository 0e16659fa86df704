package haltest_test

import (
	"testing"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/haltest"
	_ "github.com/doorbell/doorbell/hal/shm"
)

// These are also the tests of package soft, on wires that lack each thing.
func TestChaosKeepsTheContract(t *testing.T) {
	for name, options := range map[string]hal.Options{
		"everything":      {"chaos_seed": "1"},
		"no order":        {"chaos_seed": "2", "chaos_without": "order,events,coherent"},
		"only tiny sends": {"chaos_seed": "3", "chaos_without": "order,put,get,atomics,events", "chaos_send": "200"},
	} {
		t.Run(name, func(t *testing.T) { haltest.Run(t, haltest.Chaos, options) })
	}
}
