/* Descriptors, signals, cancellation, fork and malloc. Not built for Windows. */
#include "harness.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static __thread long allocations;
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }

static int get_cq_event(struct end *end)
{
    struct ibv_cq *cq;
    void *cq_context;
    int result = ibv_get_cq_event(end->channel, &cq, &cq_context);
    if (result == 0)
        ibv_ack_cq_events(cq, 1);
    return result;
}

static void send_to(struct end *from, struct end *to)
{
    OK(post_receive(to, 1) || post(from, work(IBV_WR_SEND, NULL, NULL)));
    succeeded(from, IBV_WC_SEND);
}

SCENARIO(ANYWHERE, descriptors_obey_o_nonblock_and_wake_epoll_for_each_event)
{
    struct end a, b;
    struct ibv_context *quiet = ibv_open_device(context->device);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_event *cm_event;
    struct ibv_async_event async_event;
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    open_pair(&a, &b, IBV_QPT_RC);
    for (int *fd = (int[]){b.channel->fd, quiet->async_fd, channel->fd, -1}; *fd >= 0; fd++)
        OK((fcntl(*fd, F_GETFL) & O_NONBLOCK) || fcntl(*fd, F_SETFL, O_NONBLOCK) || epoll_ctl(epoll, EPOLL_CTL_ADD, *fd, &event));
    FAILS(rdma_get_cm_event(channel, &cm_event), -1, EAGAIN);
    FAILS(ibv_get_async_event(quiet, &async_event), -1, EAGAIN);
    for (int round = 0; round < 3; round++) {
        FAILS(get_cq_event(&b), -1, EAGAIN);
        OK(ibv_req_notify_cq(b.cq, 0) || epoll_wait(epoll, &event, 1, 0));
        send_to(&a, &b);
        EQUAL(epoll_wait(epoll, &event, 1, PATIENCE_MS), 1);
        OK(get_cq_event(&b));
    }
    rdma_destroy_event_channel(channel);
    OK(ibv_close_device(quiet) || close(epoll));
    close_pair(&a, &b);
}

SCENARIO(ANYWHERE, each_event_is_an_edge_though_none_is_read_and_nothing_is_writable)
{
    struct end a, b;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    struct rdma_cm_id *ids[2];
    struct epoll_event event;
    int epoll = epoll_create1(0);
    open_pair(&a, &b, IBV_QPT_RC);
    for (int *fd = (int[]){b.channel->fd, channel->fd, -1}; *fd >= 0; fd++)
        OK(epoll_ctl(epoll, EPOLL_CTL_ADD, *fd, &(struct epoll_event){EPOLLIN | EPOLLOUT | EPOLLET, {.fd = *fd}}));
    for (int round = 0; round < 4; round++) {
        OK(epoll_wait(epoll, &event, 1, 0));
        if (round < 2) {
            OK(ibv_req_notify_cq(b.cq, 0));
            send_to(&a, &b);
        } else {
            OK(rdma_create_id(channel, &ids[round - 2], NULL, RDMA_PS_TCP));
            OK(rdma_resolve_addr(ids[round - 2], NULL, (struct sockaddr *)&address, 2000));
        }
        EQUAL(epoll_wait(epoll, &event, 1, PATIENCE_MS), 1);
        EQUAL(event.events, EPOLLIN);
        EQUAL(event.data.fd, round < 2 ? b.channel->fd : channel->fd);
    }
    OK(get_cq_event(&b) || !is_readable(b.channel->fd, 0) || get_cq_event(&b) || is_readable(b.channel->fd, 0));
    OK(rdma_destroy_id(ids[0]) || rdma_destroy_id(ids[1]) || is_readable(channel->fd, 0) || close(epoll));
    rdma_destroy_event_channel(channel);
    close_pair(&a, &b);
}

static void ignore(int signal) { (void)signal; }
static void wait_for_event(void *end) { OK(get_cq_event(end)); }
static void wait_for_signal(void *end) { FAILS(get_cq_event(end), -1, EINTR); }

