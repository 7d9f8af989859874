/* Stream rsockets. */
#include "rsockets.h"

#ifndef _WIN32
#include <signal.h>
#include <sys/wait.h>
#endif

enum { BULK = 1 << 20 };
static uint8_t sent[BULK], received[BULK];

int bound_socket(int kind, struct name *name)
{
    int fd = rsocket(address.ss_family, kind, 0);
    HOLDS(fd >= 0);
    *name = (struct name){address, address.ss_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6)};
    OK(rbind(fd, AT(*name)));
    OK(rgetsockname(fd, (struct sockaddr *)&name->storage, &name->length));
    return fd;
}

int plain_socket(struct name *name)
{
    int fd = socket(address.ss_family, SOCK_DGRAM, 0);
    *name = (struct name){address, sizeof address};
    OK(bind(fd, AT(*name)) || getsockname(fd, (struct sockaddr *)&name->storage, &name->length));
    return fd;
}

int events_of(int fd, int events, int milliseconds)
{
    struct pollfd entry = {fd, events, 0};
    int count = rpoll(&entry, 1, milliseconds);
    EQUAL(count, entry.revents != 0);
    return entry.revents;
}

void set_number(int fd, int level, int option, int value) { OK(rsetsockopt(fd, level, option, &value, sizeof value)); }

int number_of(int fd, int level, int option)
{
    int value = -1;
    OK(rgetsockopt(fd, level, option, &value, &(socklen_t){sizeof value}));
    return value;
}

struct pair { int client, server; };

static struct pair connected(void)
{
    struct name name;
    int listener = bound_socket(SOCK_STREAM, &name), client = rsocket(address.ss_family, SOCK_STREAM, 0);
    set_number(client, SOL_RDMA, RDMA_IOMAPSIZE, 2);
    OK(rlisten(listener, 1));
    OK(rconnect(client, AT(name)));
    struct pair pair = {client, raccept(listener, NULL, NULL)};
    HOLDS(pair.server >= 0);
    OK(rclose(listener));
    for (size_t at = 0; at < BULK; at++)
        sent[at] = at % 251, received[at] = 0;
    return pair;
}

static void close_both(struct pair pair) { OK(rclose(pair.client) || rclose(pair.server)); }

static void send_bulk(void *fd) { EQUAL(rsend(*(int *)fd, sent, BULK, 0), BULK); }

SCENARIO(ANYWHERE, a_blocking_send_sends_all_and_each_direction_ends_by_itself)
{
    struct pair pair = connected();
    struct thread sender;
    start_thread(&sender, send_bulk, &pair.client);
    EQUAL(rrecv(pair.server, received, 1, MSG_PEEK), 1);
    EQUAL(rrecv(pair.server, received, BULK, MSG_WAITALL), BULK);
    join_thread(&sender);
    OK(memcmp(sent, received, BULK));
    OK(rshutdown(pair.client, SHUT_WR));
    EQUAL(rread(pair.server, received, 1), 0);
    EQUAL(rwrite(pair.server, "answer", 6), 6);
    OK(rclose(pair.server));
    EQUAL(rrecv(pair.client, received, BULK, MSG_WAITALL), 6);
    EQUAL(rread(pair.client, received, 1), 0);
    OK(rclose(pair.client));
}

SCENARIO(OURS, vectors_and_messages_gather_and_scatter)
{
    struct pair pair = connected();
    struct iovec from[] = {{sent, 3}, {NULL, 0}, {sent + 3, 997}}, into[] = {{received, 1500}, {NULL, 0}, {received + 1500, 500}};
    struct name peer = {.length = sizeof peer.storage}, client = peer;
    struct msghdr message = {.msg_name = &peer.storage, .msg_namelen = peer.length, .msg_iov = into, .msg_iovlen = 3};
    EQUAL(rwritev(pair.client, from, 3), 1000);
    EQUAL(rsendmsg(pair.client, &(struct msghdr){.msg_iov = &(struct iovec){sent + 1000, 1001}, .msg_iovlen = 1}, 0), 1001);
    EQUAL(rrecvmsg(pair.server, &message, MSG_WAITALL), 2000);
    OK(memcmp(sent, received, 2000));
    OK(rgetsockname(pair.client, (struct sockaddr *)&client.storage, &client.length));
    EQUAL(message.msg_namelen, client.length);
    OK(memcmp(&peer.storage, &client.storage, client.length));
    EQUAL(rreadv(pair.server, into, 3), 1);
    close_both(pair);
}

