//go:build cgo

package ibv

import (
	"strings"
	"testing"
)

func TestAMissingOrWrongLibraryIsAnError(t *testing.T) {
	for library, want := range map[string]string{"libnonesuch.so.1": "libnonesuch.so.1", "libc.so.6": "ibv_get_device_list"} {
		if err := load(library, 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("loading %s gave %v", library, err)
		}
	}
}
