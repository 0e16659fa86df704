package control

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"
)

// probeTime is how long each address of rank 0 has to answer at first.
const probeTime = 2 * time.Second

// Invitation is what rank 0 tells the others through a launcher.
type Invitation struct {
	Token string
	Host  string   // rank 0's name
	Tries []string // the names and addresses that may reach it, the best first
	Port  string
}

// Invite has rank 0 listen, on loopback if the whole job is on this host. It makes a token if there is none.
func (c *Config) Invite(oneHost bool) (in Invitation, err error) {
	if in.Host, err = os.Hostname(); err != nil {
		return in, err
	}
	bind := new(net.TCPAddr)
	switch {
	case oneHost:
		bind.IP = net.IPv4(127, 0, 0, 1)
	case c.Interface != nil:
		bind.IP, err = c.interfaceAddress(net.IPv4zero)
	}
	if in.Tries = []string{bind.IP.String()}; bind.IP == nil && err == nil {
		in.Tries, err = ownAddresses(in.Host)
	}
	if err == nil {
		c.Listener, err = c.listenWithin(bind)
	}
	if in.Token, in.Port = c.Token, strconv.Itoa(bind.Port); in.Token == "" {
		in.Token = rand.Text()
	}
	return in, err
}

func ownAddresses(host string) ([]string, error) {
	tries := []string{host}
	addresses, err := net.InterfaceAddrs()
	for _, a := range addresses {
		if ip := a.(*net.IPNet).IP; ip.IsGlobalUnicast() && len(tries) < 32 {
			tries = append(tries, ip.String())
		}
	}
	return tries, err
}

// Follow sets the token, and the first of the invitation's addresses that answers.
func (c *Config) Follow(ctx context.Context, in *Invitation) error {
	c.Token, c.MasterHost, c.MasterPort = in.Token, in.Tries[0], in.Port
	if len(in.Tries) == 1 || c.Rank == 0 {
		return nil
	}
	tries := in.Tries
	if host, _ := os.Hostname(); host == in.Host {
		tries = append([]string{"0.0.0.0"}, tries...) // this rank then listens everywhere, as rank 0 does
	}
	var errs []error
	for limit := probeTime; ; limit *= 4 { // rank 0 may be slow, with thousands calling
		errs = errs[:0]
		for _, c.MasterHost = range tries {
			err := c.probe(ctx, limit)
			if err == nil {
				return nil
			}
			errs = append(errs, err)
		}
		if limit >= c.Timeout/4 || ctx.Err() != nil {
			return fmt.Errorf("no address reaches rank 0 on host %q; DOORBELL_CONTROL_INTERFACE and DOORBELL_CONTROL_PORTS choose where it listens: %w",
				in.Host, errors.Join(errs...))
		}
	}
}

func (c *Config) probe(ctx context.Context, limit time.Duration) error {
	conn, err := (&net.Dialer{Timeout: limit}).DialContext(ctx, "tcp", net.JoinHostPort(c.MasterHost, c.MasterPort))
	if err != nil {
		return err
	}
	return conn.Close()
}
