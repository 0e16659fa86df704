package hal_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// A setting is refused in its variable's name, or gives a value within its bounds. That is the same in any
// letter case, with spaces around it, and when the value is printed and read again.
func FuzzOptions(f *testing.F) {
	for _, text := range []string{"", "010", "0x1F", "-1", "40000:40100", "7", "1m30s", " Native "} {
		f.Add(text)
	}
	readers := map[string]func(hal.Options) (value string, within bool, err error){
		"number": func(o hal.Options) (string, bool, error) {
			n, err := o.Int("x", 1, 100, 5)
			return fmt.Sprint(n), n >= 1 && n <= 100, err
		},
		"choice": func(o hal.Options) (string, bool, error) {
			c, err := o.Choice("x", "native", "generic")
			return c, c == "native" || c == "generic" || strings.TrimSpace(o["x"]) == "", err
		},
		"range": func(o hal.Options) (string, bool, error) {
			r, err := o.Range("x")
			if r == [2]int{} {
				return "", strings.TrimSpace(o["x"]) == "", err
			}
			return fmt.Sprint(r[0], "-", r[1]), r[0] > 0 && r[0] <= r[1] && r[1] < 1<<16, err
		},
		"time": func(o hal.Options) (string, bool, error) {
			d, err := o.Duration("x", time.Second)
			return d.String(), d >= 100*time.Millisecond && d <= 576*time.Hour, err
		},
	}
	f.Fuzz(func(t *testing.T, text string) {
		for kind, read := range readers {
			value, within, err := read(hal.Options{"x": text})
			if err != nil && (!errors.Is(err, hal.ErrInvalid) || !strings.Contains(err.Error(), "DOORBELL_X")) || err == nil && !within {
				t.Errorf("as a %s it gives %q and %v", kind, value, err)
			}
			for _, same := range []string{value, " " + text + "\n", strings.ToLower(text)} {
				if again, _, bad := read(hal.Options{"x": same}); err == nil && (bad != nil || again != value) {
					t.Errorf("as a %s it gives %q, but %q gives %q and %v", kind, value, same, again, bad)
				}
			}
		}
	})
}