SCENARIO(ANYWHERE, a_signal_ends_a_wait_unless_it_restarts_calls)
{
    struct end a, b;
    struct thread waiter;
    open_pair(&a, &b, IBV_QPT_RC);
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    for (start_thread(&waiter, wait_for_signal, &b); !waiter.has_ended; pause_for(5))
        pthread_kill(waiter.handle, SIGUSR1);
    join_thread(&waiter);

    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL));
    OK(ibv_req_notify_cq(b.cq, 0));
    start_thread(&waiter, wait_for_event, &b);
    for (int sent = 0; sent < 10; sent++, pause_for(5))
        OK(pthread_kill(waiter.handle, SIGUSR1));
    send_to(&a, &b);
    join_thread(&waiter);
    close_pair(&a, &b);
}

static void work_until_cancelled(void *ends)
{
    struct end *pair = ends;
    for (;;) {
        OK(ibv_req_notify_cq(pair[1].cq, 0));
        send_to(&pair[0], &pair[1]);
        OK(get_cq_event(&pair[1]));
        succeeded(&pair[1], IBV_WC_RECV);
    }
}

static void wait_for_cm_event(void *channel)
{
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(channel, &event));
}

SCENARIO(OURS, a_thread_can_be_cancelled_at_work_and_in_a_wait)
{
    for (int round = 0; round < 10; round++) {
        struct end pair[2];
        struct thread threads[3];
        struct rdma_event_channel *channel = rdma_create_event_channel();
        open_pair(&pair[0], &pair[1], IBV_QPT_RC);
        start_thread(&threads[0], work_until_cancelled, pair);
        start_thread(&threads[1], wait_for_event, &pair[0]);
        start_thread(&threads[2], wait_for_cm_event, channel);
        pause_for(round);
        /* As rping does, while its thread still waits. */
        rdma_destroy_event_channel(channel);
        pause_for(round % 2);
        for (int one = 0; one < 3; one++) {
            OK(pthread_cancel(threads[one].handle));
            join_thread(&threads[one]);
            HOLDS(!threads[one].has_ended);
        }
        close_pair(&pair[0], &pair[1]);
    }
}

SCENARIO(ANYWHERE, the_child_of_a_fork_opens_the_device_again)
{
    struct end a, b;
    int status;
    open_pair(&a, &b, IBV_QPT_RC);
    pid_t child = fork();
    if (child == 0) {
        HOLDS(context = ibv_open_device(context->device));
        open_pair(&a, &b, IBV_QPT_RC);
        send_to(&a, &b);
        exit(0);
    }
    HOLDS(waitpid(child, &status, 0) == child && status == 0);
    send_to(&a, &b);
    close_pair(&a, &b);
}

SCENARIO(OURS, posting_and_polling_allocate_nothing)
{
    long at_start = allocations, before = 0;
    struct end a, b;
    open_pair(&a, &b, IBV_QPT_RC);
    HOLDS(allocations > at_start + 10);
    struct ibv_sge pieces[] = {piece(&a, 0, 8), piece(&a, 8, 8)};
    struct ibv_send_wr wr = work(IBV_WR_SEND, pieces, NULL);
    wr.num_sge = 2;
    for (int round = -DEPTH; round < 500; round++) {
        before = round == 0 ? allocations : before;
        wr.send_flags ^= IBV_SEND_INLINE;
        OK(post_receive(&b, 16) || post(&a, wr));
        succeeded(&a, IBV_WC_SEND);
        succeeded(&b, IBV_WC_RECV);
    }
    EQUAL(allocations, before);
    close_pair(&a, &b);
}

SCENARIO(OURS, what_is_not_supported_says_so)
{
    struct ibv_cq_init_attr_ex tagged = {.cqe = 1, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG};
    struct end end = open_end(context, DEPTH);
    struct ibv_qp_init_attr raw = queues_of(&end, IBV_QPT_RAW_PACKET);
    struct rdma_cm_id *id;
    FAILS(ibv_create_qp(end.pd, &raw), NULL, EOPNOTSUPP);
    FAILS(ibv_create_cq_ex(context, &tagged), NULL, EOPNOTSUPP);
    FAILS(rdma_create_id(NULL, &id, NULL, RDMA_PS_IB), -1, EOPNOTSUPP);
    close_end(&end);
}
