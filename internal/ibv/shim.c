//go:build cgo

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

#include "shim.h"

#define DB_DEFINE(result, name, version, parameters, arguments) \
	static result(*real_##name) parameters; \
	result db_##name parameters { return real_##name arguments; }
DB_CALLS(DB_DEFINE)
DB_EFA_CALLS(DB_DEFINE)

/* Most symbols exist in two versions, and plain dlsym may find the one with the old layouts. */
#define DB_FIND(result, name, version, parameters, arguments) \
	&&(real_##name = dlvsym(library, "ibv_" #name, "IBVERBS_" version))
#define DB_FIND_EFA(result, name, version, parameters, arguments) &&(real_##name = dlvsym(library, #name, version))

int db_load(const char *path, int efa, char *why, size_t size)
{
	void *library = dlopen(path, RTLD_NOW);
	if (efa ? library DB_EFA_CALLS(DB_FIND_EFA) : library DB_CALLS(DB_FIND))
		return 0;
	snprintf(why, size, "%s", dlerror());
	return -1;
}

static void translate(struct db_request *r, struct db_send_wr *wr)
{
	*wr = (struct db_send_wr){
		.wr_id = r->id,
		.sg_list = &r->local,
		.num_sge = r->local.length > 0, /* to some devices a length of 0 means 2 GiB */
		.opcode = r->opcode,
		.send_flags = r->flags,
		.imm_data = __builtin_bswap32(r->imm),
	};
	if (r->opcode == DB_WR_ATOMIC_FETCH_AND_ADD || r->opcode == DB_WR_ATOMIC_CMP_AND_SWP) {
		wr->wr.atomic.remote_addr = r->remote_addr;
		wr->wr.atomic.rkey = r->rkey;
		wr->wr.atomic.compare_add = r->opcode == DB_WR_ATOMIC_FETCH_AND_ADD ? r->operand : r->compare;
		wr->wr.atomic.swap = r->operand;
	} else {
		wr->wr.rdma.remote_addr = r->remote_addr;
		wr->wr.rdma.rkey = r->rkey;
	}
}

/* Each run of requests for one queue pair is one list, and so rings one doorbell. */
void db_post(struct db_request *requests, int n)
{
	struct db_send_wr wrs[DB_BATCH], *bad;
	for (int first = 0, i = 0; i < n; i++) {
		translate(&requests[i], &wrs[i]);
		if (i + 1 < n && requests[i + 1].qp == requests[i].qp) {
			wrs[i].next = &wrs[i + 1];
			continue;
		}
		struct db_qp *qp = (struct db_qp *)requests[i].qp;
		requests[first].error = qp->context->ops.post_send(qp, &wrs[first], &bad);
		first = i + 1;
	}
}

static void add_srd(struct db_qp_ex *qp, const struct db_request *r)
{
	qp->wr_id = r->id;
	qp->wr_flags = DB_SEND_SIGNALED;
	if (r->opcode == DB_WR_SEND_WITH_IMM)
		qp->wr_send_imm(qp, __builtin_bswap32(r->imm));
	else if (r->opcode == DB_WR_RDMA_READ)
		qp->wr_rdma_read(qp, r->rkey, r->remote_addr);
	else if (r->opcode == DB_WR_RDMA_WRITE)
		qp->wr_rdma_write(qp, r->rkey, r->remote_addr);
	else
		qp->wr_rdma_write_imm(qp, r->rkey, r->remote_addr, __builtin_bswap32(r->imm));
	qp->wr_set_sge(qp, r->local.lkey, r->local.addr, r->local.length);
	qp->wr_set_ud_addr(qp, (struct db_ah *)r->ah, r->remote_qpn, r->remote_qkey);
}

/* All of a queue pair's requests ring one doorbell, and are posted or refused together. */
void db_post_srd(struct db_request *requests, int n)
{
	for (uint64_t left = ~0ULL >> (64 - n); left;) {
		int first = __builtin_ctzll(left);
		struct db_qp_ex *qp = (struct db_qp_ex *)requests[first].qp;
		uint64_t before = left;
		qp->wr_start(qp);
		for (int i = first; i < n; i++)
			if (requests[i].qp == requests[first].qp) {
				add_srd(qp, &requests[i]);
				left &= ~(1ULL << i);
			}
		int error = qp->wr_complete(qp);
		for (int i = first; error && i < n; i++)
			if ((before ^ left) >> i & 1)
				requests[i].error = error;
	}
}

int db_poll(uintptr_t cq_address, struct db_wc *out, int room, uintptr_t srq_address, uintptr_t qp_address, struct db_receive *receives, int n)
{
	struct db_cq *cq = (struct db_cq *)cq_address;
	struct db_srq *srq = (struct db_srq *)srq_address;
	struct db_qp *qp = (struct db_qp *)qp_address;
	if (n > 0) {
		struct db_recv_wr wrs[DB_BATCH], *bad;
		for (int i = 0; i < n; i++)
			wrs[i] = (struct db_recv_wr){receives[i].id, i + 1 < n ? &wrs[i + 1] : NULL, &receives[i].buffer, 1};
		int error = srq ? srq->context->ops.post_srq_recv(srq, wrs, &bad) : qp->context->ops.post_recv(qp, wrs, &bad);
		if (error)
			return error < 0 ? error : -error; /* providers differ in the sign */
	}
	int got = room > 0 ? cq->context->ops.poll_cq(cq, room, out) : 0;
	return got < 0 ? -EIO : got;
}

int db_arm(struct db_cq *cq)
{
	return cq->context->ops.req_notify_cq(cq, 0);
}

int db_take_event(struct db_comp_channel *channel)
{
	struct db_cq *cq;
	void *user;
	if (real_get_cq_event(channel, &cq, &user))
		return -1;
	real_ack_cq_events(cq, 1);
	return 0;
}

int db_take_async(struct db_context *context, struct db_async_event *event, uint32_t *qp_num)
{
	if (real_get_async_event(context, event))
		return -1;
	/* The queue pair cannot be destroyed until the event is acknowledged. */
	if (event->event_type >= DB_EVENT_QP_FATAL && event->event_type <= DB_EVENT_QP_ACCESS_ERR)
		*qp_num = ((struct db_qp *)event->element)->qp_num;
	real_ack_async_event(event);
	return 0;
}
