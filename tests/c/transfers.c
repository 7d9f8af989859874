/* What arrives, and where. */
#include "harness.h"

#include <stdatomic.h>

static void fill(uint8_t *memory, size_t length, unsigned seed)
{
    for (size_t at = 0; at < length; at++)
        memory[at] = (uint8_t)((at + seed) % 251 + 1);
}

static void transfer(struct end *a, struct end *b, enum ibv_wr_opcode opcode, uint32_t length)
{
    bool is_read = opcode == IBV_WR_RDMA_READ, is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    uint8_t *from = is_read ? b->memory : a->memory, *to = is_read ? a->memory : b->memory;
    struct ibv_sge halves[] = {piece(a, 0, 7), piece(a, 7, length - 7)};
    struct ibv_send_wr wr = work(opcode, halves, b);
    wr.num_sge = 2, wr.wr_id = length, wr.imm_data = htonl(0x01020304);

    fill(from, MEMORY, length + opcode);
    memset(to, 0, MEMORY);
    OK(is_send || has_immediate ? post_receive(b, MEMORY) : 0);
    OK(post(a, wr));
    EQUAL(succeeded(a, is_send ? IBV_WC_SEND : is_read ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE).wr_id, length);
    if (is_send || has_immediate) {
        struct ibv_wc wc = succeeded(b, is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        EQUAL(wc.byte_len, length);
        EQUAL(wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : 0, has_immediate ? 0x01020304 : 0);
    }
    OK(memcmp(from, to, length));
    EQUAL(to[length], 0);
}

SCENARIO(ANYWHERE, every_opcode_arrives_whole_around_each_multiple_of_the_mtu)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_READ; opcode++)
        for (uint32_t packets = 1; packets <= 3; packets++)
            for (int more = -1; more <= 1; more++)
                transfer(&a, &b, opcode, packets * (128u << mtu) + more);
    close_pair(&a, &b);
}

static uint64_t atomic(struct end *a, struct end *b, enum ibv_wr_opcode opcode, uint64_t first, uint64_t swap)
{
    struct ibv_sge old = piece(a, 0, 8);
    struct ibv_send_wr wr = work(opcode, &old, b);
    wr.wr.atomic.rkey = b->mr->rkey, wr.wr.atomic.compare_add = first, wr.wr.atomic.swap = swap;
    OK(post(a, wr));
    succeeded(a, opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
    return *(uint64_t *)a->memory;
}

SCENARIO(ANYWHERE, atomics_return_the_old_value)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    EQUAL(atomic(&a, &b, IBV_WR_ATOMIC_FETCH_AND_ADD, 5, 0), 0);
    EQUAL(atomic(&a, &b, IBV_WR_ATOMIC_CMP_AND_SWP, 4, 8), 5);
    EQUAL(atomic(&a, &b, IBV_WR_ATOMIC_CMP_AND_SWP, 5, 9), 5);
    EQUAL(*(uint64_t *)b.memory, 9);
    close_pair(&a, &b);
}

static uint32_t expected_psn(struct end *end)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr creation;
    OK(ibv_query_qp(end->qp, &attr, IBV_QP_RQ_PSN, &creation));
    return attr.rq_psn;
}

SCENARIO(OURS, an_empty_read_or_write_needs_no_key_and_takes_one_sequence_number)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    uint32_t first = expected_psn(&b);
    OK(post(&a, work(IBV_WR_RDMA_WRITE, NULL, NULL)));
    succeeded(&a, IBV_WC_RDMA_WRITE);
    OK(post(&a, work(IBV_WR_RDMA_READ, NULL, NULL)));
    succeeded(&a, IBV_WC_RDMA_READ);
    EQUAL(expected_psn(&b), (first + 2) & 0xFFFFFF);
    close_pair(&a, &b);
}

SCENARIO(OURS, more_reads_in_flight_than_the_device_has_are_cut_to_its_limit)
{
    struct end a, b;
    struct ibv_device_attr device;
    struct ibv_qp_init_attr creation;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .max_rd_atomic = 200, .max_dest_rd_atomic = 200};
    open_pair(&a, &b, IBV_QPT_RC);
    OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE));
    EQUAL(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_MAX_DEST_RD_ATOMIC), EINVAL);
    OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC));
    OK(ibv_query_qp(a.qp, &attr, IBV_QP_MAX_QP_RD_ATOMIC, &creation) || ibv_query_device(context, &device));
    EQUAL(attr.max_rd_atomic, device.max_qp_init_rd_atom);
    close_pair(&a, &b);
}

