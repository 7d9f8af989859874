/* What the scenarios of rsockets share. */
#ifndef RSOCKETS_H
#define RSOCKETS_H
#include "harness.h"

#include <rdma/rsocket.h>

#ifdef _WIN32
#define close closesocket
#else
#include <fcntl.h>
#include <netinet/tcp.h>
#include <unistd.h>
#endif

struct name {
    struct sockaddr_storage storage;
    socklen_t length;
};
#define AT(name) (struct sockaddr *)&(name).storage, (name).length

/* On a free port of the run's address. */
int bound_socket(int kind, struct name *name);
/* An ordinary UDP socket. */
int plain_socket(struct name *name);
int events_of(int fd, int events, int milliseconds);
void set_number(int fd, int level, int option, int value);
int number_of(int fd, int level, int option);

#endif
