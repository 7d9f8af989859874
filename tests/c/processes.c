/* A peer in another process, which leaves or stops. */
#include "harness.h"

#ifdef _WIN32
#include <process.h>
#else
#include <netdb.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

enum { ROUNDS = 20, TIMEOUT_OF_67_MS = 14 };

struct peer {
    intptr_t process;
    struct rdma_cm_id *listener, *id;
};

static struct rdma_cm_id *create_endpoint(const char *host, const char *port, int flags)
{
    struct ibv_qp_init_attr queues = {.cap = {4, 4, 1, 1, INLINE}, .sq_sig_all = 1};
    struct rdma_addrinfo *found;
    struct rdma_cm_id *id;
    OK(rdma_getaddrinfo(host, port, &(struct rdma_addrinfo){.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, &found));
    OK(rdma_create_ep(&id, found, NULL, &queues));
    rdma_freeaddrinfo(found);
    return id;
}

/* It spins, so that answers come soon enough for an ACK to wait for them. */
static enum ibv_wc_status spin_on(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0)
        ;
    return wc.status;
}

static void post_both(struct rdma_cm_id *id) { OK(rdma_post_recvv(id, NULL, NULL, 0) || rdma_post_sendv(id, NULL, NULL, 0, 0)); }

/* Windows has no exec, so there that stands for ExitProcess. */
static void leave(const char *how)
{
#ifdef _WIN32
    if (!strcmp(how, "exec"))
        ExitProcess(0);
    if (!strcmp(how, "kill"))
        TerminateProcess(GetCurrentProcess(), 0);
#else
    if (!strcmp(how, "exec"))
        execlp("true", "true", NULL);
    if (!strcmp(how, "kill"))
        raise(SIGKILL);
    if (!strcmp(how, "close")) {
        for (int fd = 3; fd < 4096; fd++)
            close(fd);
        pause();
    }
#endif
    if (!strcmp(how, "_exit"))
        _exit(0);
    exit(0);
}

/* Answers each message but the last. PEER is the host, the port, and how to leave. */
SCENARIO(ASKED, be_the_peer)
{
    char host[64], port[8], how[16];
    EQUAL(sscanf(getenv("PEER"), "%63s %7s %15s", host, port, how), 3);
    struct rdma_cm_id *id = create_endpoint(host, port, 0);
    OK(rdma_post_recvv(id, NULL, NULL, 0) || rdma_connect(id, NULL));
    for (int round = 1; round < ROUNDS; round++) {
        OK(spin_on(id->recv_cq));
        post_both(id);
        OK(spin_on(id->send_cq));
    }
    OK(spin_on(id->recv_cq));
    leave(how);
}

#ifdef _WIN32
static intptr_t spawn_peer(const char *setting)
{
    OK(_putenv_s("PEER", setting));
    return _spawnl(_P_NOWAIT, program, "scenarios", "127.0.0.1", "be_the_peer", NULL);
}

static void set_stopped(struct peer *peer, bool is_stopped)
{
    FARPROC call = GetProcAddress(GetModuleHandleA("ntdll.dll"), is_stopped ? "NtSuspendProcess" : "NtResumeProcess");
    OK(((LONG(WINAPI *)(HANDLE))(void (*)(void))call)((HANDLE)peer->process));
}

static void reap(struct peer *peer) { EQUAL(_cwait(NULL, peer->process, 0), peer->process); }
#else
/* PEER_WRAPPER is a command that runs the peer on another machine. */
static intptr_t spawn_peer(const char *setting)
{
    OK(setenv("PEER", setting, 1));
    pid_t child = fork();
    if (child == 0)
        _exit(prctl(PR_SET_PDEATHSIG, SIGKILL) || execlp("sh", "sh", "-c", "exec $PEER_WRAPPER \"$0\" 127.0.0.1 be_the_peer >/dev/null", program, NULL));
    return child;
}

static void set_stopped(struct peer *peer, bool is_stopped)
{
    OK(kill(peer->process, is_stopped ? SIGSTOP : SIGCONT));
    /* A wait for it to go on could reap it instead, as it soon exits. */
    if (is_stopped)
        EQUAL(waitpid(peer->process, NULL, WUNTRACED), peer->process);
}

static void reap(struct peer *peer)
{
    OK(kill(peer->process, SIGKILL));
    EQUAL(waitpid(peer->process, NULL, 0), peer->process);
}
#endif

/* Returns with all messages traded but the last. */
static struct peer meet(const char *how_it_leaves)
{
    char setting[100];
    struct peer peer = {.listener = create_endpoint(host, "0", RAI_PASSIVE)};
    OK(rdma_listen(peer.listener, 1));
    snprintf(setting, sizeof setting, "%s %d %s", host, ntohs(rdma_get_src_port(peer.listener)), how_it_leaves);
    HOLDS((peer.process = spawn_peer(setting)) > 0);
    OK(rdma_get_request(peer.listener, &peer.id));
    OK(rdma_set_option(peer.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){TIMEOUT_OF_67_MS}, 1));
    OK(rdma_accept(peer.id, NULL));
    for (int round = 1; round < ROUNDS; round++) {
        post_both(peer.id);
        OK(spin_on(peer.id->recv_cq) || spin_on(peer.id->send_cq));
    }
    return peer;
}