SCENARIO(OURS, a_socket_that_does_not_block_connects_fills_up_and_drains)
{
    struct name name;
    int listener = bound_socket(SOCK_STREAM | SOCK_NONBLOCK, &name), client = rsocket(address.ss_family, SOCK_STREAM, 0);
    set_number(listener, SOL_SOCKET, SO_RCVBUF, 4096);
    OK(rlisten(listener, 1) || rfcntl(client, F_SETFL, O_NONBLOCK));
    EQUAL(rfcntl(client, F_GETFL), O_NONBLOCK);
    FAILS(raccept(listener, NULL, NULL), -1, EAGAIN);
    HOLDS(rconnect(client, AT(name)) == 0 || errno == EINPROGRESS);
    EQUAL(events_of(client, POLLIN | POLLOUT, PATIENCE_MS), POLLOUT);
    EQUAL(number_of(client, SOL_SOCKET, SO_ERROR), 0);
    EQUAL(events_of(listener, POLLIN, PATIENCE_MS), POLLIN);
    int server = raccept(listener, NULL, NULL), total = 0;
    EQUAL(number_of(server, SOL_SOCKET, SO_RCVBUF), 8192);
    FAILS(rrecv(server, received, 1, MSG_DONTWAIT), -1, EAGAIN);
    while (total < 8192) {
        EQUAL(events_of(client, POLLOUT, PATIENCE_MS), POLLOUT);
        total += rsend(client, sent, BULK, 0);
    }
    FAILS(rsend(client, sent, 1, 0), -1, EAGAIN);
    EQUAL(events_of(client, POLLOUT, 20), 0);
    EQUAL(rrecv(server, received, total, MSG_WAITALL), 8192);
    EQUAL(events_of(client, POLLOUT, PATIENCE_MS), POLLOUT);

    /* The hang-up shows only when nothing is left to read. */
    EQUAL(rsend(client, sent, 1, 0), 1);
    OK(rclose(client) || rclose(listener));
#ifndef _WIN32
    EQUAL(events_of(server, POLLRDHUP, PATIENCE_MS), POLLRDHUP);
#endif
    EQUAL(rread(server, received, 9), 1);
    EQUAL(events_of(server, POLLIN, PATIENCE_MS), POLLIN | POLLHUP);
    FAILS(rwrite(server, sent, 1), -1, EPIPE);
    OK(rclose(server));

    client = rsocket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    EQUAL(rconnect(client, AT(name)), -1);
    if (errno != ECONNREFUSED) {
        HOLDS(errno == EINPROGRESS && events_of(client, POLLOUT, PATIENCE_MS) & POLLERR);
        EQUAL(number_of(client, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
    }
    OK(rfcntl(client, F_SETFL, 0));
    FAILS(rconnect(client, AT(name)), -1, ECONNREFUSED);
    OK(rclose(client));
}

static void write_to_socket(void *fd) { pause_for(20), EQUAL(send(*(int *)fd, "x", 1, 0), 1); }
static void write_to_rsocket(void *fd) { pause_for(20), EQUAL(rwrite(*(int *)fd, "x", 1), 1); }

/* Linux's own library has been seen to spin for ever here. */
SCENARIO(OURS, rpoll_and_rselect_wake_for_an_rsocket_and_for_an_ordinary_socket)
{
    struct pair pair = connected();
    struct thread writer;
    struct name name;
    int plain = plain_socket(&name);
    OK(connect(plain, AT(name)));
    for (int turn = 0; turn < 4; turn++) {
        struct pollfd entries[] = {{plain, POLLIN, 0}, {pair.server, POLLIN, 0}};
        int which = turn % 2;
        fd_set readable;
        EQUAL(rpoll(entries, 2, 5), 0);
        start_thread(&writer, which ? write_to_rsocket : write_to_socket, which ? &pair.client : &plain);
        if (turn < 2) {
            EQUAL(rpoll(entries, 2, -1), 1);
            HOLDS(entries[which].revents & POLLIN);
        } else {
            FD_ZERO(&readable);
            FD_SET(plain, &readable);
            FD_SET(pair.server, &readable);
            EQUAL(rselect(FD_SETSIZE, &readable, NULL, NULL, NULL), 1);
            HOLDS(FD_ISSET(entries[which].fd, &readable) && !FD_ISSET(entries[!which].fd, &readable));
        }
        EQUAL(which ? rread(pair.server, received, 9) : recv(plain, (char *)received, 9, 0), 1);
        join_thread(&writer);
    }
    OK(close(plain));
    close_both(pair);
}

SCENARIO(OURS, riowrite_reaches_mapped_memory_and_no_other)
{
    struct pair pair = connected();
    char byte;
    FAILS(riomap(pair.client, received, 8, PROT_WRITE, 0, 0), -1, ENOMEM);
    /* More than there are credits, as each mapping takes one. */
    for (int round = 0; round < 300; round++) {
        EQUAL(riomap(pair.server, received, 9, PROT_WRITE, 0, -1), (intptr_t)received);
        OK(riounmap(pair.server, received, 9));
    }
    EQUAL(riomap(pair.server, received + BULK / 2, BULK / 2, PROT_WRITE, 0, 1000 + BULK / 2), 1000 + BULK / 2);
    EQUAL(riomap(pair.server, received, BULK / 2, PROT_WRITE, 0, 1000), 1000);
    FAILS(riomap(pair.server, &byte, 1, PROT_WRITE, 0, 0), -1, ENOMEM);
    EQUAL(rwrite(pair.server, "m", 1) + rread(pair.client, &byte, 1), 2);
    FAILS(riowrite(pair.client, sent, 1, 999, 0), -1, EINVAL);
    EQUAL(riowrite(pair.client, sent, BULK, 1000, 0), BULK);
    EQUAL(rwrite(pair.client, "w", 1) + rread(pair.server, &byte, 1), 2);
    OK(memcmp(sent, received, BULK));

    OK(riounmap(pair.server, received, BULK / 2));
    FAILS(riounmap(pair.server, received, BULK / 2), -1, EINVAL);
    EQUAL(riowrite(pair.client, "late", 4, 1000, 0), 4);
    FAILS(rread(pair.client, &byte, 1), -1, ECONNRESET);
    OK(memcmp(sent, received, BULK));
    close_both(pair);
}

SCENARIO(OURS, options_are_kept_and_misuse_is_refused)
{
    struct pair pair = connected();
    struct name name = {.length = sizeof name.storage};
#ifdef _WIN32
    DWORD soon = 10;
#else
    struct timeval soon = {0, 10000};
#endif
    int fd = rsocket(AF_INET, SOCK_STREAM, 0), one = 1;
    set_number(fd, IPPROTO_TCP, TCP_NODELAY, 5);
    set_number(fd, SOL_RDMA, RDMA_SQSIZE, 1);
    EQUAL(number_of(fd, IPPROTO_TCP, TCP_NODELAY), 1);
    EQUAL(number_of(fd, SOL_RDMA, RDMA_SQSIZE), 16);
    EQUAL(number_of(fd, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
    FAILS(rsetsockopt(fd, SOL_SOCKET, SO_RCVBUF, &one, 2), -1, EINVAL);
    FAILS(rsetsockopt(fd, SOL_SOCKET, SO_DEBUG, &one, sizeof one), -1, EOPNOTSUPP);
    FAILS(rsetsockopt(pair.client, SOL_RDMA, RDMA_INLINE, &one, sizeof one), -1, EINVAL);
    FAILS(rread(fd, received, 1), -1, ENOTCONN);
    FAILS(raccept(fd, NULL, NULL), -1, EINVAL);
    FAILS(rgetpeername(fd, (struct sockaddr *)&name.storage, &name.length), -1, ENOTCONN);
    FAILS(rbind(fd, (struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET}, 8), -1, EINVAL);
    FAILS(rbind(fd, (struct sockaddr *)&(struct sockaddr_in6){.sin6_family = AF_INET6}, 28), -1, EAFNOSUPPORT);
    FAILS(rconnect(pair.client, (struct sockaddr *)&address, sizeof address), -1, EISCONN);
    FAILS(rsocket(AF_UNIX, SOCK_STREAM, 0), -1, EOPNOTSUPP);
    FAILS(rwrite(pair.client, NULL, 1), -1, EFAULT);
    OK(rclose(fd));
    FAILS(rclose(fd), -1, EBADF);
#ifndef _WIN32
    EQUAL(events_of(fd, POLLIN, 0), POLLNVAL);
#endif

    OK(rsetsockopt(pair.server, SOL_SOCKET, SO_RCVTIMEO, &soon, sizeof soon));
    FAILS(rread(pair.server, received, 1), -1, EAGAIN);
    OK(rsetsockopt(pair.client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    OK(rclose(pair.client));
    EQUAL(events_of(pair.server, POLLIN, PATIENCE_MS), POLLIN | POLLERR | POLLHUP);
    FAILS(rread(pair.server, received, 1), -1, ECONNRESET);
    EQUAL(rread(pair.server, received, 1), 0);
    OK(rclose(pair.server));
}

#ifndef _WIN32
static _Atomic int last_errno;
static void read_one(void *fd) { last_errno = rread(*(int *)fd, received, 1) == 1 ? 0 : errno; }
static void poll_one(void *fd) { last_errno = rpoll(&(struct pollfd){*(int *)fd, POLLIN, 0}, 1, -1) == 1 ? 0 : errno; }
static void ignore(int signal) { (void)signal; }

SCENARIO(OURS, a_signal_a_cancel_and_a_close_each_end_a_wait_for_an_rsocket)
{
    struct pair pair = connected();
    struct thread waiter;
    for (int turn = 0; turn < 3; turn++) {
        bool restarts = turn == 2;
        OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = turn ? SA_RESTART : 0}, NULL));
        start_thread(&waiter, turn == 1 ? poll_one : read_one, &pair.server);
        for (int count = 0; restarts ? count < 5 : !waiter.has_ended; count++)
            pause_for(5), pthread_kill(waiter.handle, SIGUSR1);
        EQUAL(rwrite(pair.client, sent, restarts), restarts);
        join_thread(&waiter);
        EQUAL(last_errno, restarts ? 0 : EINTR);
    }
    for (int turn = 0; turn < 2; turn++) {
        start_thread(&waiter, turn ? poll_one : read_one, &pair.server);
        pause_for(10);
        OK(pthread_cancel(waiter.handle));
        join_thread(&waiter);
        HOLDS(!waiter.has_ended);
    }
    /* This takes more credits than there are, so the socket must be served with no thread in a call. */
    for (int count = 0; count < 1000; count++)
        EQUAL(rwrite(pair.client, sent, 1), 1);
    EQUAL(rrecv(pair.server, received, 1000, MSG_WAITALL), 1000);

    last_errno = -1;
    start_thread(&waiter, read_one, &pair.server);
    pause_for(10);
    OK(rclose(pair.server));
    join_thread(&waiter);
    HOLDS(last_errno != -1);
    OK(rclose(pair.client));
}

SCENARIO(OURS, a_child_has_streams_of_its_own_and_its_exit_ends_only_those)
{
    struct pair pair = connected();
    struct name name;
    int listener = bound_socket(SOCK_STREAM, &name), fd = rsocket(address.ss_family, SOCK_STREAM, 0), status;
    OK(rlisten(listener, 1));
    pid_t child = fork();
    if (child == 0) {
        FAILS(rread(pair.server, received, 1), -1, EINVAL);
        OK(rclose(pair.client) || rclose(listener) || rconnect(fd, AT(name)));
        EQUAL(rwrite(fd, sent, 100000), 100000);
        exit(0);
    }
    int server = raccept(listener, NULL, NULL);
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
    EQUAL(rrecv(server, received, BULK, MSG_WAITALL), 100000);
    EQUAL(rread(server, received, 1), 0);
    EQUAL(rwrite(pair.client, sent, 1) + rread(pair.server, received, 1), 2);
    OK(rclose(server) || rclose(listener) || rclose(fd));
    close_both(pair);
}
#endif
