/*
 * Gives a cgroup a device filter that allows everything, and stays as long as the cgroup.
 * usage: filter-devices CGROUP
 */
#include <fcntl.h>
#include <linux/bpf.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	static const struct bpf_insn allow[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 1}, {.code = BPF_JMP | BPF_EXIT}};
	static union bpf_attr load, attach; /* static, since the kernel wants every unused byte zero */

	if (argc != 2)
		return 2;
	load.prog_type = BPF_PROG_TYPE_CGROUP_DEVICE;
	load.insns = (uintptr_t)allow;
	load.insn_cnt = sizeof(allow) / sizeof(*allow);
	load.license = (uintptr_t)"";
	attach.attach_type = BPF_CGROUP_DEVICE;
	attach.target_fd = open(argv[1], O_RDONLY);
	attach.attach_bpf_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	if (syscall(SYS_bpf, BPF_PROG_ATTACH, &attach, sizeof(attach))) {
		perror("cannot attach a device filter");
		return 1;
	}
	return 0;
}
