package verbs

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/doorbell/doorbell/hal"
)

const (
	port = iota
	gidIndex
	partitionKey
	serviceLevel
	trafficClass
	ackTimeout
	receiveBuffers
	settingCount

	unset = -1
)

var settings = [settingCount]struct {
	hal.Option
	low, high, standard int
}{
	port:           {hal.Option{Name: "port", Help: "the NIC's physical port; by default the first that is active"}, 1, 255, unset},
	gidIndex:       {hal.Option{Name: "gid_index", Help: "the entry of the port's GID table; by default the best"}, 0, 255, unset},
	partitionKey:   {hal.Option{Name: "pkey", Help: "the partition key, such as 0x8001; by default the table's first"}, 1, 0xffff, unset},
	serviceLevel:   {hal.Option{Name: "sl", Help: "the service level"}, 0, 15, 0},
	trafficClass:   {hal.Option{Name: "traffic_class", Help: "the traffic class: on RoCE v2, the DSCP times 4"}, 0, 255, 0},
	ackTimeout:     {hal.Option{Name: "ack_timeout", Help: "a lost packet is sent again after 4.096 µs times 2 to this power"}, 8, 24, 16},
	receiveBuffers: {hal.Option{Name: "receive_buffers", Help: "how many buffers of 8 KiB each Worker receives into"}, 8, 16384, 128},
}

// options holds each setting's value.
type options [settingCount]int

func parseOptions(given hal.Options) (o options, err error) {
	for i, s := range settings {
		text := strings.ToLower(strings.TrimSpace(given[s.Name]))
		if o[i] = s.standard; text == "" {
			continue
		}
		digits, hex := strings.CutPrefix(text, "0x")
		base := 10 // and not octal for a leading zero
		if hex {
			base = 16
		}
		n, err := strconv.ParseInt(digits, base, 32)
		if o[i] = int(n); err != nil || o[i] < s.low || o[i] > s.high {
			return o, fmt.Errorf("%w: %s is %q; it takes a number from %d to %d", hal.ErrInvalid, hal.Variable(s.Name), text, s.low, s.high)
		}
	}
	return o, nil
}
