//go:build !cgo

package verbs

import (
	"fmt"

	"github.com/doorbell/doorbell/hal"
)

const needsCgo = "this program was built without cgo, which rdma-core needs"

func try(candidates []candidate, _ options) {
	for i := range candidates {
		candidates[i].info.Reject("no-library", needsCgo, "build it with CGO_ENABLED=1")
	}
}

func open(candidate, options) (hal.Device, error) {
	return nil, fmt.Errorf("%w: %s", hal.ErrUnusable, needsCgo)
}
