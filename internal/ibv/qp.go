package ibv

// #include "shim.h"
import "C"

import (
	"math/bits"
	"unsafe"
)

// QP is a queue pair.
type QP struct {
	Number   uint32
	Inline   int // what it takes, which on hns may be less than was asked for
	qp       *C.struct_db_qp
	extended *C.struct_db_qp_ex // on SRD
}

// NewQP creates a reliably connected queue pair on q that holds depth requests, with up to inline bytes in each.
func (q *Queues) NewQP(depth, inline int) (*QP, error) {
	attr := C.struct_db_qp_init_attr{
		send_cq: q.cq, recv_cq: q.cq, srq: q.srq, qp_type: C.DB_QPT_RC,
		cap: C.struct_db_qp_cap{max_send_wr: C.uint32_t(depth), max_send_sge: 1, max_inline_data: C.uint32_t(inline)},
	}
	qp, errno := C.db_create_qp(q.context.pd, &attr)
	if qp == nil {
		return nil, explain(failed("ibv_create_qp", errno))
	}
	return &QP{Number: uint32(qp.qp_num), Inline: int(attr.cap.max_inline_data), qp: qp}, nil
}

// Path is all that connects a queue pair to its peer.
type Path struct {
	Port, PartitionIndex, GIDIndex int
	ServiceLevel, TrafficClass     int
	Global                         bool // packets carry GIDs, as they always do on Ethernet
	GID                            [16]byte
	LID                            uint16
	MTU                            int
	QP, SendPSN, ReceivePSN        uint32
	ReadsOut, ReadsIn              int
	Atomics                        bool

	// An unacknowledged packet is sent again after 4.096 µs << Timeout, up to Retries times.
	Timeout int
	Forever bool // on soft-RoCE
}

// Retries is one short of what the field allows, which soft-RoCE takes to mean for ever.
const Retries = 6

const (
	rnrTimer   = 5 // 60 µs; 0 would mean 655 ms
	rnrForever = 7
	hopLimit   = 64
)

// Connect takes the queue pair through to ready-to-send.
func (qp *QP) Connect(p Path) error {
	a := C.struct_db_qp_attr{
		qp_access_flags: RemoteRead | RemoteWrite, pkey_index: C.uint16_t(p.PartitionIndex), port_num: C.uint8_t(p.Port),
		path_mtu: C.int(C.DB_MTU_256 + bits.Len(uint(p.MTU/512))), dest_qp_num: C.uint32_t(p.QP),
		rq_psn: C.uint32_t(p.ReceivePSN), sq_psn: C.uint32_t(p.SendPSN),
		max_rd_atomic: C.uint8_t(p.ReadsOut), max_dest_rd_atomic: C.uint8_t(p.ReadsIn),
		min_rnr_timer: rnrTimer, rnr_retry: rnrForever, timeout: C.uint8_t(p.Timeout), retry_cnt: Retries,
		ah_attr: C.struct_db_ah_attr{dlid: C.uint16_t(p.LID), sl: C.uint8_t(p.ServiceLevel), port_num: C.uint8_t(p.Port)},
	}
	if p.Forever {
		a.retry_cnt++
	}
	if p.Atomics {
		a.qp_access_flags |= RemoteAtomic
	}
	if p.Global {
		a.ah_attr.is_global = 1
		a.ah_attr.grh = C.struct_db_global_route{sgid_index: C.uint8_t(p.GIDIndex), hop_limit: hopLimit, traffic_class: C.uint8_t(p.TrafficClass)}
		*(*[16]byte)(unsafe.Pointer(&a.ah_attr.grh.dgid)) = p.GID
	}
	return qp.start(&a, C.DB_QP_PKEY_INDEX|C.DB_QP_PORT|C.DB_QP_ACCESS_FLAGS,
		C.DB_QP_AV|C.DB_QP_PATH_MTU|C.DB_QP_DEST_QPN|C.DB_QP_RQ_PSN|C.DB_QP_MAX_DEST_RD_ATOMIC|C.DB_QP_MIN_RNR_TIMER,
		C.DB_QP_SQ_PSN|C.DB_QP_MAX_QP_RD_ATOMIC|C.DB_QP_TIMEOUT|C.DB_QP_RETRY_CNT|C.DB_QP_RNR_RETRY)
}

// start sets those of the attributes that each of the three steps names.
func (qp *QP) start(a *C.struct_db_qp_attr, masks ...C.int) error {
	for i, name := range []string{"INIT", "RTR", "RTS"} {
		a.qp_state = [...]C.int{C.DB_QPS_INIT, C.DB_QPS_RTR, C.DB_QPS_RTS}[i]
		if err := check("ibv_modify_qp to "+name, C.db_modify_qp(qp.qp, a, C.DB_QP_STATE|masks[i])); err != nil {
			return err
		}
	}
	return nil
}

// Halt puts the queue pair in the error state, in which its requests complete as Flushed.
func (qp *QP) Halt() error {
	a := C.struct_db_qp_attr{qp_state: C.DB_QPS_ERR}
	return check("ibv_modify_qp to ERR", C.db_modify_qp(qp.qp, &a, C.DB_QP_STATE))
}

// Destroy destroys the queue pair. The device then touches no memory for it.
func (qp *QP) Destroy() error { return check("ibv_destroy_qp", C.db_destroy_qp(qp.qp)) }
