/* rsockets: the calls of sockets, over RDMA. The manual page rsocket(7) of rdma-core describes them. */
#ifndef WINVERBS_RSOCKET_H
#define WINVERBS_RSOCKET_H

#include <rdma/rdma_cma.h>

#ifdef _WIN32
/* What Winsock lacks. An rsocket is an int, and errors are in errno, as on Linux. */
enum { SHUT_RD = SD_RECEIVE, SHUT_WR = SD_SEND, SHUT_RDWR = SD_BOTH };
enum { F_GETFD = 1, F_SETFD = 2, F_GETFL = 3, F_SETFL = 4, FD_CLOEXEC = 1, O_NONBLOCK = 0x800 };
enum { SOCK_NONBLOCK = 0x800, SOCK_CLOEXEC = 0x80000, MSG_DONTWAIT = 0x40, PROT_NONE = 0, PROT_WRITE = 2 };
#ifndef MSG_TRUNC
#define MSG_TRUNC 0x100
#endif
struct iovec { void *iov_base; size_t iov_len; };
struct msghdr {
    void *msg_name;
    socklen_t msg_namelen;
    struct iovec *msg_iov;
    size_t msg_iovlen;
    void *msg_control;
    size_t msg_controllen;
    int msg_flags;
};
typedef unsigned long nfds_t;
/* Its off_t has 32 bits. */
typedef int64_t rsocket_off_t;
typedef intptr_t rsocket_ssize_t;
#else
#include <poll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/uio.h>

typedef off_t rsocket_off_t;
typedef ssize_t rsocket_ssize_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define SOL_RDMA 0x10000
enum { RDMA_SQSIZE = 0, RDMA_RQSIZE = 1, RDMA_INLINE = 2, RDMA_IOMAPSIZE = 3, RDMA_ROUTE = 4 };

int rsocket(int family, int kind, int protocol);
int rbind(int fd, const struct sockaddr *local, socklen_t length);
int rlisten(int fd, int backlog);
int raccept(int fd, struct sockaddr *peer, socklen_t *length);
int rconnect(int fd, const struct sockaddr *peer, socklen_t length);
int rgetsockname(int fd, struct sockaddr *local, socklen_t *length);
int rgetpeername(int fd, struct sockaddr *peer, socklen_t *length);
int rshutdown(int fd, int how);
int rclose(int fd);

rsocket_ssize_t rread(int fd, void *into, size_t size);
rsocket_ssize_t rreadv(int fd, const struct iovec *pieces, int count);
rsocket_ssize_t rrecv(int fd, void *into, size_t size, int flags);
rsocket_ssize_t rrecvfrom(int fd, void *into, size_t size, int flags, struct sockaddr *peer, socklen_t *length);
rsocket_ssize_t rrecvmsg(int fd, struct msghdr *message, int flags);

rsocket_ssize_t rwrite(int fd, const void *from, size_t size);
rsocket_ssize_t rwritev(int fd, const struct iovec *pieces, int count);
rsocket_ssize_t rsend(int fd, const void *from, size_t size, int flags);
rsocket_ssize_t rsendto(int fd, const void *from, size_t size, int flags, const struct sockaddr *peer, socklen_t length);
rsocket_ssize_t rsendmsg(int fd, const struct msghdr *message, int flags);

/* These take ordinary descriptors too, and on Windows ordinary sockets. */
int rpoll(struct pollfd *entries, nfds_t count, int milliseconds);
int rselect(int limit, fd_set *readable, fd_set *writable, fd_set *exceptional, struct timeval *timeout);

int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length);
int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length);
int rfcntl(int fd, int command, ...);

/* With PROT_WRITE, the peer's riowrite() reaches the memory. An offset of -1 stands for its address. */
rsocket_off_t riomap(int fd, void *memory, size_t size, int protection, int flags, rsocket_off_t offset);
int riounmap(int fd, void *memory, size_t size);
size_t riowrite(int fd, const void *from, size_t size, rsocket_off_t offset, int flags);

#ifdef __cplusplus
}
#endif

#endif