SCENARIO(OURS, the_first_device_works_with_gid_0_and_1_and_refuses_a_peer_out_of_reach)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *first = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    for (uint8_t index = 0; index < 2; index++) {
        struct end end = open_end(first, DEPTH);
        struct ibv_qp_init_attr queues = queues_of(&end, IBV_QPT_RC);
        struct ibv_ah_attr way = {.grh.sgid_index = index, .is_global = 1, .port_num = 1};
        OK(ibv_query_gid(first, 1, index, &way.grh.dgid));
        HOLDS(end.qp = ibv_create_qp(end.pd, &queues));
        make_ready(end.qp, end.qp->qp_num, way, 7);
        OK(post(&end, work(IBV_WR_RDMA_WRITE, NULL, NULL)));
        succeeded(&end, IBV_WC_RDMA_WRITE);

        /* The other GID is of the other family. */
        way.grh.sgid_index = !index;
        FAILS(ibv_create_ah(end.pd, &way), NULL, ENETUNREACH);
        way.is_global = 0;
        FAILS(ibv_create_ah(end.pd, &way), NULL, EINVAL);
        close_end(&end);
    }
    OK(ibv_close_device(first));
}

SCENARIO(ANYWHERE, a_send_waits_for_a_receive_or_ends_in_the_rnr_error)
{
    struct end a, b;
    struct ibv_wc wc;
    open_pair(&a, &b, IBV_QPT_RC);
    OK(post(&a, work(IBV_WR_SEND, NULL, NULL)));
    pause_for(50);
    EQUAL(ibv_poll_cq(a.cq, 1, &wc), 0);
    OK(post_receive(&b, 8) || post_receive(&b, 8));
    succeeded(&a, IBV_WC_SEND);
    succeeded(&b, IBV_WC_RECV);
    pause_for(20);
    EQUAL(ibv_poll_cq(b.cq, 1, &wc), 0);
    close_pair(&a, &b);

    a = open_end(context, DEPTH), b = open_end(context, DEPTH);
    join_ends(&a, &b, IBV_QPT_RC, 2);
    OK(post(&a, work(IBV_WR_SEND, NULL, NULL)));
    EQUAL(next_completion(a.cq).status, IBV_WC_RNR_RETRY_EXC_ERR);
    close_pair(&a, &b);
}

enum { MESSAGES = 200 };

static void send_many(void *sender)
{
    struct ibv_sge whole = piece(sender, 0, 5000);
    for (int sent = 0; sent < MESSAGES; sent++) {
        OK(post(sender, work(IBV_WR_SEND, &whole, NULL)));
        succeeded(sender, IBV_WC_SEND);
    }
}

SCENARIO(ANYWHERE, two_senders_share_one_receive_queue_and_both_finish)
{
    struct end senders[2], receivers[2], shared = open_end(context, 4 * DEPTH);
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = DEPTH, .max_sge = 1}};
    struct ibv_qp_init_attr queues = queues_of(&shared, IBV_QPT_RC);
    struct thread threads[2];
    int from_first = 0;
    HOLDS(queues.srq = ibv_create_srq(shared.pd, &wanted));
    for (int one = 0; one < 2; one++) {
        senders[one] = open_end(context, DEPTH), receivers[one] = shared;
        HOLDS(receivers[one].qp = ibv_create_qp(shared.pd, &queues));
        join_ends(&senders[one], &receivers[one], IBV_QPT_RC, 7);
        OK(post_receive(&receivers[one], MEMORY) || post_receive(&receivers[one], MEMORY));
        start_thread(&threads[one], send_many, &senders[one]);
    }
    for (int received = 0; received < 2 * MESSAGES; received++) {
        struct ibv_wc wc = next_completion(shared.cq);
        OK(wc.status);
        from_first += wc.qp_num == receivers[0].qp->qp_num;
        OK(post_receive(&receivers[0], MEMORY));
    }
    EQUAL(from_first, MESSAGES);
    for (int one = 0; one < 2; one++) {
        join_thread(&threads[one]);
        EQUAL(ibv_destroy_srq(queues.srq), EBUSY);
        OK(ibv_destroy_qp(receivers[one].qp));
        close_end(&senders[one]);
    }
    OK(ibv_destroy_srq(queues.srq));
    close_end(&shared);
}

