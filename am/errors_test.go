package am_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"unicode"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/hal"
)

// A peer's error is safe to print, and keeps its kinds and the start of its text when it is passed on.
func FuzzError(f *testing.F) {
	f.Add(am.AppendError(nil, fmt.Errorf("%w: %w: \x1b[2J\n\xff", am.ErrHandler, hal.ErrFull)))
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, b []byte) {
		err := am.ParseError(b)
		passed := am.AppendError(nil, err)
		again := am.ParseError(passed)
		if errors.Is(err, hal.ErrProtocol) != (len(b) < 2) || strings.ContainsFunc(err.Error(), unicode.IsControl) ||
			len(passed) > am.SmallReply || !strings.HasPrefix(err.Error(), strings.TrimRight(again.Error(), "\ufffd")) {
			t.Errorf("it says %q, and then %q", err, again)
		}
		for _, kind := range []error{hal.ErrPeerLost, hal.ErrFull, am.ErrDeclined, am.ErrHandler} {
			if errors.Is(err, kind) != errors.Is(again, kind) {
				t.Errorf("only one of the two is %v", kind)
			}
		}
	})
}
