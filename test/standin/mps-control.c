/*
 * A stand-in for nvidia-cuda-mps-control, with the real one's habits: it keeps the
 * descriptors and the blocked signals that it inherits, and cleans up after nothing.
 * /driver/mps may hold a fault: "fail" or "hang" at the start, "stay" when told to quit, or "tire" after 50 clients.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "mps.h"

enum { MAX_PEERS = 256, CLIENTS_PER_GPU = 48 };

static struct pollfd peers[MAX_PEERS];
static pid_t clients[MAX_PEERS], server;
static char server_gpus[2048];
static int client_limit, clients_so_far;
static bool quitting;
static time_t quit_by;

static bool has_fault(const char *name)
{
	FILE *file = fopen("/driver/mps", "re");
	char fault[16];
	bool has = file && fscanf(file, "%15s", fault) == 1 && !strcmp(fault, name);

	if (file)
		fclose(file);
	return has;
}

static int send_input(void)
{
	char line[256], answer[4096];
	int daemon = connect_to_daemon();

	if (daemon < 0) {
		fprintf(stderr, "Cannot find MPS control daemon process\n");
		return 1;
	}
	while (fgets(line, sizeof(line), stdin) && dprintf(daemon, "%s", line) > 0) {
		ssize_t got = read(daemon, answer, sizeof(answer));

		if (got > 1)
			printf("%.*s", (int)got - 1, answer + 1);
	}
	return 0;
}

static int listen_at(const char *name, mode_t mode)
{
	struct sockaddr_un address = address_of(name);
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	unlink(address.sun_path);
	if (bind(fd, (struct sockaddr *)&address, sizeof(address)) || chmod(address.sun_path, mode) || listen(fd, MAX_PEERS))
		exit(1);
	return fd;
}

static void set_up(void)
{
	struct flock lock = {.l_type = F_WRLCK};
	char log[256];

	if (has_fault("fail")) {
		dprintf(open_log("control.log"), "%5000s\nFailed to initialize\n", "probing");
		fprintf(stderr, "no CUDA-capable device is detected\n");
		exit(1);
	}
	while (has_fault("hang"))
		usleep(20000);
	usleep(4000); /* the real one takes 4 to 60 ms */
	if (strlen(pipe_directory()) > 87)
		exit(1);
	umask(0);
	mkdir(pipe_directory(), 0777);
	if (fcntl(open(address_of("control_lock").sun_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666), F_SETLK, &lock)) {
		fprintf(stderr, "An instance of this daemon is already running\n");
		exit(1);
	}
	mkfifo(address_of("log").sun_path, 0666);
	snprintf(log, sizeof(log), "%s/nvidia-cuda-mps-control.pid", pipe_directory());
	dprintf(open(log, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), "%d\n", getpid());
	dprintf(open_log("control.log"), "started\n");
	listen_at("control_privileged", 0700);
	for (int i = 0; i < MAX_PEERS; i++)
		peers[i] = (struct pollfd){.fd = i ? -1 : listen_at("control", 0666), .events = POLLIN};
}

/* At the first client, from PATH, and in our process group. */
static void start_server(void)
{
	int ready[2];

	if (server || pipe2(ready, O_CLOEXEC))
		return;
	if (!(server = fork())) {
		dup2(ready[1], STDOUT_FILENO);
		execlp("nvidia-cuda-mps-server", "nvidia-cuda-mps-server", NULL);
		_exit(1);
	}
	close(ready[1]);
	if (read(ready[0], server_gpus, sizeof(server_gpus) - 1) <= 0) {
		waitpid(server, NULL, 0);
		server = 0;
	}
	close(ready[0]);
	client_limit = 0;
	for (const char *gpu = server_gpus; gpu; gpu = strchr(gpu + 1, ','))
		client_limit += CLIENTS_PER_GPU;
}

static int client_count(void)
{
	int count = 0;

	for (int i = 0; i < MAX_PEERS; i++)
		count += clients[i] != 0;
	return count;
}

/* Other variables of the family change the real one's protocol. */
static bool speaks_another_protocol(void)
{
	for (char **entry = environ; *entry; entry++)
		if (!strncmp(*entry, "CUDA_MPS_", 9) && !strstr(*entry, "_DIRECTORY="))
			return true;
	return false;
}

static void admit(int peer)
{
	struct ucred who;
	socklen_t size = sizeof(who);

	start_server();
	if (!server || speaks_another_protocol() || (++clients_so_far > 50 && has_fault("tire"))) {
		dprintf(peers[peer].fd, "%d", MPS_CONNECTION_FAILED);
	} else if (client_count() >= client_limit) {
		dprintf(peers[peer].fd, "%d", MPS_MAX_CLIENTS_REACHED);
	} else if (!getsockopt(peers[peer].fd, SOL_SOCKET, SO_PEERCRED, &who, &size)) {
		clients[peer] = who.pid;
		dprintf(peers[peer].fd, "0 %d %s", server, server_gpus);
	}
}

static void serve(int peer)
{
	char line[256] = "", answer[4096] = ">";
	int number;

	if (read(peers[peer].fd, line, sizeof(line) - 1) <= 0) {
		close(peers[peer].fd);
		peers[peer].fd = -1;
		clients[peer] = 0;
		return;
	}
	if (!strcmp(line, "client\n")) {
		admit(peer);
		return;
	}
	if (!strncmp(line, "quit", 4)) { /* its sender waits until we have gone */
		quitting = !has_fault("stay");
		quit_by = sscanf(line, "quit -t %d", &number) == 1 ? time(NULL) + number + 1 : 0;
		return;
	}
	if (!strcmp(line, "get_server_list\n") && server)
		sprintf(answer + 1, "%d\n", server);
	for (int i = 0; sscanf(line, "get_client_list %d", &number) == 1 && number == server && i < MAX_PEERS; i++)
		if (clients[i])
			sprintf(answer + strlen(answer), "%d\n", clients[i]);
	send(peers[peer].fd, answer, strlen(answer), MSG_NOSIGNAL);
}

int main(int argc, char **argv)
{
	int ready[2] = {-1, -1};
	char byte;

	if (argc < 2)
		return send_input();
	if (!strcmp(argv[1], "-d")) {
		if (pipe(ready))
			return 1;
		if (fork()) {
			close(ready[1]);
			return read(ready[0], &byte, 1) != 1;
		}
		setsid();
	} else if (strcmp(argv[1], "-f")) {
		return 1;
	}
	signal(SIGPIPE, SIG_IGN);
	set_up();
	dprintf(ready[1], "y");
	while (!quitting || (client_count() && (!quit_by || time(NULL) < quit_by))) {
		if (poll(peers, MAX_PEERS, quitting ? 50 : -1) <= 0)
			continue;
		for (int i = 1; i < MAX_PEERS; i++) {
			if (peers[i].fd >= 0 && peers[i].revents) {
				serve(i);
			} else if (peers[i].fd < 0 && peers[0].revents) {
				peers[i].fd = accept4(peers[0].fd, NULL, NULL, SOCK_CLOEXEC);
				peers[0].revents = 0;
			}
		}
	}
	if (server && !kill(server, SIGKILL))
		waitpid(server, NULL, 0);
	dprintf(open_log("control.log"), "[2026-01-01 12:00:00.000 Control %d] Exit with status 0\n", getpid());
	return 0;
}
