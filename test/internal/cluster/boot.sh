#!/bin/bash
# Process 1 of one host of the test cluster, started in new mount, PID, UTS and IPC
# namespaces. It builds the host's files, says "ready", and runs each line of its standard
# input. When that closes it ends, taking every process and mount of the host with it.
#
# usage: boot.sh NAME DEBIAN_ROOT SHARED_DIRECTORY KIT_DIRECTORY CGROUP_BRANCH... [-- DIRECTORY_TO_SHOW...]
set -eu

if [ "$1" != --inside ]; then
	# Move into the branch before the cgroup namespace starts, so that Slurm sees nothing above it.
	for branch in "${@:5}"; do
		[ "$branch" != -- ] || break
		echo $$ >"$branch/cgroup.procs"
	done
	exec unshare --cgroup bash "$0" --inside "$@"
fi
name=$2 debian=$3 shared=$4 kit=$5
shift 5

mount --make-rprivate /
mkdir -p "$shared/$name/layers"
cd "$shared/$name/layers"
mount -t tmpfs -o mode=755 layers .
cd "$PWD"
mkdir upper work root
mount -t overlay -o "lowerdir=$debian,upperdir=upper,workdir=work" root root
cd root

mkdir -p cluster driver kit old
mount --bind "$shared" cluster
mount --bind "$shared/$name/driver" driver
mount --bind -o ro "$kit" kit
mount -t proc proc proc
mount -t sysfs -o ro sys sys
mount -t tmpfs sys sys/bus/pci/devices || true # the machine's own cards are not the host's
mount -t tmpfs -o mode=755,size=16m run run
mkdir run/munge
mount -t tmpfs -o mode=755 dev dev
mkdir dev/shm dev/pts
mount -t tmpfs shm dev/shm
mount -t devpts -o newinstance,ptmxmode=666 pts dev/pts
ln -s pts/ptmx /proc/self/fd /proc/self/fd/{0,1,2} dev/ && (cd dev && mv 0 stdin && mv 1 stdout && mv 2 stderr)
for device in null:3 zero:5 random:8 urandom:9; do
	mknod -m 666 "dev/${device%:*}" c 1 "${device#*:}"
done

# Not NVIDIA's major number, 195: on a machine with real GPUs that would reach them.
major=60
while grep -q "^ *$major " proc/devices; do major=$((major + 1)); done
while read -r minor _; do
	mknod -m 666 "dev/nvidia$minor" c $major "$minor"
done <driver/gpus

# What AutoDetect=nvidia reads.
if grep -q AutoDetect=nvidia cluster/etc/gres.conf; then
	mount -t tmpfs -o mode=755 driver proc/driver
	mount -t tmpfs -o mode=755 drivers sys/bus/pci/drivers
	while read -r minor uuid _; do
		address=0000:0$minor:00.0
		mkdir -p "proc/driver/nvidia/gpus/$address" "sys/bus/pci/drivers/nvidia/$address"
		printf 'Model: Stand-in GPU\nGPU UUID: %s\nDevice Minor: %s\n' "$uuid" "$minor" >"proc/driver/nvidia/gpus/$address/information"
		cp sys/devices/system/cpu/online "sys/bus/pci/drivers/nvidia/$address/local_cpulist"
	done <driver/gpus
fi

if [ -e "$1/cgroup.controllers" ]; then
	mount -t cgroup2 cgroup sys/fs/cgroup
	mkdir sys/fs/cgroup/{init.scope,system.slice}
	echo $$ >sys/fs/cgroup/init.scope/cgroup.procs
	if grep -q ConstrainRAMSpace cluster/etc/cgroup.conf; then
		# With pids, since Slurm 22.05 overlooks the last controller in the list.
		echo +memory +pids | tee sys/fs/cgroup/{,system.slice/}cgroup.subtree_control >/dev/null
	fi
else
	mount -t tmpfs -o mode=755 cgroup sys/fs/cgroup
	for branch in "$1:devices" "$2:freezer" "$3:memory"; do
		mkdir "sys/fs/cgroup/${branch##*:}"
		mount --bind "${branch%:*}" "sys/fs/cgroup/${branch##*:}"
	done
fi
while [ $# != 0 ] && [ "$1" != -- ]; do shift; done
for directory in "${@:2}"; do
	mkdir -p ".$directory"
	mount --bind -o ro "$directory" ".$directory"
done

pivot_root . old
hash -r
umount -l /old
hostname "$name"

printf '127.0.0.1 %s\n' localhost login n1 n2 >/etc/hosts # on one line, each would be an alias of the others
: >/etc/resolv.conf
for user in alice:5001 bob:5002; do
	echo "${user%:*}:*:${user#*:}:${user#*:}::/cluster/home:/bin/bash" >>/etc/passwd
	echo "${user%:*}:x:${user#*:}:" >>/etc/group
done
echo project:x:6000:alice >>/etc/group
mkdir -p /var/spool/slurmd
rm -r /etc/slurm
ln -s /cluster/etc /etc/slurm

if [ "$name" = login ]; then
	ip link set lo up
	ip address add 127.0.0.2/8 dev lo # Slurm resolves names with AI_ADDRCONFIG
else
	cp /kit/lib{nvidia-ml,cuda}.so.1 /usr/lib/
	cp /kit/{nvidia-smi,nvidia-cuda-mps-control,cuda-app,cuda-modes} /usr/bin/
	cp /kit/nvidia-cuda-mps-server /usr/sbin/
fi
cp /kit/gpu_cmode.so /usr/lib/*/slurm-wlm/
cp /kit/gpu-cmode /usr/sbin/
mkdir /usr/share/gpu_cmode
echo required /usr/lib/*/slurm-wlm/gpu_cmode.so >/usr/share/gpu_cmode/gpu_cmode.conf

# A munged for each host: a shared one would take a step's second node for a replay.
[ -e /cluster/munge.key ] || mungekey -k /cluster/munge.key
munged --force --key-file /cluster/munge.key --log-file /run/munge/log

echo ready
while read -r command; do
	bash -c "$command" </dev/null >>"/cluster/$name/log" 2>&1 || true
done
