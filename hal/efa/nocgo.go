//go:build !cgo

package efa

import (
	"errors"

	"github.com/doorbell/doorbell/hal"
)

var errNoCgo = errors.New("libefa is C, and this program was built without cgo")

func (a *adapter) try() {
	a.info.Unusable, a.info.Advice = errNoCgo.Error(), "build it with CGO_ENABLED=1"
}

func (*adapter) open(options) (hal.Device, error) { return nil, errNoCgo }
