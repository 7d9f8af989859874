/* A message over RDMA, in a source that builds on Linux and on Windows.
 *
 *   hello PORT               waits for one message, and prints it
 *   hello PORT HOST TEXT     sends one
 */
#include <stdio.h>
#include <stdlib.h>

#include <rdma/rdma_verbs.h>

static void check(int has_failed, const char *action)
{
    if (has_failed) {
        perror(action);
        exit(1);
    }
}

static void check_completion(int count, const struct ibv_wc *completion)
{
    check(count != 1, "wait for a completion");
    if (completion->status != IBV_WC_SUCCESS) {
        fprintf(stderr, "%s\n", ibv_wc_status_str(completion->status));
        exit(1);
    }
}

static struct rdma_cm_id *create_endpoint(const char *host, const char *port)
{
    struct rdma_addrinfo hints = {.ai_flags = host ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr queues = {.cap = {1, 1, 1, 1, 256}, .sq_sig_all = 1};
    struct rdma_cm_id *id;

    if (rdma_getaddrinfo(host ? host : "0.0.0.0", port, &hints, &address)) {
        fprintf(stderr, "there is no such host or port\n");
        exit(1);
    }
    check(rdma_create_ep(&id, address, NULL, &queues), "create an endpoint");
    rdma_freeaddrinfo(address);
    return id;
}

static void receive_one(const char *port)
{
    struct rdma_cm_id *listener = create_endpoint(NULL, port), *id;
    struct ibv_wc completion;
    char text[256];

    check(rdma_listen(listener, 1), "listen");
    printf("listening on port %d\n", ntohs(rdma_get_src_port(listener)));
    fflush(stdout);
    check(rdma_get_request(listener, &id), "wait for a client");

    struct ibv_mr *region = rdma_reg_msgs(id, text, sizeof text);
    check(!region, "register memory");
    check(rdma_post_recv(id, NULL, text, sizeof text, region), "post a receive");
    check(rdma_accept(id, NULL), "accept");
    check_completion(rdma_get_recv_comp(id, &completion), &completion);
    printf("%.*s\n", (int)completion.byte_len, text);

    rdma_disconnect(id);
    rdma_dereg_mr(region);
    rdma_destroy_ep(id);
    rdma_destroy_ep(listener);
}

static void send_one(const char *port, const char *host, char *text)
{
    struct rdma_cm_id *id = create_endpoint(host, port);
    struct ibv_wc completion;

    check(rdma_connect(id, NULL), "connect");
    check(rdma_post_send(id, NULL, text, strlen(text), NULL, IBV_SEND_INLINE), "post a send");
    check_completion(rdma_get_send_comp(id, &completion), &completion);

    rdma_disconnect(id);
    rdma_destroy_ep(id);
}

int main(int count, char **words)
{
    if (count == 2)
        receive_one(words[1]);
    else if (count == 4)
        send_one(words[1], words[2], words[3]);
    else
        return fprintf(stderr, "usage: hello PORT [HOST TEXT]\n"), 2;
    return 0;
}
