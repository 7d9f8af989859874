/* Limits, refusals, events, and the extended interfaces. */
#include "harness.h"

SCENARIO(OURS, a_queue_is_full_until_a_completion_is_polled)
{
    struct end a, b;
    struct ibv_send_wr list[DEPTH + 1], *refused = NULL;
    struct ibv_wc wc[DEPTH];
    open_pair(&a, &b, IBV_QPT_RC);
    for (int index = 0; index <= DEPTH; index++) {
        list[index] = work(IBV_WR_RDMA_WRITE, NULL, NULL);
        list[index].next = index < DEPTH ? &list[index + 1] : NULL;
        list[index].send_flags = index == 2 ? IBV_SEND_SIGNALED : 0;
    }
    FAILS(ibv_post_send(a.qp, list, &refused), ENOMEM, ENOMEM);
    EQUAL(refused - list, DEPTH);
    pause_for(20);
    EQUAL(post(&a, list[DEPTH]), ENOMEM);
    succeeded(&a, IBV_WC_RDMA_WRITE);
    EQUAL(ibv_post_send(a.qp, list + 3, &refused), ENOMEM);
    EQUAL(refused - list, 6);

    for (int index = 0; index <= DEPTH; index++)
        EQUAL(post_receive(&b, 1), index < DEPTH ? 0 : ENOMEM);
    OK(ibv_modify_qp(b.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    EQUAL(ibv_poll_cq(b.cq, DEPTH - 3, wc), DEPTH - 3);
    EQUAL(ibv_poll_cq(b.cq, DEPTH, wc), 3);
    EQUAL(wc[2].status, IBV_WC_WR_FLUSH_ERR);
    close_pair(&a, &b);
}

SCENARIO(ANYWHERE, a_list_is_posted_up_to_the_request_that_is_wrong)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    struct ibv_sge many[40] = {piece(&a, 0, 1)};
    struct ibv_send_wr first = work(IBV_WR_RDMA_WRITE, many, &b), second = first, *refused = NULL;
    struct ibv_recv_wr receive = {.sg_list = many, .num_sge = 40}, *refused_receive = NULL;
    first.next = &second, second.num_sge = 40;
    EQUAL(abs(ibv_post_send(a.qp, &first, &refused)), EINVAL);
    HOLDS(refused == &second);
    succeeded(&a, IBV_WC_RDMA_WRITE);
    EQUAL(ibv_post_recv(a.qp, &receive, &refused_receive), EINVAL);
    HOLDS(refused_receive == &receive);
    close_pair(&a, &b);
}

SCENARIO(ANYWHERE, an_overrun_raises_an_event)
{
    struct end a = open_end(context, 2), b = open_end(context, DEPTH);
    struct ibv_sge byte = piece(&a, 0, 1);
    join_ends(&a, &b, IBV_QPT_RC, 7);
    for (int posted = 0; posted <= a.cq->cqe; posted++)
        OK(post(&a, work(IBV_WR_RDMA_WRITE, &byte, &b)));
    struct ibv_async_event event = next_async_event(context, IBV_EVENT_CQ_ERR);
    HOLDS(event.element.cq == a.cq);
    ibv_ack_async_event(&event);
    close_pair(&a, &b);
}

static void destroy_cq(void *cq) { OK(ibv_destroy_cq(cq)); }

SCENARIO(ANYWHERE, destroying_a_cq_waits_until_its_event_is_acknowledged)
{
    struct end a, b;
    struct ibv_cq *cq;
    struct thread destroyer;
    void *cq_context;
    open_pair(&a, &b, IBV_QPT_RC);
    OK(ibv_req_notify_cq(b.cq, 0) || ibv_req_notify_cq(b.cq, 0));
    HOLDS(!is_readable(b.channel->fd, 0));
    OK(post_receive(&b, 1) || post(&a, work(IBV_WR_SEND, NULL, NULL)));
    HOLDS(is_readable(b.channel->fd, PATIENCE_MS) && is_readable(b.channel->fd, 0));
    OK(ibv_get_cq_event(b.channel, &cq, &cq_context));
    HOLDS(cq == b.cq && cq_context == b.memory && !is_readable(b.channel->fd, 20));

    OK(ibv_destroy_qp(b.qp));
    start_thread(&destroyer, destroy_cq, cq);
    pause_for(getenv("DAWDLE_MS") ? atoi(getenv("DAWDLE_MS")) : 100);
    HOLDS(!destroyer.has_ended);
    ibv_ack_cq_events(cq, 1);
    join_thread(&destroyer);
    b.qp = NULL, b.cq = NULL;
    close_pair(&a, &b);
}

SCENARIO(ANYWHERE, an_object_in_use_cannot_be_destroyed)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    EQUAL(ibv_dealloc_pd(a.pd), EBUSY);
    EQUAL(ibv_destroy_cq(a.cq), EBUSY);
    EQUAL(ibv_destroy_comp_channel(a.channel), EBUSY);
    OK(post_receive(&b, 1) || post(&a, work(IBV_WR_SEND, NULL, NULL)));
    succeeded(&a, IBV_WC_SEND);
    close_pair(&a, &b);
}

