/* The calls that Go makes. Those of the library are reached through dlvsym. */
#include "abi.h"

/* X(result, name, symbol version, parameters, arguments) */
#define DB_CALLS(X) \
	X(struct db_device **, get_device_list, "1.1", (int *n), (n)) \
	X(void, free_device_list, "1.1", (struct db_device **list), (list)) \
	X(const char *, get_device_name, "1.1", (struct db_device *d), (d)) \
	X(struct db_context *, open_device, "1.1", (struct db_device *d), (d)) \
	X(int, close_device, "1.1", (struct db_context *c), (c)) \
	X(int, query_device, "1.1", (struct db_context *c, struct db_device_attr *a), (c, a)) \
	X(int, query_port, "1.1", (struct db_context *c, uint8_t port, struct db_port_attr *a), (c, port, a)) \
	X(int, query_pkey, "1.1", (struct db_context *c, uint8_t port, int i, uint16_t *key), (c, port, i, key)) \
	X(int, get_async_event, "1.1", (struct db_context *c, struct db_async_event *e), (c, e)) \
	X(void, ack_async_event, "1.1", (struct db_async_event *e), (e)) \
	X(const char *, event_type_str, "1.1", (int type), (type)) \
	X(const char *, wc_status_str, "1.1", (int status), (status)) \
	X(struct db_pd *, alloc_pd, "1.1", (struct db_context *c), (c)) \
	X(int, dealloc_pd, "1.1", (struct db_pd *pd), (pd)) \
	X(struct db_mr *, reg_mr, "1.1", (struct db_pd *pd, uintptr_t addr, size_t n, int access), (pd, addr, n, access)) \
	X(int, dereg_mr, "1.1", (struct db_mr *mr), (mr)) \
	X(struct db_comp_channel *, create_comp_channel, "1.0", (struct db_context *c), (c)) \
	X(int, destroy_comp_channel, "1.0", (struct db_comp_channel *ch), (ch)) \
	X(struct db_cq *, create_cq, "1.1", (struct db_context *c, int n, void *user, struct db_comp_channel *ch, int vector), (c, n, user, ch, vector)) \
	X(int, resize_cq, "1.1", (struct db_cq *cq, int n), (cq, n)) \
	X(int, destroy_cq, "1.1", (struct db_cq *cq), (cq)) \
	X(int, get_cq_event, "1.1", (struct db_comp_channel *ch, struct db_cq **cq, void **user), (ch, cq, user)) \
	X(void, ack_cq_events, "1.1", (struct db_cq *cq, unsigned n), (cq, n)) \
	X(struct db_srq *, create_srq, "1.1", (struct db_pd *pd, struct db_srq_init_attr *a), (pd, a)) \
	X(int, destroy_srq, "1.1", (struct db_srq *srq), (srq)) \
	X(struct db_qp *, create_qp, "1.1", (struct db_pd *pd, struct db_qp_init_attr *a), (pd, a)) \
	X(int, modify_qp, "1.1", (struct db_qp *qp, struct db_qp_attr *a, int mask), (qp, a, mask)) \
	X(int, destroy_qp, "1.1", (struct db_qp *qp), (qp)) \
	X(struct db_ah *, create_ah, "1.1", (struct db_pd *pd, struct db_ah_attr *a), (pd, a)) \
	X(int, destroy_ah, "1.1", (struct db_ah *ah), (ah))

/* Those of libefa, and one that libibverbs has had for as long. */
#define DB_EFA_CALLS(X) \
	X(int, efadv_query_device, "EFA_1.1", (struct db_context *c, struct db_efadv_device_attr *a, uint32_t size), (c, a, size)) \
	X(struct db_qp *, efadv_create_qp_ex, "EFA_1.1", (struct db_context *c, struct db_qp_init_attr_ex *a, struct db_efadv_qp_init_attr *e, uint32_t size), (c, a, e, size)) \
	X(struct db_qp_ex *, ibv_qp_to_qp_ex, "IBVERBS_1.6", (struct db_qp *qp), (qp))

#define DB_DECLARE(result, name, version, parameters, arguments) result db_##name parameters;
DB_CALLS(DB_DECLARE)
DB_EFA_CALLS(DB_DECLARE)

/* Loads libibverbs, or libefa. It returns 0, or writes the reason to why. */
int db_load(const char *path, int efa, char *why, size_t size);

/* A work request, flat and free of pointers, as Go fills it in. */
struct db_request {
	uintptr_t qp;
	uint64_t id;
	struct db_sge local;
	uint64_t remote_addr, operand, compare;
	uintptr_t ah;
	uint32_t rkey, imm, remote_qpn, remote_qkey;
	uint16_t opcode, flags;
	int32_t error; /* set by db_post */
};

enum { DB_BATCH = 64 };

void db_post(struct db_request *requests, int n);

/* The same for SRD, whose qp is a struct db_qp_ex. */
void db_post_srd(struct db_request *requests, int n);

/* A buffer to receive into. */
struct db_receive {
	uint64_t id;
	struct db_sge buffer;
};

/*
 * Posts n receives, to srq or else to qp, then polls. It returns the number of completions, or a negative
 * errno. The queues come as integers, since cgo would check pointers on every call.
 */
int db_poll(uintptr_t cq, struct db_wc *out, int room, uintptr_t srq, uintptr_t qp, struct db_receive *receives, int n);

int db_arm(struct db_cq *cq);

/* Takes and acknowledges one event of the channel. It returns 0, or -1 with errno. */
int db_take_event(struct db_comp_channel *channel);

/* Takes and acknowledges one event of the device, and finds its queue pair's number if it has one. */
int db_take_async(struct db_context *context, struct db_async_event *event, uint32_t *qp_num);