static struct ibv_wc send_datagram(struct end *from, struct end *to, struct ibv_ah *ah, uint32_t peer)
{
    struct ibv_sge payload = piece(from, 1000, 5);
    struct ibv_send_wr wr = work(IBV_WR_SEND, &payload, NULL);
    HOLDS(ah);
    wr.wr.ud.ah = ah, wr.wr.ud.remote_qpn = peer, wr.wr.ud.remote_qkey = QKEY;
    memcpy(from->memory + 1000, "hello", 5);
    memset(to->memory, 0xAA, 100);
    OK(post_receive(to, 100));
    OK(post(from, wr));
    succeeded(from, IBV_WC_SEND);
    struct ibv_wc wc = succeeded(to, IBV_WC_RECV);
    HOLDS(wc.byte_len == 45 && wc.wc_flags & IBV_WC_GRH && wc.src_qp == from->qp->qp_num);
    OK(memcmp(to->memory + 40, "hello", 5));
    OK(ibv_destroy_ah(ah));
    return wc;
}

/* UCX drops it otherwise. */
SCENARIO(OURS, a_datagram_s_service_level_tells_its_version_of_ip)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_UD);
    EQUAL(send_datagram(&a, &b, ibv_create_ah(a.pd, &path), b.qp->qp_num).sl, address.ss_family == AF_INET ? 2 : 1);
    close_pair(&a, &b);
}

SCENARIO(OURS, a_datagram_starts_with_a_header_that_leads_back)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_UD);
    struct ibv_wc wc = send_datagram(&a, &b, ibv_create_ah(a.pd, &path), b.qp->qp_num);
    if (address.ss_family == AF_INET) {
        unsigned sum = 0;
        for (int at = 0; at < 20; at += 2)
            sum += b.memory[20 + at] << 8 | b.memory[21 + at];
        OK(memcmp(b.memory, (uint8_t[20]){0}, 20));
        HOLDS(b.memory[20] == 0x45 && sum % 0xFFFF == 0);
    }
    send_datagram(&b, &a, ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.memory, 1), wc.src_qp);
    close_pair(&a, &b);
}

SCENARIO(OURS, only_inline_data_may_be_unregistered)
{
    struct end a, b;
    char text[] = "copied at once";
    struct ibv_sge pieces[] = {{(uintptr_t)text, 6, 0xBAD}, {(uintptr_t)text + 9, 5, 0xBAD}};
    struct ibv_send_wr wr = work(IBV_WR_SEND, pieces, NULL);
    open_pair(&a, &b, IBV_QPT_RC);
    wr.num_sge = 2, wr.send_flags |= IBV_SEND_INLINE;
    OK(post(&a, wr));
    memset(text, 0, sizeof text);
    OK(post_receive(&b, 100) || post_receive(&b, 100));
    succeeded(&a, IBV_WC_SEND);
    EQUAL(succeeded(&b, IBV_WC_RECV).byte_len, 11);
    OK(memcmp(b.memory, "copied once", 11));

    OK(post(&a, work(IBV_WR_SEND, pieces, NULL)));
    EQUAL(next_completion(a.cq).status, IBV_WC_LOC_PROT_ERR);
    close_pair(&a, &b);
}

SCENARIO(OURS, a_write_lands_with_no_call_and_its_last_byte_last)
{
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    for (unsigned round = 0; round < 20; round++) {
        struct ibv_sge whole = piece(&a, 0, MEMORY);
        fill(a.memory, MEMORY, round);
        OK(post(&a, work(IBV_WR_RDMA_WRITE, &whole, &b)));
        while (atomic_load((_Atomic uint8_t *)&b.memory[MEMORY - 1]) != a.memory[MEMORY - 1])
            continue;
        OK(memcmp(a.memory, b.memory, MEMORY));
        succeeded(&a, IBV_WC_RDMA_WRITE);
    }
    close_pair(&a, &b);
}

static void open_and_arm(void *ends)
{
    struct end *pair = ends;
    open_pair(&pair[0], &pair[1], IBV_QPT_RC);
    OK(ibv_req_notify_cq(pair[0].cq, 0));
}

SCENARIO(ANYWHERE, objects_outlive_the_thread_that_made_them)
{
    struct end pair[2];
    struct thread maker;
    start_thread(&maker, open_and_arm, pair);
    join_thread(&maker);
    transfer(&pair[0], &pair[1], IBV_WR_RDMA_WRITE, 100);
    HOLDS(is_readable(pair[0].channel->fd, PATIENCE_MS));
    close_pair(&pair[0], &pair[1]);
}
