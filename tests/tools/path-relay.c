/* A long or faulty path, for kernels without netem: passes frames between two TAP devices that it makes.
 *
 *   path-relay NAME NAME ROUND_TRIP_MICROSECONDS LOST_PERCENT SWAPPED_PERCENT
 *
 * Each direction gets half of the round trip, and loses that share of its frames. A frame that is
 * swapped leaves behind the next one, or alone if none follows soon. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { FRAMES = 1 << 14, FRAME_BYTES = 1536, AT_ONCE = 64 };
/* In nanoseconds. Waking for each frame would take the processor that the two ends need. */
enum { TICK = 50000, LONGEST_SWAP = 1000000 };

struct frame {
	int64_t due;
	ssize_t length;
	bool is_swapped;
	char bytes[FRAME_BYTES];
};

struct direction {
	int from, to;
	unsigned first, end;
	struct frame frames[FRAMES];
};

static struct direction directions[2];
static int64_t delay;
static double lost, swapped;

static int64_t now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int make_tap(const char *name)
{
	struct ifreq request = { .ifr_flags = IFF_TAP | IFF_NO_PI };
	int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
	snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
	if (tap < 0 || ioctl(tap, TUNSETIFF, &request) < 0)
		err(1, "make the TAP device %s", name);
	return tap;
}

/* Tells whether more may be waiting. */
static bool take(struct direction *way)
{
	int64_t due = now() + delay;
	for (int count = 0; count < AT_ONCE && way->end - way->first < FRAMES; count++) {
		struct frame *frame = &way->frames[way->end % FRAMES];
		if ((frame->length = read(way->from, frame->bytes, FRAME_BYTES)) <= 0)
			return false;
		frame->due = due;
		frame->is_swapped = drand48() < swapped;
		way->end += drand48() >= lost;
	}
	return true;
}

static void give(struct direction *way, unsigned index)
{
	struct frame *frame = &way->frames[index % FRAMES];
	/* What a device that is down refuses is lost. */
	ssize_t written = write(way->to, frame->bytes, frame->length);
	(void)written;
}

/* Returns when the next frame is due. */
static int64_t release(struct direction *way)
{
	int64_t time = now();
	for (int count = 0; way->first != way->end; count++) {
		struct frame *frame = &way->frames[way->first % FRAMES];
		struct frame *next = &way->frames[(way->first + 1) % FRAMES];
		bool is_overtaken = frame->is_swapped && way->first + 1 != way->end &&
				    next->due < frame->due + LONGEST_SWAP;
		int64_t due = is_overtaken ? next->due : frame->due + frame->is_swapped * LONGEST_SWAP;
		if (due > time || count == AT_ONCE)
			return due;
		if (is_overtaken)
			give(way, way->first + 1);
		give(way, way->first);
		way->first += 1 + is_overtaken;
	}
	return INT64_MAX;
}

int main(int count, char **arguments)
{
	if (count != 6)
		errx(2, "usage: path-relay NAME NAME ROUND_TRIP_MICROSECONDS LOST_PERCENT SWAPPED_PERCENT");
	directions[0].from = directions[1].to = make_tap(arguments[1]);
	directions[1].from = directions[0].to = make_tap(arguments[2]);
	delay = atoll(arguments[3]) * 1000 / 2;
	lost = atof(arguments[4]) / 100;
	swapped = atof(arguments[5]) / 100;
	prctl(PR_SET_TIMERSLACK, 1);
	for (;;) {
		struct pollfd taps[] = { { directions[0].from, POLLIN, 0 }, { directions[1].from, POLLIN, 0 } };
		bool is_busy = false;
		int64_t due = INT64_MAX;
		for (int way = 0; way < 2; way++) {
			is_busy |= take(&directions[way]);
			int64_t next = release(&directions[way]);
			due = next < due ? next : due;
		}
		int64_t wait = due - now();
		if (is_busy || wait <= 0)
			continue;
		if (wait < 2 * TICK) {
			nanosleep(&(struct timespec){ .tv_nsec = TICK }, NULL);
			continue;
		}
		struct timespec timeout = { wait / 1000000000, wait % 1000000000 };
		ppoll(taps, 2, due == INT64_MAX ? NULL : &timeout, NULL);
	}
}
