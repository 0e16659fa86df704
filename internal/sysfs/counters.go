package sysfs

import (
	"cmp"
	"math"
	"slices"
)

// Counters is what a port has counted since it was reset. What cannot be read is nil.
type Counters struct {
	RxBytes   *uint64            `json:"rx_bytes"`
	TxBytes   *uint64            `json:"tx_bytes"`
	RxPackets *uint64            `json:"rx_packets"`
	TxPackets *uint64            `json:"tx_packets"`
	Errors    map[string]*uint64 `json:"errors"` // by the driver's names
}

// errorCounters count faults of a link or a fabric. Those that a program raises, such as by a wrong key or
// a slow receiver, are left out.
var errorCounters = map[string][]string{
	"counters": {
		"symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors", "port_rcv_remote_physical_errors", "port_rcv_switch_relay_errors",
		"port_xmit_discards", "port_rcv_constraint_errors", "port_xmit_constraint_errors", "local_link_integrity_errors", "excessive_buffer_overrun_errors",
	},
	"hw_counters": {
		"out_of_sequence", "packet_seq_err", "implied_nak_seq_err", "local_ack_timeout_err", "rx_icrc_encapsulated", // mlx5
		"out_of_seq_request", "rcvd_seq_err", "retry_exceeded_err", "link_downed", // rxe
		"rx_drops", "retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events", // EFA
		"rq_num_oos", "sq_num_oos", "sq_num_to", "sq_num_tree", // mlx4
		"rx_roce_errors", "rx_roce_discards", "tx_roce_errors", "tx_roce_discards", "to_retransmits", "seq_err_naks_rcvd", "max_retry_exceeded", "oos_drop_count", // bnxt_re
		"RetransSegs", "InProtoErrors", "Nak Sequence Error", "RTO", "CRC errors", // irdma
	},
}

// Counters reads the port's counters anew.
func (p RDMAPort) Counters() Counters {
	// InfiniBand counts data in words of four bytes, and old drivers keep the wide counters apart.
	wide := func(name string, unit uint64) *uint64 {
		n := cmp.Or(count(p.dir, "counters_ext/"+name+"_64"), count(p.dir, "counters/"+name))
		if n == nil || *n == math.MaxUint32 { // at which a narrow one stops
			return nil
		}
		return new(*n * unit)
	}
	c := Counters{
		RxBytes:   cmp.Or(wide("port_rcv_data", 4), p.sum("rx_bytes", "rcvd_bytes", "ip4InOctets", "ip6InOctets")),
		TxBytes:   cmp.Or(wide("port_xmit_data", 4), p.sum("tx_bytes", "sent_bytes", "ip4OutOctets", "ip6OutOctets")),
		RxPackets: cmp.Or(wide("port_rcv_packets", 1), p.sum("rx_pkts", "rcvd_pkts", "ip4InPkts", "ip6InPkts")),
		TxPackets: cmp.Or(wide("port_xmit_packets", 1), p.sum("tx_pkts", "sent_pkts", "ip4OutPkts", "ip6OutPkts")),
		Errors:    make(map[string]*uint64),
	}
	for _, folder := range []string{"counters", "hw_counters"} {
		for _, name := range names(p.dir, folder) {
			if c.Errors[name] == nil && slices.Contains(errorCounters[folder], name) {
				c.Errors[name] = count(p.dir, folder+"/"+name)
			}
		}
	}
	return c
}

// sum adds up those of the drivers' own counters that the port has.
func (p RDMAPort) sum(names ...string) (sum *uint64) {
	for _, name := range names {
		if n := count(p.dir, "hw_counters/"+name); n != nil {
			sum = cmp.Or(sum, new(uint64))
			*sum += *n
		}
	}
	return sum
}

// InterfaceCounters asks get for an interface's statistics, by their names in sysfs. It leaves
// out rx_dropped, which rises with any protocol that the host does not speak.
func InterfaceCounters(get func(name string) *uint64) Counters {
	c := Counters{get("rx_bytes"), get("tx_bytes"), get("rx_packets"), get("tx_packets"), make(map[string]*uint64)}
	for _, name := range []string{"rx_errors", "tx_errors", "rx_missed_errors"} {
		c.Errors[name] = get(name)
	}
	return c
}
