/*
 * The parts of libibverbs' binary interface that doorbell uses, so that building
 * it needs no RDMA package. Each name is that of <infiniband/verbs.h>, with db_
 * or DB_ in place of ibv_ or IBV_; for <infiniband/efadv.h> they go before the name. abi_test.go holds every field and constant
 * here against the real headers.
 *
 * Fields that start with an underscore stand for ones that are not used. A struct
 * that ends with _more is the start of one that only the library allocates, or whose size it is told.
 */
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum {
	DB_ACCESS_LOCAL_WRITE = 1,
	DB_ACCESS_REMOTE_WRITE = 2,
	DB_ACCESS_REMOTE_READ = 4,
	DB_ACCESS_REMOTE_ATOMIC = 8,
	DB_ATOMIC_NONE = 0,
	DB_ATOMIC_GLOB = 2,
	DB_PORT_ACTIVE = 4,
	DB_LINK_LAYER_ETHERNET = 2,
	DB_QPF_GRH_REQUIRED = 1,
	DB_MTU_256 = 1,
	DB_QPT_RC = 2,
	DB_QPT_DRIVER = 0xff,
	DB_QP_INIT_ATTR_PD = 1 << 0,
	DB_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
	DB_QP_EX_WITH_RDMA_WRITE = 1 << 0,
	DB_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
	DB_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
	DB_QP_EX_WITH_RDMA_READ = 1 << 4,
	DB_QPS_INIT = 1,
	DB_QPS_RTR = 2,
	DB_QPS_RTS = 3,
	DB_QPS_ERR = 6,
	DB_QP_STATE = 1 << 0,
	DB_QP_ACCESS_FLAGS = 1 << 3,
	DB_QP_PKEY_INDEX = 1 << 4,
	DB_QP_PORT = 1 << 5,
	DB_QP_QKEY = 1 << 6,
	DB_QP_AV = 1 << 7,
	DB_QP_PATH_MTU = 1 << 8,
	DB_QP_TIMEOUT = 1 << 9,
	DB_QP_RETRY_CNT = 1 << 10,
	DB_QP_RNR_RETRY = 1 << 11,
	DB_QP_RQ_PSN = 1 << 12,
	DB_QP_MAX_QP_RD_ATOMIC = 1 << 13,
	DB_QP_MIN_RNR_TIMER = 1 << 15,
	DB_QP_SQ_PSN = 1 << 16,
	DB_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
	DB_QP_DEST_QPN = 1 << 20,
	DB_WR_RDMA_WRITE = 0,
	DB_WR_RDMA_WRITE_WITH_IMM = 1,
	DB_WR_SEND_WITH_IMM = 3,
	DB_WR_RDMA_READ = 4,
	DB_WR_ATOMIC_CMP_AND_SWP = 5,
	DB_WR_ATOMIC_FETCH_AND_ADD = 6,
	DB_SEND_SIGNALED = 2,
	DB_SEND_INLINE = 8,
	DB_WC_SUCCESS = 0,
	DB_WC_WR_FLUSH_ERR = 5,
	DB_WC_REM_ACCESS_ERR = 10,
	DB_WC_RETRY_EXC_ERR = 12,
	DB_WC_RECV_RDMA_WITH_IMM = 129,
	DB_EVENT_CQ_ERR = 0,
	DB_EVENT_QP_FATAL = 1,
	DB_EVENT_QP_REQ_ERR = 2,
	DB_EVENT_QP_ACCESS_ERR = 3,
	DB_EVENT_DEVICE_FATAL = 8,
	DB_EVENT_PORT_ACTIVE = 9,
	DB_EVENT_PORT_ERR = 10,
	DB_EVENT_SRQ_ERR = 14,
	DB_EFADV_QP_DRIVER_TYPE_SRD = 0,
	DB_EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1 << 0,
	DB_EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 1 << 1,
	DB_EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3, /* from rdma-core 46 */
};

struct db_device;
struct db_pd;
struct db_ah;
struct db_context;

struct db_device_attr {
	char fw_ver[64];
	uint64_t _guids[2];
	uint64_t max_mr_size;
	uint32_t _page_size_and_ids[5];
	int max_qp;
	int max_qp_wr;
	uint32_t _flags;
	int max_sge;
	int _max_sge_rd;
	int max_cq;
	int max_cqe;
	int max_mr;
	int max_pd;
	int max_qp_rd_atom;
	int _max_ee_and_res_rd_atom[2];
	int max_qp_init_rd_atom;
	int _max_ee_init_rd_atom;
	int atomic_cap;
	int _other_objects[8];
	int max_ah;
	int _fmrs[2];
	int max_srq;
	int max_srq_wr;
	int _rest[3];
};

struct db_port_attr {
	int state;
	int max_mtu;
	int active_mtu;
	int _gids_and_flags[2];
	uint32_t max_msg_sz;
	uint32_t _counters[2];
	uint16_t pkey_tbl_len;
	uint16_t lid;
	uint8_t _subnet_and_speed[10];
	uint8_t link_layer;
	uint8_t flags;
	uint8_t _grows[80];
};

struct db_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct db_send_wr {
	uint64_t wr_id;
	struct db_send_wr *next;
	struct db_sge *sg_list;
	int num_sge;
	int opcode;
	unsigned send_flags;
	uint32_t imm_data;
	union {
		struct {
			uint64_t remote_addr;
			uint32_t rkey;
		} rdma;
		struct {
			uint64_t remote_addr;
			uint64_t compare_add;
			uint64_t swap;
			uint32_t rkey;
		} atomic;
	} wr;
	uint64_t _xrc_and_windows[7];
};

