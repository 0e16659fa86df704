package afxdp

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/xsk"
)

const (
	addressOption = "xdp_address"
	modeOption    = "xdp_mode"
)

var declared = []hal.Option{
	{Name: addressOption, Help: "which of the interface's addresses to use; by default IPv4, then global IPv6"},
	{Name: modeOption, Help: "native or generic; by default native where the driver has it"},
	{Name: "xdp_polling", Help: "interrupts, or busy to run the driver from the polling goroutine"},
	{Name: "sl", Help: "the priority in a VLAN's tag, as its last three bits"},
	{Name: "traffic_class", Help: "the DSCP times 4"},
	{Name: "ack_timeout", Help: "a lost packet is sent again 4.096 µs times 2 to this power after its answer was due"},
	{Name: "peer_timeout", Help: "how long a connection may go unanswered"},
	{Name: "receive_buffers", Help: "how many buffers of 8 KiB each Worker may receive into"},
}

type options struct {
	address                         netip.Addr
	mode                            string
	busyPoll                        bool
	priority, class, receiveBuffers int
	minTimeout, giveUp              time.Duration
}

func parseOptions(given hal.Options) (o options, _ error) {
	var errs [8]error
	var polling string
	var power int
	if text := strings.Trim(given[addressOption], "[] \t\r\n"); text != "" {
		if o.address, errs[0] = netip.ParseAddr(text); errs[0] != nil {
			errs[0] = fmt.Errorf("%w: %s is %q; it takes an IP address", hal.ErrInvalid, hal.Variable(addressOption), text)
		}
	}
	o.mode, errs[1] = given.Choice(modeOption, xsk.Native, xsk.Generic)
	polling, errs[2] = given.Choice("xdp_polling", "interrupts", "busy")
	o.priority, errs[3] = given.Int("sl", 0, 15, 0)
	o.class, errs[4] = given.Int("traffic_class", 0, 255, 0)
	power, errs[5] = given.Int("ack_timeout", 8, 24, 10)
	o.giveUp, errs[6] = given.Duration("peer_timeout", 30*time.Second)
	o.receiveBuffers, errs[7] = given.Int("receive_buffers", 8, 16384, 128)
	o.address, o.busyPoll, o.minTimeout = o.address.Unmap().WithZone(""), polling == "busy", 4096<<power
	return o, errors.Join(errs[:]...)
}
