package efa

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

func Example() {
	driver, _ := hal.Lookup("efa")
	fmt.Println(hal.Variable(driver.Info().Options[0].Name))
	// Output: DOORBELL_RECEIVE_BUFFERS
}

func FuzzAddress(f *testing.F) {
	f.Add(address{Version: version, QP: 3, QKey: 4, ID: 5 << 8}.encode())
	f.Add(address{Version: version, ID: 1}.encode())
	f.Add([]byte{version})
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, err := decodeAddress(b); err != nil && !errors.Is(err, hal.ErrProtocol) || err == nil && (!bytes.Equal(a.encode(), b) || uint8(a.ID) != 0) {
			t.Errorf("%+v, %v", a, err)
		}
	})
}