struct db_recv_wr {
	uint64_t wr_id;
	struct db_recv_wr *next;
	struct db_sge *sg_list;
	int num_sge;
};

struct db_wc {
	uint64_t wr_id;
	int status;
	int opcode;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t qp_num;
	uint32_t _source[4];
};

struct db_comp_channel {
	struct db_context *context;
	int fd;
	char _more;
};

struct db_cq {
	struct db_context *context;
	void *_channel_and_context[2];
	uint32_t _handle;
	int cqe;
	char _more;
};

struct db_srq {
	struct db_context *context;
	char _more;
};

struct db_qp {
	struct db_context *context;
	void *_objects[5];
	uint32_t _handle;
	uint32_t qp_num;
	char _more;
};

struct db_mr {
	void *_objects_and_range[4];
	uint32_t _handle;
	uint32_t lkey;
	uint32_t rkey;
	char _more;
};

/* Posting, polling and arming are inline functions of the header, which go through this table. */
struct db_context_ops {
	void *_before[11];
	int (*poll_cq)(struct db_cq *cq, int n, struct db_wc *wc);
	int (*req_notify_cq)(struct db_cq *cq, int solicited_only);
	void *_cq_and_srq[7];
	int (*post_srq_recv)(struct db_srq *srq, struct db_recv_wr *wr, struct db_recv_wr **bad);
	void *_qp[4];
	int (*post_send)(struct db_qp *qp, struct db_send_wr *wr, struct db_send_wr **bad);
	int (*post_recv)(struct db_qp *qp, struct db_recv_wr *wr, struct db_recv_wr **bad);
	void *_after[5];
};

struct db_context {
	void *_device;
	struct db_context_ops ops;
	int _cmd_fd;
	int async_fd;
	int num_comp_vectors;
	char _more;
};

struct db_srq_attr {
	uint32_t max_wr;
	uint32_t max_sge;
	uint32_t _srq_limit;
};

struct db_srq_init_attr {
	void *_srq_context;
	struct db_srq_attr attr;
};

struct db_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct db_qp_init_attr {
	void *_qp_context;
	struct db_cq *send_cq;
	struct db_cq *recv_cq;
	struct db_srq *srq;
	struct db_qp_cap cap;
	int qp_type;
	int _sq_sig_all;
};

struct db_qp_init_attr_ex {
	void *_qp_context;
	struct db_cq *send_cq;
	struct db_cq *recv_cq;
	struct db_srq *_srq;
	struct db_qp_cap cap;
	int qp_type;
	int _sq_sig_all;
	uint32_t comp_mask;
	struct db_pd *pd;
	uint64_t _xrc_and_hashing[7];
	uint64_t send_ops_flags;
};

/* The ibv_wr_ calls go through this table. The queue pair before it holds a mutex, which is larger on arm64. */
struct db_qp_ex {
	void *_qp_base[7];
	char _qp_locks[sizeof(pthread_mutex_t) + sizeof(pthread_cond_t) + 16];
	uint64_t _comp_mask;
	uint64_t wr_id;
	unsigned wr_flags;
	void *_atomics_and_windows[4];
	void (*wr_rdma_read)(struct db_qp_ex *qp, uint32_t rkey, uint64_t addr);
	void (*wr_rdma_write)(struct db_qp_ex *qp, uint32_t rkey, uint64_t addr);
	void (*wr_rdma_write_imm)(struct db_qp_ex *qp, uint32_t rkey, uint64_t addr, uint32_t imm);
	void *_wr_send;
	void (*wr_send_imm)(struct db_qp_ex *qp, uint32_t imm);
	void *_other_sends[2];
	void (*wr_set_ud_addr)(struct db_qp_ex *qp, struct db_ah *ah, uint32_t qpn, uint32_t qkey);
	void *_xrc_and_inline[3];
	void (*wr_set_sge)(struct db_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length);
	void *_wr_set_sge_list;
	void (*wr_start)(struct db_qp_ex *qp);
	int (*wr_complete)(struct db_qp_ex *qp);
	char _more;
};

struct db_efadv_device_attr {
	uint64_t _comp_mask;
	uint32_t max_sq_wr;
	uint32_t max_rq_wr;
	uint16_t _sges_and_inline[4];
	uint32_t device_caps;
	uint32_t max_rdma_size;
};

struct db_efadv_qp_init_attr {
	uint64_t _comp_mask;
	uint32_t driver_qp_type;
	char _more;
};

struct db_global_route {
	uint64_t dgid[2];
	uint32_t _flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct db_ah_attr {
	struct db_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t _path_and_rate[2];
	uint8_t is_global;
	uint8_t port_num;
};

struct db_qp_attr {
	int qp_state;
	int _cur_qp_state;
	int path_mtu;
	int _path_mig_state;
	uint32_t qkey;
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	unsigned qp_access_flags;
	struct db_qp_cap _cap;
	struct db_ah_attr ah_attr;
	struct db_ah_attr _alt_ah_attr;
	uint16_t pkey_index;
	uint8_t _alt_pkey_and_drain[4];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t _alt_and_rate_limit[7];
};

struct db_async_event {
	uint64_t element;
	int event_type;
};
