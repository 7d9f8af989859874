// Posts and polls for callgrind to count, as tests/scenarios/src/bin/post-cost.rs does from Rust.
// Usage: post-cost send|inline|receive ROUNDS. Callgrind's counting is toggled at the start and the end of
// each function toggle_*, so it takes in a loop but not the loop's waits.
#include <assert.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TOGGLE __attribute__((noipa, flatten))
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

static void await(struct side *side)
{
	struct ibv_wc done;
	while (!ibv_poll_cq(side->cq, 1, &done)) {}
}

// Returns once the next poll will find the completion.
TOGGLE void toggle_wait(struct side *client, struct side *server, void (*peers_part)(struct side *))
{
	struct ibv_cq *cq;
	void *context;
	if (peers_part) peers_part(server), await(server);
	assert(!ibv_get_cq_event(client->cq->channel, &cq, &context) && !ibv_req_notify_cq(cq, 0));
}

static void poll_one(struct side *side)
{
	struct ibv_wc done;
	assert(ibv_poll_cq(side->cq, 1, &done) == 1 && done.status == IBV_WC_SUCCESS);
}

TOGGLE void toggle_sends(struct side *client, struct side *server, int rounds)
{
	while (rounds--) post_send(client), toggle_wait(client, server, post_receive), poll_one(client);
}

TOGGLE void toggle_receives(struct side *client, struct side *server, int rounds)
{
	while (rounds--) post_receive(client), toggle_wait(client, server, post_send), poll_one(client);
}

TOGGLE void toggle_inline(struct side *client, int rounds, const void *data, uint64_t address, uint32_t key)
{
	while (rounds--) {
		struct ibv_sge piece = {(uintptr_t)data, BYTES, 0};
		struct ibv_send_wr *bad, work = {
			.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE, .wr.rdma = {address, key}};
		assert(!ibv_post_send(client->qp, &work, &bad));
		toggle_wait(client, NULL, NULL);
		poll_one(client);
	}
}

// Soft-RoCE's doorbell is a write, which costs more in glibc once a process has threads, as Rust's has.
static void *idle(void *nothing)
{
	pause();
	return nothing;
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

	pthread_t thread;
	assert(!pthread_create(&thread, NULL, idle, NULL) && !ibv_req_notify_cq(client.cq, 0));
	int rounds = atoi(arguments[2]);
	if (!strcmp(arguments[1], "send")) toggle_sends(&client, &server, rounds);
	else if (!strcmp(arguments[1], "receive")) toggle_receives(&client, &server, rounds);
	else toggle_inline(&client, rounds, "8 bytes.", (uintptr_t)server.mr->addr, server.mr->rkey);
}
