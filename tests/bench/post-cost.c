// Posts and polls for callgrind to count, as tests/scenarios/src/bin/post-cost.rs does from Rust.
// Usage: post-cost send|inline|receive ROUNDS. Only the functions counted_* are counted.
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#define COUNTED __attribute__((noipa))
enum { BYTES = 8, GID_INDEX = 1 };

struct side {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
};

static void post_send(struct side *side)
{
	struct ibv_sge piece = {(uintptr_t)side->mr->addr, BYTES, side->mr->lkey};
	struct ibv_send_wr *bad, work = {
		.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
	assert(!ibv_post_send(side->qp, &work, &bad));
}

static void post_receive(struct side *side)
{
	struct ibv_sge piece = {(uintptr_t)side->mr->addr, BYTES, side->mr->lkey};
	struct ibv_recv_wr *bad, work = {.sg_list = &piece, .num_sge = 1};
	assert(!ibv_post_recv(side->qp, &work, &bad));
}

COUNTED __attribute__((flatten)) void counted_send(struct side *side) { post_send(side); }

COUNTED __attribute__((flatten)) void counted_receive(struct side *side) { post_receive(side); }

COUNTED void counted_inline(struct side *side, const void *data, uint64_t address, uint32_t key)
{
	struct ibv_sge piece = {(uintptr_t)data, BYTES, 0};
	struct ibv_send_wr *bad, work = {
		.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE, .wr.rdma = {address, key}};
	assert(!ibv_post_send(side->qp, &work, &bad));
}

COUNTED void counted_poll(struct side *side, struct ibv_wc *room)
{
	assert(ibv_poll_cq(side->cq, 1, room) == 1 && room->status == IBV_WC_SUCCESS);
}

static void await(struct side *side)
{
	struct ibv_wc done;
	while (!ibv_poll_cq(side->cq, 1, &done)) {}
}

static struct side make(struct ibv_pd *pd, struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 64, NULL, channel, 0);
	struct ibv_qp_init_attr shape = {.send_cq = cq, .recv_cq = cq, .cap = {8, 8, 1, 1, 80}, .qp_type = IBV_QPT_RC};
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	struct side side = {cq, ibv_create_qp(pd, &shape), ibv_reg_mr(pd, calloc(1, BYTES), BYTES, rights)};
	assert(side.qp && side.mr);
	return side;
}

static void connect_to(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .min_rnr_timer = 12, .timeout = 17, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}}};
	assert(!ibv_query_gid(qp->context, 1, GID_INDEX, &to.ah_attr.grh.dgid));
	assert(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

int main(int count, char **arguments)
{
	assert(count == 3);
	struct ibv_context *device = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(device);
	struct ibv_pd *pd = ibv_alloc_pd(device);
	struct side client = make(pd, channel), server = make(pd, NULL);
	connect_to(client.qp, server.qp->qp_num);
	connect_to(server.qp, client.qp->qp_num);

	for (int round = atoi(arguments[2]); round > 0; round--) {
		// The one poll must find the completion.
		assert(!ibv_req_notify_cq(client.cq, 0));
		if (!strcmp(arguments[1], "send")) {
			post_receive(&server);
			counted_send(&client);
			await(&server);
		} else if (!strcmp(arguments[1], "receive")) {
			counted_receive(&client);
			post_send(&server);
			await(&server);
		} else {
			counted_inline(&client, "8 bytes.", (uintptr_t)server.mr->addr, server.mr->rkey);
		}
		struct ibv_cq *cq;
		void *context;
		struct ibv_wc room;
		assert(!ibv_get_cq_event(channel, &cq, &context));
		counted_poll(&client, &room);
	}
}
