/* Preloaded, this gives a program the socket buffers of a Linux whose limits are the long-standing
 * default. The real limits belong to the whole machine, so a test must not change them. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int socket, int level, int name, const void *value, socklen_t length)
{
	static const int most = 212992;
	int is_buffer = level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF);

	if (is_buffer && length == sizeof most && *(const int *)value > most)
		value = &most;
	return (int)syscall(SYS_setsockopt, socket, level, name, value, length);
}
