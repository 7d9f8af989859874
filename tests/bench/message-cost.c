// Work for callgrind to count, through the C interface. tests/bench/counts runs it.
//
//   message-cost COUNT          Two RC queue pairs of one process trade 8-byte sends. Each turn of
//                               `exchange` posts a receive and a signalled send, and polls both.
//   message-cost COUNT BATCH    `drain` takes COUNT completions that are waiting, BATCH to a call.
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { DEPTH = 64 };

static uint64_t words[2];
static struct ibv_mr *mr;
static struct ibv_cq *cq;

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer, union ibv_gid gid)
{
	struct ibv_qp_attr a = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	a = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num,
				  .min_rnr_timer = 12, .ah_attr = { .is_global = 1, .port_num = 1, .grh = { .dgid = gid, .hop_limit = 64 } } };
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	a = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7 };
	MUST(!ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				    IBV_QP_MAX_QP_RD_ATOMIC));
}

__attribute__((noipa)) static void exchange(struct ibv_qp *qps[2], long count)
{
	struct ibv_sge from = { (uintptr_t)&words[0], 8, mr->lkey }, to = { (uintptr_t)&words[1], 8, mr->lkey };
	struct ibv_send_wr send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	long sends_done = 0;
	for (long i = 0; i < count; i++) {
		words[0] = i + 1;
		MUST(!ibv_post_recv(qps[!(i & 1)], &receive, &bad_receive));
		MUST(!ibv_post_send(qps[i & 1], &send, &bad_send));
		for (int arrived = 0; !arrived || (i + 1 == count && sends_done < count);) {
			struct ibv_wc wc[8];
			int n = ibv_poll_cq(cq, 8, wc);
			MUST(n >= 0);
			while (n--) {
				MUST(wc[n].status == IBV_WC_SUCCESS);
				if (wc[n].opcode == IBV_WC_RECV) arrived = 1; else sends_done++;
			}
		}
		MUST(words[1] == words[0]);
	}
}

__attribute__((noipa)) static void drain(struct ibv_cq *from, int batch)
{
	struct ibv_wc wc[DEPTH];
	for (int left = DEPTH; left > 0; left -= batch) {
		MUST(ibv_poll_cq(from, batch, wc) == batch);
		for (int i = 0; i < batch; i++)
			MUST(wc[i].status == IBV_WC_SUCCESS);
	}
}

static void fill_and_drain(struct ibv_qp *qps[2], long count, int batch)
{
	struct ibv_sge from = { (uintptr_t)&words[0], 8, mr->lkey }, to = { (uintptr_t)&words[1], 8, mr->lkey };
	struct ibv_send_wr send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	MUST(batch > 0 && DEPTH % batch == 0 && count % DEPTH == 0);
	for (; count > 0; count -= DEPTH) {
		for (int i = 0; i < DEPTH; i++)
			MUST(!ibv_post_recv(qps[1], &receive, &bad_receive) && !ibv_post_send(qps[0], &send, &bad_send));
		// A send completes after its receive, which is on another queue.
		for (int done = 0, n; done < DEPTH; done += n) {
			struct ibv_wc wc;
			MUST((n = ibv_poll_cq(cq, 1, &wc)) == 0 || (n == 1 && wc.status == IBV_WC_SUCCESS));
		}
		drain(qps[1]->recv_cq, batch);
	}
}

int main(int argc, char **argv)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	MUST((argc == 2 || argc == 3) && devices && devices[0]);
	struct ibv_context *context = ibv_open_device(devices[0]);
	union ibv_gid gid;
	MUST(context && !ibv_query_gid(context, 1, 0, &gid));
	struct ibv_pd *pd = ibv_alloc_pd(context);
	MUST(pd && (mr = ibv_reg_mr(pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE)) && (cq = ibv_create_cq(context, 512, NULL, NULL, 0)));
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { DEPTH, DEPTH, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	if (argc == 3)
		MUST((init.recv_cq = ibv_create_cq(context, 512, NULL, NULL, 0)));
	struct ibv_qp *qps[2] = { ibv_create_qp(pd, &init), ibv_create_qp(pd, &init) };
	MUST(qps[0] && qps[1]);
	connect_to(qps[0], qps[1], gid);
	connect_to(qps[1], qps[0], gid);
	if (argc == 3)
		fill_and_drain(qps, atol(argv[1]), atoi(argv[2]));
	else
		exchange(qps, atol(argv[1]));
	return 0;
}
