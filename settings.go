package doorbell

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/control"
)

// MaxRanks bounds the size of a job.
const MaxRanks = control.MaxRanks

const (
	defaultPort        = "29500"
	defaultPeerTimeout = 30 * time.Second

	// joinTimeout bounds a Join whose context has no deadline.
	joinTimeout = 5 * time.Minute
)

// Option is a setting for Join, Listen or Dial. It takes the place of its environment variable.
type Option func(*settings)

type settings struct {
	values     map[string]string // by the name of the environment variable
	log        *slog.Logger
	passedOver []error // why each backend that could not be opened could not
}

func newSettings(options []Option) *settings {
	s := &settings{values: make(map[string]string), log: slog.Default()}
	for _, option := range options {
		option(s)
	}
	return s
}

func set(name, value string) Option { return func(s *settings) { s.values[name] = value } }

// WithBackend sets DOORBELL_BACKEND: the backends that may be used, with commas
// between them. Each must then work.
func WithBackend(names string) Option { return set("DOORBELL_BACKEND", names) }

// WithDevice sets DOORBELL_DEVICE: the NIC to use.
func WithDevice(name string) Option { return set("DOORBELL_DEVICE", name) }

// WithToken sets DOORBELL_TOKEN: the secret that all ranks of a job, or a server and its clients, share.
func WithToken(token string) Option { return set("DOORBELL_TOKEN", token) }

// WithPeerTimeout sets DOORBELL_PEER_TIMEOUT: how long a peer may be silent before
// it counts as dead. A process that ends is noticed at once.
func WithPeerTimeout(d time.Duration) Option { return set("DOORBELL_PEER_TIMEOUT", d.String()) }

// WithControlInterface sets DOORBELL_CONTROL_INTERFACE: the network interface on
// which this rank listens for control connections.
func WithControlInterface(name string) Option { return set("DOORBELL_CONTROL_INTERFACE", name) }

// WithControlPorts sets DOORBELL_CONTROL_PORTS: the TCP ports on which ranks may listen
// where no MASTER_PORT says, for a firewall's sake. Each rank on a host takes one.
func WithControlPorts(first, last int) Option {
	return set("DOORBELL_CONTROL_PORTS", fmt.Sprint(first, "-", last))
}

// WithOption sets an option that a backend declares, as DOORBELL_ and its name in upper case does.
func WithOption(name, value string) Option { return set(hal.Variable(name), value) }

// WithRank sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. The master is rank
// 0's host, with or without a port.
func WithRank(rank, size int, master string) Option {
	return func(s *settings) {
		s.values["RANK"], s.values["WORLD_SIZE"] = strconv.Itoa(rank), strconv.Itoa(size)
		s.values["MASTER_ADDR"], s.values["MASTER_PORT"] = master, ""
	}
}

// WithLogger sets where doorbell logs. It is quiet unless something needs attention.
func WithLogger(log *slog.Logger) Option { return func(s *settings) { s.log = log } }

func (s *settings) get(name string) string {
	value, ok := s.values[name]
	if !ok {
		value = os.Getenv(name)
	}
	return strings.TrimSpace(value)
}

func (s *settings) number(name string, low, high int) (int, error) {
	n, err := strconv.Atoi(s.get(name))
	if err != nil || n < low || n > high {
		return 0, fmt.Errorf("%w: %s is %q; it takes a number from %d to %d", ErrInvalid, name, s.get(name), low, high)
	}
	return n, nil
}

// master returns where rank 0 listens.
func (s *settings) master() (host, port string, err error) {
	host, port = s.get("MASTER_ADDR"), s.get("MASTER_PORT")
	if h, p, err := net.SplitHostPort(host); err == nil {
		if port != "" && port != p {
			return "", "", fmt.Errorf("%w: MASTER_ADDR names port %q, and MASTER_PORT %q", ErrInvalid, p, port)
		}
		host, port = h, p
	}
	if host = strings.Trim(host, "[]"); host == "" {
		return "", "", fmt.Errorf("%w: MASTER_ADDR is not set; it names the host of rank 0", ErrInvalid)
	}
	if strings.ContainsAny(host, "[]") {
		return "", "", fmt.Errorf("%w: MASTER_ADDR is %q; it takes a host, with or without a port", ErrInvalid, s.get("MASTER_ADDR"))
	}
	s.values["MASTER_PORT"] = cmp.Or(port, defaultPort)
	n, err := s.number("MASTER_PORT", 1, 1<<16-1)
	return host, strconv.Itoa(n), err
}

// controlConfig returns the settings that the control connections of jobs and services have in common.
func (s *settings) controlConfig() (config control.Config, err error) {
	config.Log = s.log
	if config.Timeout, err = s.option("peer_timeout").Duration("peer_timeout", defaultPeerTimeout); err != nil {
		return config, err
	}
	if config.Interface, err = s.controlInterface(); err != nil {
		return config, err
	}
	config.Ports, err = s.option("control_ports").Range("control_ports")
	return config, err
}

func (s *settings) controlInterface() (*net.Interface, error) {
	name := s.get("DOORBELL_CONTROL_INTERFACE")
	if name == "" {
		return nil, nil
	}
	all, err := net.Interfaces()
	var known []string
	for _, i := range all {
		if known = append(known, i.Name); strings.EqualFold(i.Name, name) {
			return &i, nil
		}
	}
	return nil, errors.Join(fmt.Errorf("%w: DOORBELL_CONTROL_INTERFACE is %q, and this host has %q", ErrInvalid, name, known), err)
}

// option returns one setting, for hal to read.
func (s *settings) option(name string) hal.Options {
	return hal.Options{name: s.get(hal.Variable(name))}
}

func (s *settings) token() (string, error) {
	if token := s.get("DOORBELL_TOKEN"); token != "" {
		return token, nil
	}
	return "", fmt.Errorf("%w: DOORBELL_TOKEN is not set; give every process the same secret, "+
		"such as the output of `openssl rand -hex 16`", ErrToken)
}