static void part_from(struct peer *peer)
{
    reap(peer);
    rdma_destroy_ep(peer->id);
    rdma_destroy_ep(peer->listener);
}

static void expect_disconnect(struct peer *peer)
{
    struct rdma_cm_event *event;
    HOLDS(is_readable(peer->id->channel->fd, PATIENCE_MS));
    OK(rdma_get_cm_event(peer->id->channel, &event));
    EQUAL(event->event, RDMA_CM_EVENT_DISCONNECTED);
    OK(rdma_ack_cm_event(event));
}

/* Another machine is told of the end only after the first WAYS_THAT_TELL. An end can also, rarely, catch
 * the library's thread between a completion and its ACK to there. An ACK that waited would be lost in most. */
SCENARIO(OURS, a_send_succeeds_however_its_receiver_leaves_at_once)
{
    const char *ways[] = {"exit", "_exit", "exec", "kill"}, *telling = getenv("WAYS_THAT_TELL");
    int may_be_lost = telling ? 2 : 0;
    for (int run = 0; run < 12; run++) {
        struct peer peer = meet(ways[run % 4]);
        post_both(peer.id);
        enum ibv_wc_status status = next_completion(peer.id->send_cq).status;
        if (status != IBV_WC_RETRY_EXC_ERR || may_be_lost-- == 0)
            EQUAL(status, IBV_WC_SUCCESS);
        if (!telling || run % 4 < atoi(telling))
            expect_disconnect(&peer);
        part_from(&peer);
    }
}

SCENARIO(OURS, work_for_a_stopped_peer_completes_when_that_goes_on)
{
    struct peer peer = meet("exit");
    struct ibv_wc wc;
    set_stopped(&peer, true);
    post_both(peer.id);
    pause_for(getenv("STOP_MS") ? atoi(getenv("STOP_MS")) : 1500);
    OK(ibv_poll_cq(peer.id->send_cq, 1, &wc));
    set_stopped(&peer, false);
    EQUAL(next_completion(peer.id->send_cq).status, IBV_WC_SUCCESS);
    part_from(&peer);
}

SCENARIO(OURS, work_for_a_peer_that_lives_on_without_its_queue_pair_times_out)
{
    struct end a = open_end(context, DEPTH), b = open_end(context, DEPTH);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .timeout = TIMEOUT_OF_67_MS, .retry_cnt = 1};
    join_ends(&a, &b, IBV_QPT_RC, 7);
    OK(ibv_modify_qp(a.qp, &attr, IBV_QP_STATE) || ibv_modify_qp(a.qp, &attr, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT));
    OK(ibv_modify_qp(a.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE));
    close_end(&b);
    OK(post(&a, work(IBV_WR_SEND, NULL, NULL)));
    EQUAL(next_completion(a.cq).status, IBV_WC_RETRY_EXC_ERR);
    close_end(&a);
}

#ifndef _WIN32
SCENARIO(OURS, work_for_a_stopped_peer_fails_when_that_is_killed)
{
    struct peer peer = meet("exit");
    set_stopped(&peer, true);
    post_both(peer.id);
    pause_for(300);
    OK(kill(peer.process, SIGKILL));
    EQUAL(next_completion(peer.id->send_cq).status, IBV_WC_RETRY_EXC_ERR);
    part_from(&peer);
}

/* Any user could bind it. The top byte of a queue pair's number says which address it is. */
SCENARIO(OURS, whoever_takes_a_dead_peers_address_gets_none_of_its_packets)
{
    struct peer peer = meet("exit");
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(peer.id->qp, &attr, IBV_QP_DEST_QPN, &(struct ibv_qp_init_attr){0}));
    struct sockaddr_in slot = {AF_INET, htons(4791), {htonl(127 << 24 | 71 << 16 | attr.dest_qp_num >> 16)}, {0}};
    int thief = socket(AF_INET, SOCK_DGRAM, 0);
    OK(kill(peer.process, SIGKILL) || waitid(P_PID, peer.process, &(siginfo_t){0}, WEXITED | WNOWAIT));
    expect_disconnect(&peer);
    OK(bind(thief, (struct sockaddr *)&slot, sizeof slot));
    post_both(peer.id);
    EQUAL(next_completion(peer.id->send_cq).status, IBV_WC_RETRY_EXC_ERR);
    part_from(&peer);
    OK(is_readable(thief, 0) || close(thief));
}

SCENARIO(OURS, a_peer_that_closes_its_descriptors_has_disconnected)
{
    struct peer peer = meet("close");
    post_both(peer.id);
    EQUAL(next_completion(peer.id->send_cq).status, IBV_WC_SUCCESS);
    expect_disconnect(&peer);
    part_from(&peer);
}
#endif