SCENARIO(OURS, closing_the_device_stops_what_is_left_on_it)
{
    struct ibv_context *other = ibv_open_device(context->device);
    struct end a = open_end(context, DEPTH), b = open_end(other, DEPTH);
    struct ibv_sge byte = piece(&a, 0, 1);
    struct ibv_qp_init_attr mixed = queues_of(&b, IBV_QPT_RC);
    FAILS(ibv_create_qp(a.pd, &mixed), NULL, EINVAL);
    join_ends(&a, &b, IBV_QPT_RC, 7);
    struct ibv_send_wr wr = work(IBV_WR_RDMA_WRITE, &byte, &b);
    OK(ibv_close_device(other));
    a.memory[0] = 1;
    OK(post(&a, wr));
    pause_for(50);
    EQUAL(b.memory[0], 0);
    free(b.memory);
    close_end(&a);
}

SCENARIO(ANYWHERE, bad_arguments_give_the_errno_of_linux)
{
    struct end end = open_end(context, DEPTH);
    struct ibv_qp_init_attr queues = queues_of(&end, IBV_QPT_RC);
    struct ibv_port_attr port;
    union ibv_gid gid;
    EQUAL(ibv_query_port(context, 2, &port), EINVAL);
    EQUAL(ibv_query_gid(context, 1, -1, &gid), -1);
    EQUAL(ibv_get_pkey_index(context, 1, 0xFFFF), 0);
    FAILS(ibv_create_cq(context, 0, NULL, NULL, 0), NULL, EINVAL);
    FAILS(ibv_create_cq(context, 1 << 30, NULL, NULL, 0), NULL, EINVAL);
    FAILS(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), NULL, EINVAL);
    FAILS(ibv_reg_mr(end.pd, end.memory, 1, IBV_ACCESS_REMOTE_WRITE), NULL, EINVAL);
    FAILS(ibv_reg_mr(end.pd, (void *)4096, 1, IBV_ACCESS_LOCAL_WRITE), NULL, EFAULT);
    queues.cap.max_send_wr = 1 << 30;
    FAILS(ibv_create_qp(end.pd, &queues), NULL, EINVAL);
    queues = queues_of(&end, IBV_QPT_RC);
    HOLDS(end.qp = ibv_create_qp(end.pd, &queues));
    EQUAL(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE), EINVAL);
    EQUAL(ibv_modify_qp(end.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, IBV_QP_STATE), EINVAL);
    EQUAL(end.qp->state, IBV_QPS_RESET);
    close_end(&end);
}

