package hal

import (
	"context"
	"errors"
)

// Every layer wraps these errors, adding the value and the limit at fault.
var (
	ErrInvalid  = errors.New("invalid argument")
	ErrRange    = errors.New("out of range")
	ErrAlign    = errors.New("misaligned")
	ErrTooLarge = errors.New("too large")
	ErrAccess   = errors.New("access denied")
	ErrKey      = errors.New("stale or wrong key")
	ErrFull     = errors.New("full")
	ErrClosed   = errors.New("closed")
	ErrPeerLost = errors.New("peer lost")
	ErrProtocol = errors.New("peer broke the protocol")
	ErrUnusable = errors.New("no usable device")
	ErrCanceled = context.Canceled
)
