/* Datagram rsockets. Linux's own fail on Soft-RoCE. */
#include "rsockets.h"

/* The next datagram must be this one. */
static void expect_from(int fd, const struct name *sender, const char *text)
{
    char bytes[16];
    struct name found = {.length = sizeof found.storage};
    EQUAL(events_of(fd, POLLIN, PATIENCE_MS), POLLIN);
    EQUAL(rrecvfrom(fd, bytes, sizeof bytes, 0, (struct sockaddr *)&found.storage, &found.length), strlen(text));
    OK(memcmp(bytes, text, strlen(text)));
    EQUAL(found.length, sender->length);
    OK(memcmp(&found.storage, &sender->storage, found.length));
}

/* Takes all that has come to an ordinary socket. */
static long udp_datagrams_with_a_tag(int fd)
{
    char bytes[64];
    long count = 0;
    while (events_of(fd, POLLIN, count ? 50 : PATIENCE_MS))
        count += recv(fd, bytes, sizeof bytes, 0) >= 16 && !memcmp(bytes, "UUUU", 4);
    return count;
}

SCENARIO(OURS, datagrams_keep_their_bounds_and_name_their_sender)
{
    struct name a, b;
    int one = bound_socket(SOCK_DGRAM, &a), other = bound_socket(SOCK_DGRAM, &b);
    char bytes[3000] = "long";
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, 2}, .msg_iovlen = 1};
    FAILS(rrecv(one, bytes, 1, MSG_DONTWAIT), -1, EAGAIN);
    FAILS(rsend(one, bytes, 1, 0), -1, EDESTADDRREQ);
    FAILS(rsendto(one, bytes, sizeof bytes, 0, AT(b)), -1, EMSGSIZE);
    /* More than either queue holds. */
    for (int round = 0; round < 300; round++) {
        EQUAL(rsendto(one, "ping", 4, 0, AT(b)), 4);
        expect_from(other, &a, "ping");
        EQUAL(rsendto(other, "", 0, 0, AT(a)), 0);
        expect_from(one, &b, "");
    }
    EQUAL(rsendto(one, bytes, 2020, 0, AT(b)), 2020);
    EQUAL(rrecv(other, bytes, sizeof bytes, MSG_PEEK), 2020);
    EQUAL(rrecvmsg(other, &message, 0), 2);
    EQUAL(message.msg_flags, MSG_TRUNC);
    EQUAL(events_of(other, POLLIN | POLLOUT, 0), POLLOUT);
    OK(rclose(one) || rclose(other));

    /* The port is free at once. */
    one = rsocket(address.ss_family, SOCK_DGRAM, 0);
    OK(rbind(one, AT(a)) || rclose(one));
}

SCENARIO(OURS, a_connected_datagram_socket_hears_only_its_peer_and_of_a_closed_port)
{
    struct name a, b, c;
    int one = bound_socket(SOCK_DGRAM, &a), peer = bound_socket(SOCK_DGRAM, &b), stranger = bound_socket(SOCK_DGRAM, &c);
    /* The stranger learns of its queue pair, and so gets past the UDP socket's own filter. */
    EQUAL(rsendto(one, "hello", 5, 0, AT(c)), 5);
    expect_from(stranger, &a, "hello");
    OK(rconnect(one, AT(b)));
    EQUAL(rsendto(stranger, "unasked", 7, 0, AT(a)), 7);
    EQUAL(rwrite(one, "question", 8), 8);
    expect_from(peer, &a, "question");
    EQUAL(rsendto(peer, "answer", 6, 0, AT(a)), 6);
    expect_from(one, &b, "answer");
    EQUAL(events_of(one, POLLIN, 20), 0);
    OK(rclose(one) || rclose(peer) || rclose(stranger));

    /* Wine hides the error from a socket. */
#ifndef _WIN32
    one = rsocket(address.ss_family, SOCK_DGRAM, 0);
    OK(rconnect(one, AT(b)));
    EQUAL(rwrite(one, "anybody", 7), 7);
    FAILS(rread(one, &c, 1), -1, ECONNREFUSED);
    OK(rclose(one));
#endif
}

SCENARIO(OURS, datagrams_leave_udp_once_the_peer_has_named_its_queue_pair)
{
    struct name a, b;
    int one = bound_socket(SOCK_DGRAM, &a), plain = plain_socket(&b);
    bool is_ipv4 = address.ss_family == AF_INET;
    uint8_t hello[32] = {'U', 'U', 'U', 'U', is_ipv4 ? 4 : 6, 0, is_ipv4 ? 16 : 28, 0, 0, 0, 0, 9};
    EQUAL(rsendto(one, "a", 1, 0, AT(b)) + rsendto(one, "b", 1, 0, AT(b)), 2);
    EQUAL(udp_datagrams_with_a_tag(plain), 2);

    EQUAL(sendto(plain, "no header", 9, 0, AT(a)), 9);
    hello[hello[6]] = 'x';
    EQUAL(sendto(plain, (char *)hello, hello[6] + 1, 0, AT(a)), hello[6] + 1);
    expect_from(one, &b, "x");
    EQUAL(rsendto(one, "c", 1, 0, AT(b)) + rsendto(one, "d", 1, 0, AT(b)), 2);
    /* Only the answer. */
    EQUAL(udp_datagrams_with_a_tag(plain), 1);
    OK(rclose(one) || close(plain));
}
