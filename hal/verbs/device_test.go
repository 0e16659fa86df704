//go:build cgo

package verbs

import (
	"testing"

	"github.com/doorbell/doorbell/hal/haltest"
)

func TestConformance(t *testing.T) {
	haltest.Run(t, driver{"/sys"}, nil)
}