SCENARIO(ANYWHERE, a_shared_queue_reports_its_limit_once)
{
    struct end a = open_end(context, DEPTH), b = open_end(context, DEPTH);
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = 4, .max_sge = 1}};
    struct ibv_qp_init_attr queues = queues_of(&b, IBV_QPT_RC);
    HOLDS(queues.srq = ibv_create_srq(b.pd, &wanted));
    HOLDS(b.qp = ibv_create_qp(b.pd, &queues));
    join_ends(&a, &b, IBV_QPT_RC, 7);
    OK(post_receive(&b, 1) || post_receive(&b, 1));
    OK(ibv_modify_srq(queues.srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
    OK(post(&a, work(IBV_WR_SEND, NULL, NULL)));
    struct ibv_async_event event = next_async_event(context, IBV_EVENT_SRQ_LIMIT_REACHED);
    HOLDS(event.element.srq == queues.srq);
    ibv_ack_async_event(&event);
    OK(ibv_query_srq(queues.srq, &wanted.attr));
    EQUAL(wanted.attr.srq_limit, 0);
    OK(ibv_destroy_qp(b.qp) || ibv_destroy_srq(queues.srq));
    b.qp = NULL;
    close_pair(&a, &b);
}

static struct ibv_qp_ex *make_extended(struct end *end, uint64_t operations)
{
    struct ibv_qp_init_attr_ex wanted = {
        .send_cq = end->cq, .recv_cq = end->cq, .cap = {DEPTH, DEPTH, 2, 2, INLINE}, .qp_type = IBV_QPT_RC, .pd = end->pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = operations,
    };
    HOLDS(end->qp = ibv_create_qp_ex(context, &wanted));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

SCENARIO(OURS, the_extended_interfaces_post_and_poll)
{
    struct end a = open_end(context, DEPTH), b = open_end(context, DEPTH);
    struct ibv_cq_init_attr_ex wanted = {.cqe = DEPTH, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &wanted);
    struct ibv_qp_ex *qp = make_extended(&a, IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE);
    struct ibv_poll_cq_attr plain = {0};
    OK(ibv_destroy_cq(b.cq));
    HOLDS(b.cq = ibv_cq_ex_to_cq(cq));
    join_ends(&a, &b, IBV_QPT_RC, 7);
    EQUAL(ibv_start_poll(cq, &plain), ENOENT);

    OK(post_receive(&b, 4));
    memcpy(a.memory, "written", 7);
    ibv_wr_start(qp);
    qp->wr_id = 1, ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.memory + 4);
    ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.memory, 7);
    qp->wr_id = 2, ibv_wr_send_imm(qp, htonl(7));
    ibv_wr_set_inline_data(qp, "sent", 4);
    OK(ibv_wr_complete(qp));
    EQUAL(succeeded(&a, IBV_WC_RDMA_WRITE).wr_id, 1);
    EQUAL(succeeded(&a, IBV_WC_SEND).wr_id, 2);
    while (ibv_start_poll(cq, &plain) == ENOENT)
        continue;
    HOLDS(cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
    HOLDS(ibv_wc_read_byte_len(cq) == 4 && ibv_wc_read_imm_data(cq) == htonl(7));
    ibv_end_poll(cq);
    OK(memcmp(b.memory, "sentwritten", 11));
    close_pair(&a, &b);
}

SCENARIO(OURS, a_batch_is_posted_whole_or_not_at_all)
{
    struct end a = open_end(context, DEPTH), b = open_end(context, DEPTH);
    struct ibv_qp_ex *qp = make_extended(&a, IBV_QP_EX_WITH_RDMA_WRITE);
    join_ends(&a, &b, IBV_QPT_RC, 7);
    OK(post(&a, work(IBV_WR_RDMA_WRITE, NULL, NULL)));
    enum { ABORTED, TOO_MANY, TOO_LONG, NOT_DECLARED, RIGHT };
    for (int mistake = ABORTED; mistake <= RIGHT; mistake++) {
        ibv_wr_start(qp);
        for (int count = 0; count < (mistake == TOO_MANY ? DEPTH : 2); count++) {
            qp->wr_id = mistake, ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.memory);
            ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{"a", 1}, {a.memory, count && mistake == TOO_LONG ? INLINE : 1}});
        }
        if (mistake == NOT_DECLARED)
            ibv_wr_send(qp);
        if (mistake == ABORTED)
            ibv_wr_abort(qp);
        else
            EQUAL(ibv_wr_complete(qp), mistake == RIGHT ? 0 : mistake == TOO_MANY ? ENOMEM : EINVAL);
    }
    succeeded(&a, IBV_WC_RDMA_WRITE);
    EQUAL(succeeded(&a, IBV_WC_RDMA_WRITE).wr_id, RIGHT);
    EQUAL(b.memory[0], 'a');
    close_pair(&a, &b);
}
