/* Moves a file by RDMA reads, on any libibverbs and on Linux or Windows.
 *
 *   move-file receive ADDRESS PORT FILE
 *   move-file send ADDRESS PORT FILE
 */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include <rdma/rdma_verbs.h>

enum { CHUNK = 1 << 18 };

/* The request's private data. Both ends are little-endian. */
struct offer {
    uint64_t address;
    uint32_t key, length;
};

static void check(bool has_succeeded, const char *action)
{
    if (!has_succeeded) {
        perror(action);
        exit(1);
    }
}

static void *allocate(uint32_t length)
{
#ifdef _WIN32
    /* Under Wine the driver can reach only a section. */
    HANDLE section = CreateFileMappingA(INVALID_HANDLE_VALUE, NULL, PAGE_READWRITE, 0, length, NULL);
    return MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, 0);
#else
    return malloc(length);
#endif
}

static void complete(int (*wait)(struct rdma_cm_id *, struct ibv_wc *), struct rdma_cm_id *id)
{
    struct ibv_wc completion;
    check(wait(id, &completion) == 1, "wait for a completion");
    check(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
}

/* Wine may keep the socket of a program that leaves this to its exit, and so shut the next one out. */
static void part(struct rdma_cm_id *id, struct ibv_mr *region)
{
    rdma_disconnect(id);
    rdma_dereg_mr(region);
    rdma_destroy_ep(id);
}

static void receive_file(struct rdma_cm_id *listener, FILE *file)
{
    struct rdma_cm_id *id;
    struct offer offer;
    char *chunk = allocate(CHUNK);

    check(!rdma_listen(listener, 1), "listen");
    puts("listening");
    fflush(stdout);
    check(!rdma_get_request(listener, &id), "wait for the sender");
    memcpy(&offer, id->event->param.conn.private_data, sizeof offer);
    struct ibv_mr *region = rdma_reg_msgs(id, chunk, CHUNK);
    check(region && !rdma_accept(id, NULL), "accept");
    for (uint32_t done = 0, length; done < offer.length; done += length) {
        length = offer.length - done < CHUNK ? offer.length - done : CHUNK;
        check(!rdma_post_read(id, NULL, chunk, length, region, 0, offer.address + done, offer.key), "post a read");
        complete(rdma_get_send_comp, id);
        check(fwrite(chunk, 1, length, file) == length, "write the file");
    }
    check(!fclose(file) && !rdma_post_send(id, NULL, chunk, 1, region, 0), "say that it is done");
    complete(rdma_get_send_comp, id);
    part(id, region);
    rdma_destroy_ep(listener);
}

static void send_file(struct rdma_cm_id *id, FILE *file)
{
    check(!fseek(file, 0, SEEK_END), "measure the file");
    uint32_t length = ftell(file);
    char *bytes = allocate(length + 1);
    rewind(file);
    check(bytes && fread(bytes, 1, length, file) == length, "read the file");
    struct ibv_mr *region = rdma_reg_read(id, bytes, length + 1);
    check(region && !rdma_post_recv(id, NULL, bytes + length, 1, region), "register the file");

    struct offer offer = {(uintptr_t)bytes, region->rkey, length};
    struct rdma_conn_param terms = {.private_data = &offer, .private_data_len = sizeof offer,
                                    .responder_resources = 1, .initiator_depth = 1, .retry_count = 7};
    check(!rdma_connect(id, &terms), "connect");
    complete(rdma_get_recv_comp, id);
    part(id, region);
}

int main(int count, char **words)
{
    check(count == 5, "usage: move-file send|receive ADDRESS PORT FILE");
    bool is_sender = !strcmp(words[1], "send");
    struct rdma_addrinfo hints = {.ai_flags = is_sender ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr queues = {.cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    FILE *file = fopen(words[4], is_sender ? "rb" : "wb");

    check(file, words[4]);
    check(!rdma_getaddrinfo(words[2], words[3], &hints, &address), "look the address up");
    check(!rdma_create_ep(&id, address, NULL, &queues), "create an endpoint");
    (is_sender ? send_file : receive_file)(id, file);
    return 0;
}
