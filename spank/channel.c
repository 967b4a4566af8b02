/* Sockets to a worker. A message is one line of text, and may carry one descriptor. */
#include "plugin.h"

#include <poll.h>
#include <time.h>

int open_channel(int ends[2])
{
	return socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
}

static int64_t now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/*
 * All waits for a socket go through here. If a poll() of 250 ms has taken a second, Slurm had suspended this
 * process, and that time does not count.
 */
bool wait_for(int fd, short events, int *ms_left)
{
	struct pollfd wanted = {.fd = fd, .events = events};
	int ready = 0;

	while (ready <= 0 && *ms_left > 0) {
		int64_t began = now_us(), ms;

		ready = poll(&wanted, 1, *ms_left < 250 ? *ms_left : 250);
		ms = (now_us() - began) / 1000;
		*ms_left -= ms < 1000 ? ms : 0;
	}
	return ready > 0;
}

bool send_line(int to, const char *line, int fd, int *ms_left)
{
	struct { struct cmsghdr head; int fd; } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, fd};
	struct iovec text = {(char *)line, strlen(line)};
	struct msghdr message = {.msg_iov = &text, .msg_iovlen = 1, .msg_control = &rights};

	message.msg_controllen = fd < 0 ? 0 : sizeof(rights);
	while (sendmsg(to, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
		if (errno != EAGAIN || !wait_for(to, POLLOUT, ms_left))
			return false;
	return true;
}

/* Never waits. Without fd, a descriptor that came with the line is closed. */
ssize_t receive_line(int from, char line[MAX_LINE], int *fd, int flags)
{
	struct { struct cmsghdr head; int fd; } rights = {.fd = -1};
	struct iovec text = {line, MAX_LINE - 1};
	struct msghdr message = {.msg_iov = &text, .msg_iovlen = 1, .msg_control = &rights};
	ssize_t got;

	message.msg_controllen = fd ? sizeof(rights) : 0;
	/* A worker that left something unread causes one ECONNRESET, ahead of its last lines. */
	while ((got = recvmsg(from, &message, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC)) < 0 && errno == ECONNRESET)
		;
	line[got < 0 ? 0 : got] = '\0';
	if (fd)
		*fd = rights.fd;
	return got;
}
