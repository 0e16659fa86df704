package hwprobe

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/vishvananda/netlink"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/control"
)

// Two hosts make a job with no launcher: the one that listens is rank 0.
const (
	defaultPort = "29500"
	listenTime  = 24 * time.Hour
	callTime    = 20 * time.Second
)

// splitAddress takes a host, a port or both.
func splitAddress(address string) (host, port string, err error) {
	address = strings.TrimSpace(address)
	if host, port, err = net.SplitHostPort(address); err == nil {
	} else if _, err := strconv.Atoi(address); err == nil {
		port = address
	} else {
		host, port = strings.Trim(address, "[]"), defaultPort
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "", "", fmt.Errorf("the address %q has no port from 1 to 65535", address)
	}
	return host, port, nil
}

// await makes up a token if there is none, and once it listens prints the command for the other host.
func (f *jobFlags) await(cmd *cobra.Command, address string, options []doorbell.Option) (*doorbell.Job, error) {
	host, port, err := splitAddress(address)
	if err != nil {
		return nil, err
	}
	backend, device := cmp.Or(f.backend, os.Getenv("DOORBELL_BACKEND")), cmp.Or(f.device, os.Getenv("DOORBELL_DEVICE"))
	shown, link, err := ownAddress(host, device)
	if err != nil {
		return nil, err
	} else if link != "" {
		options, host = append(options, doorbell.WithControlInterface(link)), shown
	}
	if port != defaultPort {
		shown = net.JoinHostPort(shown, port)
	}
	secret := "  # with the same DOORBELL_TOKEN\n  "
	if strings.TrimSpace(os.Getenv("DOORBELL_TOKEN")) == "" {
		token := rand.Text()
		options, secret = append(options, doorbell.WithToken(token)), "  DOORBELL_TOKEN="+token+" "
	}
	line := joined(" ", "hwprobe", cmd.Name(), hal.ShellWord(shown), flagWords("backend", backend), flagWords("device", device))
	ctx := control.OnListening(cmd.Context(), func() {
		screenOf(cmd.ErrOrStderr()).printf("Waiting. On the other host, run:\n%s%s\n", secret, printable(line))
	})
	ctx, cancel := context.WithTimeout(ctx, listenTime)
	defer cancel()
	return doorbell.Join(ctx, append(options, doorbell.WithRank(0, 2, net.JoinHostPort(cmp.Or(host, "0.0.0.0"), port)))...)
}

func flagWords(name, value string) string {
	if value == "" {
		return ""
	}
	return "--" + name + " " + hal.ShellWord(value)
}

// ownAddress returns host's address and the interface that has it. Without a host, or with one that stands for all, it
// returns the address that another host most likely reaches: the device's, or else the first that is up and not local.
func ownAddress(host, device string) (address, link string, err error) {
	want, err := net.ResolveIPAddr("ip", cmp.Or(host, "0.0.0.0"))
	if err != nil {
		return "", "", err
	}
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return "", "", err
	}
	for _, a := range addresses {
		l, err := netlink.LinkByIndex(a.LinkIndex)
		switch ip, _ := netip.AddrFromSlice(a.IP); {
		case err != nil:
		case a.IP.Equal(want.IP):
			return ip.Unmap().String(), l.Attrs().Name, nil
		case !want.IP.IsUnspecified() || !a.IP.IsGlobalUnicast() || l.Attrs().Flags&net.FlagRunning == 0:
		case strings.EqualFold(l.Attrs().Name, strings.TrimSpace(device)):
			return ip.Unmap().String(), "", nil
		default:
			address = cmp.Or(address, ip.Unmap().String())
		}
	}
	if !want.IP.IsUnspecified() {
		return "", "", fmt.Errorf("cannot listen at %s: this host does not have the address %v", host, want)
	}
	return cmp.Or(address, "localhost"), "", nil
}

// call keeps trying for a while, so the two can be started in any order.
func call(cmd *cobra.Command, address string, options []doorbell.Option) (*doorbell.Job, error) {
	host, port, err := splitAddress(address)
	if err != nil {
		return nil, err
	} else if host == "" {
		return nil, fmt.Errorf("the address %q names no host", address)
	} else if strings.TrimSpace(os.Getenv("DOORBELL_TOKEN")) == "" {
		return nil, fmt.Errorf("DOORBELL_TOKEN is not set; run hwprobe %s --listen on %s first, and then here the line that it prints", cmd.Name(), host)
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), callTime)
	defer cancel()
	return doorbell.Join(ctx, append(options, doorbell.WithRank(1, 2, net.JoinHostPort(host, port)))...)
}
