package hal

// Driver is a backend. Its methods are safe from any goroutine.
type Driver interface {
	// Info describes the backend.
	Info() DriverInfo

	// Probe lists the backend's devices, the best for this process first, and
	// those that cannot be used too. It changes nothing and needs no rights. An
	// error says why there can be no devices at all.
	Probe(options Options) ([]DeviceInfo, error)

	// Open opens a device that Probe listed. The caller closes it.
	Open(device string, options Options) (Device, error)
}

// DriverInfo describes a backend.
type DriverInfo struct {
	Name string // in lower case

	// Priority ranks the backends that reach a peer; the highest wins.
	Priority int

	// HostOnly marks a backend that reaches only processes on its own host. It stays
	// in use when the user names a NIC.
	HostOnly bool

	// Fallback marks a backend that is slow beside an RDMA NIC. Join logs it when one
	// is used although this host has such a NIC.
	Fallback bool

	// Explicit marks a backend that is used only when it is asked for by name.
	Explicit bool

	// Exclusive marks a backend that takes a device over, for one process at a time. It is
	// used only on a device that the user names.
	Exclusive bool

	Options []Option

	// Codes lists the codes of its findings that are not among hwprobe's own, so that a user can ignore them.
	Codes []string
}

// DeviceInfo describes a device.
type DeviceInfo struct {
	Name string

	// Wire says whom the device reaches: any device, of any backend, that names
	// the same wire.
	Wire string

	// Unusable says why the device cannot be opened here, and Advice what mends
	// that. Both are empty for a usable device. Reject sets them.
	Unusable, Advice string

	// These four are for hwprobe, which adds what the kernel knows of a device of that name.
	Findings   []Finding
	Ports      []PortInfo
	Firmware   string
	Capacities map[string]uint64 // such as "max_qp", by the names that the device's own tools use

	// Native is what the device does itself. The rest is done in software.
	Native Caps
	Limits Limits
}

// PortInfo describes a physical port. Nil, or an MTU of zero, means unknown.
type PortInfo struct {
	Number   int
	State    string // "active", "down" and so on; empty if unknown
	RateGbps *float64
	GIDIndex *int

	MTU, MaxMTU int // of a packet's payload

	// RNR counts the times that a message found no receive buffer, and was sent again.
	RNR *uint64
}

// Caps is a set of capabilities.
type Caps uint16

// Reliable sends are required, and so have no flag.
const (
	CapOrder   Caps = 1 << iota // sends arrive in order
	CapPut                      // OpPut
	CapGet                      // OpGet
	CapAtomics                  // OpFetchAdd and OpCompareSwap
	CapEvents                   // RaiseEvent
	CapMapping                  // allocated regions are imported with a Mapping

	// CapCoherent says that the device's atomics are atomic with those of the
	// target's CPU. Without it, no word may be updated by both.
	CapCoherent

	// CapStrict says that a connection works strictly in order, as RC does: a put
	// lands before anything posted after it. Package soft then passes Lazy on.
	CapStrict
)

var capNames = [...]string{"order", "put", "get", "atomics", "events", "mapping", "coherent", "strict"}

// Names lists the capabilities in c.
func (c Caps) Names() []string {
	names := []string{}
	for i, name := range capNames {
		if c&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return names
}

// AtomicsApart reports whether the device has atomics that are not atomic with the CPU's.
func (c Caps) AtomicsApart() bool { return c&(CapAtomics|CapCoherent) == CapAtomics }

// MinInline is the least Limits.Inline that the layers above need.
const MinInline = 1024

// Limits are a device's sizes, in bytes.
type Limits struct {
	// Inline is the largest send or put that Post copies, so that it needs no
	// region and no completion.
	Inline int

	// MaxSend is the largest message, with its header.
	MaxSend int

	// MaxTransfer is the largest native put or get, for a device that package soft
	// wraps. Others take any size.
	MaxTransfer int

	// Pack is for such a device whose packets cost much: soft packs a run of one-sided
	// operations under this size into sends.
	Pack int
}
