/* What plain sockets reach on this machine's loopback: the ceiling for RDMA carried over UDP.
 *
 *   cc -O2 -o socket-limit socket-limit.c && ./socket-limit [NAME...]
 *
 * Prints one "name value unit" line per figure. Each figure uses two processes, most of which
 * spin, so run it on an otherwise idle machine. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PACKET = 4096 + 16, SEGMENTS = 15, WINDOW = 1 << 20 };
static const double SECONDS = 0.4;
static char buffer[1 << 20];

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec * 1e-9;
}

static long must(long result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
	return result;
}

static void set_option(int fd, int level, int name, int value)
{
	must(setsockopt(fd, level, name, &value, sizeof value), "setsockopt");
}

static int bound(int type, struct sockaddr_in *address)
{
	socklen_t length = sizeof *address;
	int fd = must(socket(AF_INET, type, 0), "socket");
	*address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	must(bind(fd, (void *)address, length), "bind");
	must(getsockname(fd, (void *)address, &length), "getsockname");
	return fd;
}

/* Spins until a datagram arrives; gives up after two seconds so that a lost one cannot hang the run. */
static long spin_receive(int fd)
{
	double deadline = now() + 2;
	long length;
	while ((length = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT)) < 0)
		if (now() > deadline)
			must(-1, "no reply");
	return length;
}

static long blocking_receive(int fd)
{
	return must(recv(fd, buffer, sizeof buffer, 0), "no reply");
}

static void send_to(int fd, const struct sockaddr_in *to, size_t length)
{
	must(sendto(fd, buffer, length, 0, (const void *)to, sizeof *to), "sendto");
}

/* Forks, and pins the two to different processors: spinners that share one would measure the scheduler. */
static pid_t fork_apart(void)
{
	static cpu_set_t allowed;
	if (!CPU_COUNT(&allowed))
		must(sched_getaffinity(0, sizeof allowed, &allowed), "sched_getaffinity");
	pid_t child = must(fork(), "fork");
	for (int cpu = 0, skip = !child; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, &allowed) || skip--)
			continue;
		cpu_set_t own;
		CPU_ZERO(&own);
		CPU_SET(cpu, &own);
		must(sched_setaffinity(0, sizeof own, &own), "sched_setaffinity");
		break;
	}
	return child;
}

static void stop(pid_t child)
{
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

static void udp_latency(const char *name, long (*receive)(int))
{
	struct sockaddr_in here, there;
	int near = bound(SOCK_DGRAM, &here), far = bound(SOCK_DGRAM, &there);
	struct timeval patience = { .tv_sec = 2 };
	must(setsockopt(near, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience), "setsockopt");
	pid_t child = fork_apart();
	while (!child)
		send_to(far, &here, receive(far));

	long trips = 0;
	double start = now();
	for (; now() - start < SECONDS; trips++) {
		send_to(near, &there, 24);
		receive(near);
	}
	printf("%s %.2f us\n", name, (now() - start) / trips / 2 * 1e6);
	stop(child);
}

/* The receiver acknowledges every quarter window, so nothing is dropped and only delivered bytes count. */
static void udp_bandwidth(const char *name, int segments)
{
	struct sockaddr_in here, there;
	int near = bound(SOCK_DGRAM, &here), far = bound(SOCK_DGRAM, &there);
	long burst = (long)segments * PACKET, credit = WINDOW / 4 / burst * burst;
	set_option(far, SOL_SOCKET, SO_RCVBUF, 4 * WINDOW);
	if (segments > 1) {
		set_option(near, SOL_UDP, UDP_SEGMENT, PACKET);
		set_option(far, SOL_UDP, UDP_GRO, 1);
	}
	pid_t child = fork_apart();
	while (!child) {
		for (long got = 0; got < credit;)
			got += spin_receive(far);
		send_to(far, &here, 1);
	}

	long sent = 0, acknowledged = 0;
	double start = now();
	while (now() - start < SECONDS) {
		for (; sent - acknowledged + burst <= WINDOW; sent += burst)
			send_to(near, &there, burst);
		spin_receive(near);
		acknowledged += credit;
	}
	printf("%s %.0f MB/s\n", name, acknowledged / (now() - start) / 1e6);
	stop(child);
}

static void tcp_bandwidth(void)
{
	struct sockaddr_in there;
	int listener = bound(SOCK_STREAM, &there);
	must(listen(listener, 1), "listen");
	pid_t child = fork_apart();
	if (!child) {
		int fd = must(accept(listener, NULL, NULL), "accept");
		while (recv(fd, buffer, sizeof buffer, 0) > 0)
			;
		_exit(0);
	}

	int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
	must(connect(fd, (void *)&there, sizeof there), "connect");
	long sent = 0;
	double start = now();
	while (now() - start < SECONDS)
		sent += must(send(fd, buffer, sizeof buffer, 0), "send");
	printf("tcp_stream %.0f MB/s\n", sent / (now() - start) / 1e6);
	stop(child);
}

/* Connect, one byte from the server, close: the socket counterpart of an RDMA connection's life. */
static void tcp_connections(void)
{
	struct sockaddr_in there;
	int listener = bound(SOCK_STREAM, &there);
	must(listen(listener, 128), "listen");
	pid_t child = fork_apart();
	while (!child) {
		int fd = must(accept(listener, NULL, NULL), "accept");
		send(fd, buffer, 1, MSG_NOSIGNAL);
		close(fd);
	}

	long connections = 0;
	double start = now();
	for (; now() - start < SECONDS && connections < 20000; connections++) {
		int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
		must(connect(fd, (void *)&there, sizeof there), "connect");
		spin_receive(fd);
		close(fd);
	}
	printf("tcp_connect %.0f per_s\n", connections / (now() - start));
	stop(child);
}

static int is_asked_for(const char *name, char **names)
{
	if (!*names)
		return 1;
	while (*names && strcmp(*names, name))
		names++;
	return *names != NULL;
}

int main(int count, char **arguments)
{
	char **names = arguments + (count > 0);
	setvbuf(stdout, NULL, _IONBF, 0);
	if (is_asked_for("udp_one_way", names))
		udp_latency("udp_one_way", spin_receive);
	if (is_asked_for("udp_blocking_one_way", names))
		udp_latency("udp_blocking_one_way", blocking_receive);
	if (is_asked_for("udp_single", names))
		udp_bandwidth("udp_single", 1);
	if (is_asked_for("udp_segmented", names))
		udp_bandwidth("udp_segmented", SEGMENTS);
	if (is_asked_for("tcp_stream", names))
		tcp_bandwidth();
	if (is_asked_for("tcp_connect", names))
		tcp_connections();
}
