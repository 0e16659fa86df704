//go:build !cgo

package efa

import (
	"errors"

	"github.com/doorbell/doorbell/hal"
)

var errNoCgo = errors.New("libefa is C, and this program was built without cgo")

func try(adapters []adapter, _ options) {
	for i := range adapters {
		adapters[i].info.Reject("no-library", errNoCgo.Error(), "build it with CGO_ENABLED=1")
	}
}

func (*adapter) open(options) (hal.Device, error) { return nil, errNoCgo }
