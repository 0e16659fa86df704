package verbs

import "github.com/doorbell/doorbell/hal"

const (
	port = iota
	gidIndex
	partitionKey
	serviceLevel
	trafficClass
	ackTimeout
	receiveBuffers
	connections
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
	connections:    {hal.Option{Name: "connections", Help: "how many each Worker has room for at first; some NICs cannot add more"}, 1, 65536, 63},
}

// options holds each setting's value.
type options [settingCount]int

func parseOptions(given hal.Options) (o options, err error) {
	for i, s := range settings {
		if o[i], err = given.Int(s.Name, s.low, s.high, s.standard); err != nil {
			return o, err
		}
	}
	return o, nil
}
