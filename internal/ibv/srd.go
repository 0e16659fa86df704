package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"sync"
	"unsafe"
)

var loadEFA = sync.OnceValue(func() error { return load("libefa.so.1", 1) })

// EFAAttr is what libefa adds to a device's limits. What the library is too old for is not offered.
type EFAAttr struct {
	MaxSends, MaxReceives, MaxTransfer int
	Read, Write                        bool
	retries                            bool // their number can be set
}

// EFA loads libefa, and queries the device.
func (c *Context) EFA() (EFAAttr, error) {
	if err := loadEFA(); err != nil {
		return EFAAttr{}, err
	}
	var a C.struct_db_efadv_device_attr
	err := check("efadv_query_device", C.db_efadv_query_device(c.context, &a, C.sizeof_struct_db_efadv_device_attr))
	return EFAAttr{
		MaxSends: min(int(a.max_sq_wr), c.Attr.MaxSends), MaxReceives: int(a.max_rq_wr), MaxTransfer: int(a.max_rdma_size),
		Read: a.device_caps&C.DB_EFADV_DEVICE_ATTR_CAPS_RDMA_READ != 0, Write: a.device_caps&C.DB_EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE != 0,
		retries: a.device_caps&C.DB_EFADV_DEVICE_ATTR_CAPS_RNR_RETRY != 0,
	}, err
}

// rnrRetries is how often the device itself sends a message again that found no receive. By default it never stops.
const rnrRetries = 3

// NewSRD creates a queue pair on q that is ready to send to any peer. It takes only packets
// that name qkey. If it has room for receives, it gets those of Stock.
func (q *Queues) NewSRD(a EFAAttr, depth, receives int, qkey uint32) (*QP, error) {
	attr := C.struct_db_qp_init_attr_ex{
		send_cq: q.cq, recv_cq: q.cq, pd: q.context.pd, qp_type: C.DB_QPT_DRIVER,
		comp_mask: C.DB_QP_INIT_ATTR_PD | C.DB_QP_INIT_ATTR_SEND_OPS_FLAGS, send_ops_flags: C.DB_QP_EX_WITH_SEND_WITH_IMM,
		// libefa divides by the segments of a receive.
		cap: C.struct_db_qp_cap{max_send_wr: C.uint32_t(depth), max_send_sge: 1, max_recv_wr: C.uint32_t(max(receives, 1)), max_recv_sge: 1},
	}
	if a.Read {
		attr.send_ops_flags |= C.DB_QP_EX_WITH_RDMA_READ
	}
	if a.Write {
		attr.send_ops_flags |= C.DB_QP_EX_WITH_RDMA_WRITE | C.DB_QP_EX_WITH_RDMA_WRITE_WITH_IMM
	}
	efa := C.struct_db_efadv_qp_init_attr{driver_qp_type: C.DB_EFADV_QP_DRIVER_TYPE_SRD}
	created, errno := C.db_efadv_create_qp_ex(q.context.context, &attr, &efa, C.sizeof_struct_db_efadv_qp_init_attr)
	if created == nil {
		return nil, failed("efadv_create_qp_ex", errno)
	}
	qp, last := &QP{Number: uint32(created.qp_num), qp: created, extended: C.db_ibv_qp_to_qp_ex(created)}, C.int(C.DB_QP_SQ_PSN)
	if a.retries {
		last |= C.DB_QP_RNR_RETRY
	}
	state := C.struct_db_qp_attr{port_num: 1, qkey: C.uint32_t(qkey), rnr_retry: rnrRetries}
	if err := qp.start(&state, C.DB_QP_PKEY_INDEX|C.DB_QP_PORT|C.DB_QP_QKEY, 0, last); err != nil {
		return nil, errors.Join(err, qp.Destroy())
	}
	if receives > 0 {
		q.receiver = created
	}
	return qp, nil
}

// Handle is an address handle: the way to another device.
type Handle struct{ ah *C.struct_db_ah }

// Peer is where an SRD request goes.
type Peer struct {
	Handle   Handle
	QP, QKey uint32
}

// NewHandle creates the handle for an EFA device's GID.
func (c *Context) NewHandle(gid [16]byte) (Handle, error) {
	attr := C.struct_db_ah_attr{port_num: 1, is_global: 1}
	*(*[16]byte)(unsafe.Pointer(&attr.grh.dgid)) = gid
	ah, errno := C.db_create_ah(c.pd, &attr)
	if ah == nil {
		return Handle{}, failed("ibv_create_ah", errno)
	}
	return Handle{ah}, nil
}

// Destroy destroys the handle.
func (h Handle) Destroy() error { return check("ibv_destroy_ah", C.db_destroy_ah(h.ah)) }
