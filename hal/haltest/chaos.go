package haltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
)

func init() { hal.Register(Chaos) }

// Chaos is the backend "chaos". It runs over another backend, and takes every
// liberty that the contract allows: it delays, reorders and refuses descriptors and
// completions, and can have tiny limits, lack capabilities and break connections.
// To put it under a program, import this package and set DOORBELL_BACKEND=chaos.
//
// Its choices follow from a seed, which is in its device's name. Threads are not
// under its control, so a seed makes a failure likely to recur, not certain.
var Chaos hal.Driver = chaos{}

type chaos struct{}

func (chaos) Info() hal.DriverInfo {
	return hal.DriverInfo{Name: "chaos", Explicit: true, Options: []hal.Option{
		{Name: "chaos_over", Help: "the backend that carries the data; shm by default"},
		{Name: "chaos_seed", Help: "the seed; by default a random one, which is logged"},
		{Name: "chaos_without", Help: "capabilities to lack, with commas between: order, put, get, atomics, events, coherent"},
		{Name: "chaos_send", Help: "the largest send, from 64 bytes; by default the seed decides"},
		{Name: "chaos_break", Help: "break a connection once in so many descriptors; by default never"},
	}}
}

var randomSeed = sync.OnceValue(func() int {
	seed := 1 + rand.IntN(math.MaxInt32)
	slog.Warn("doorbell runs under chaos", hal.Variable("chaos_seed"), seed)
	return seed
})

// chaosDevice is a wire for package soft, made of a whole device.
type chaosDevice struct {
	soft.NoRegions
	inner        hal.Device
	info         hal.DeviceInfo
	seed, breaks int
	ports        atomic.Uint64
}

func configure(options hal.Options) (d *chaosDevice, over hal.Driver, inner hal.DeviceInfo, err error) {
	d = new(chaosDevice)
	if d.seed, err = options.Int("chaos_seed", 1, math.MaxInt, 0); d.seed == 0 && err == nil {
		d.seed = randomSeed()
	}
	rng := rand.New(rand.NewPCG(uint64(d.seed), 0))
	maxSend, sendErr := options.Int("chaos_send", 64, 1<<20, 1000+rng.IntN(7000))
	breaks, breakErr := options.Int("chaos_break", 1, math.MaxInt, 0)
	over, overErr := hal.Lookup(cmp.Or(options["chaos_over"], "shm"))
	if err = errors.Join(err, sendErr, breakErr, overErr); err != nil {
		return nil, nil, inner, err
	}
	infos, err := over.Probe(hal.OptionsFrom(over, os.Getenv))
	usable := slices.IndexFunc(infos, func(info hal.DeviceInfo) bool { return info.Unusable == "" })
	if usable < 0 {
		return nil, nil, inner, errors.Join(fmt.Errorf("%s has no usable device", over.Info().Name), err)
	}
	inner, d.breaks = infos[usable], breaks
	d.info = hal.DeviceInfo{
		Name: fmt.Sprintf("%s-seed-%d", inner.Name, d.seed), Wire: "chaos/" + inner.Wire,
		Native: hal.CapOrder | hal.CapPut | hal.CapGet | hal.CapAtomics | hal.CapEvents | hal.CapCoherent,
		Limits: hal.Limits{Inline: rng.IntN(65), MaxSend: maxSend, MaxTransfer: 8<<10 + rng.IntN(100_000)},
	}
	for name := range strings.FieldsFuncSeq(strings.ToLower(options["chaos_without"]), func(r rune) bool { return r == ',' || r == ' ' }) {
		known := d.info.Native
		for bit := hal.Caps(1); bit != 0; bit <<= 1 {
			if slices.Equal(bit.Names(), []string{name}) {
				d.info.Native &^= bit
			}
		}
		if known == d.info.Native {
			return nil, nil, inner, fmt.Errorf("%w: %s has %q, which is not among %s", hal.ErrInvalid, hal.Variable("chaos_without"), name, known.Names())
		}
	}
	return d, over, inner, nil
}

func (chaos) Probe(options hal.Options) ([]hal.DeviceInfo, error) {
	d, _, _, err := configure(options)
	if err != nil {
		return nil, err
	}
	return []hal.DeviceInfo{d.info}, nil
}

func (chaos) Open(_ string, options hal.Options) (hal.Device, error) {
	d, over, inner, err := configure(options)
	if err != nil {
		return nil, err
	}
	if d.inner, err = over.Open(inner.Name, hal.OptionsFrom(over, os.Getenv)); err != nil {
		return nil, err
	}
	d.info.Limits.MaxSend = min(d.info.Limits.MaxSend, d.inner.Info().Limits.MaxSend)
	return soft.Wrap(d), nil
}

func (d *chaosDevice) Info() hal.DeviceInfo { return d.info }
func (d *chaosDevice) Close() error         { return d.inner.Close() }

// Register needs the inner device only for what peers reach, since that moves any slice.
func (d *chaosDevice) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	if access == hal.Source || access == hal.Sink {
		return &hal.Region{Bytes: buf, Access: access}, nil
	}
	return d.inner.Register(buf, access)
}

func (d *chaosDevice) Deregister(r *hal.Region) error {
	if r.Key == nil {
		return nil
	}
	return d.inner.Deregister(r)
}

func (d *chaosDevice) Import(ctx context.Context, key []byte) (*hal.Remote, error) {
	return d.inner.Import(ctx, key)
}

func (d *chaosDevice) NewPort(bell hal.Bell) (hal.Port, error) {
	inner, err := d.inner.NewPort(bell)
	if err != nil {
		return nil, err
	}
	return &chaosPort{
		Port: inner, device: d, bell: bell, rng: rand.New(rand.NewPCG(uint64(d.seed), d.ports.Add(1))),
		lastPut: make(map[hal.Conn]*hal.Remote), draining: make(map[hal.Conn]int),
	}, nil
}
