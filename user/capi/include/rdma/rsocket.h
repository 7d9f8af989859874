/* rsockets: the calls of sockets, over RDMA. The manual page rsocket(7) of rdma-core describes them. */
#ifndef WINVERBS_RSOCKET_H
#define WINVERBS_RSOCKET_H

#ifdef _WIN32
#error "WinVerbs has rsockets for C only on Linux"
#endif

#include <poll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/uio.h>

#include <rdma/rdma_cma.h>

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

ssize_t rread(int fd, void *into, size_t size);
ssize_t rreadv(int fd, const struct iovec *pieces, int count);
ssize_t rrecv(int fd, void *into, size_t size, int flags);
ssize_t rrecvfrom(int fd, void *into, size_t size, int flags, struct sockaddr *peer, socklen_t *length);
ssize_t rrecvmsg(int fd, struct msghdr *message, int flags);

ssize_t rwrite(int fd, const void *from, size_t size);
ssize_t rwritev(int fd, const struct iovec *pieces, int count);
ssize_t rsend(int fd, const void *from, size_t size, int flags);
ssize_t rsendto(int fd, const void *from, size_t size, int flags, const struct sockaddr *peer, socklen_t length);
ssize_t rsendmsg(int fd, const struct msghdr *message, int flags);

/* These take ordinary descriptors too. */
int rpoll(struct pollfd *entries, nfds_t count, int milliseconds);
int rselect(int limit, fd_set *readable, fd_set *writable, fd_set *exceptional, struct timeval *timeout);

int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length);
int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length);
int rfcntl(int fd, int command, ...);

/* With PROT_WRITE, the peer's riowrite() reaches the memory. An offset of -1 stands for its address. */
off_t riomap(int fd, void *memory, size_t size, int protection, int flags, off_t offset);
int riounmap(int fd, void *memory, size_t size);
size_t riowrite(int fd, const void *from, size_t size, off_t offset, int flags);

#ifdef __cplusplus
}
#endif

#endif
