#!/bin/bash
# Makes a guest of scripts/testing/guest a node with two GPUs, before its systemd starts.
# Once it has booted, it prints what happened, each fact as "fact NAME=VALUE".
#
# usage: node.sh early|late|never [OVERRIDE|prefix]
# The first word says when the driver comes. With OVERRIDE, the text of a drop-in for our
# unit, the node is configless, and its own copy of the plugin's line is in /etc/gpu_cmode.conf.
# With "prefix", slurmd and its configuration are under /opt/slurm.
set -eu

# write FILE copies standard input.
write() { mkdir -p "${1%/*}" && cat >"$1"; }

# within SECONDS COMMAND... repeats a command until it works.
within() {
	local end=$((SECONDS + $1))
	until "${@:2}"; do
		((SECONDS < end)) || return 1
		sleep 1
	done
}

load_driver() { printf '%s\n' '0 GPU-0 0 1' '1 GPU-1 0 1' >/driver/next && mv /driver/next /driver/gpus; }

node_is_idle() { [ "$(timeout 20 sinfo -ho %t)" = idle ]; }

set_up_gpus() {
	cp /kit/libnvidia-ml.so.1 /usr/lib/
	write /driver/calls </dev/null
	for device in 0 1; do
		mknod -m 666 /dev/nvidia$device c 60 $device
		printf 0 >/driver/mode.$device # shared, as after every reboot
	done
}

# set_up_slurm DIRECTORY puts the cluster's configuration there. The guest is its own controller.
set_up_slurm() {
	echo node >/etc/hostname
	echo '127.0.0.1 localhost node' >/etc/hosts
	ip link set lo up
	ip address add 127.0.0.2/8 dev lo # Slurm resolves names with AI_ADDRCONFIG
	write "$1/slurm.conf" <<-END
		ClusterName=test
		SlurmctldHost=node
		SlurmctldParameters=enable_configless
		SlurmUser=slurm
		SlurmctldPidFile=/run/slurmctld.pid
		StateSaveLocation=/var/lib/slurm/slurmctld
		SlurmdSpoolDir=/var/lib/slurm/slurmd
		ProctrackType=proctrack/linuxproc
		MailProg=/bin/true
		GresTypes=gpu
		NodeName=node Gres=gpu:2
		PartitionName=all Nodes=ALL Default=YES
	END
	write "$1/gres.conf" <<<'Name=gpu File=/dev/nvidia[0-1]'
	write "$1/plugstack.conf" </usr/share/gpu_cmode/gpu_cmode.conf
	write /etc/default/slurmctld <<<"SLURM_CONF=$1/slurm.conf"
}

# service NAME AFTER has systemd run "node.sh NAME" at boot.
service() {
	write "/etc/systemd/system/$1.service" <<-END
		[Unit]
		After=$2
		[Service]
		EnvironmentFile=/etc/default/slurmctld
		ExecStart=/kit/node.sh $1
		StandardOutput=tty
		TTYPath=/dev/ttyS0
		[Install]
		WantedBy=multi-user.target
	END
	systemctl -q enable "$1"
}

case $1 in
early | late | never)
	dpkg -i /kit/*.deb
	systemctl -q enable gpu-cmode-reset
	systemctl -q mask getty.target # without udev it would wait for the serial port
	set_up_gpus
	[ "$1" != early ] || load_driver
	[ "$1" != late ] || service late-driver basic.target
	service report multi-user.target
	write /etc/systemd/system/slurmd.service.d/watch.conf <<<$'[Service]\nExecStartPre=/kit/node.sh note-modes'
	if [ $# = 1 ]; then
		set_up_slurm /etc/slurm
	elif [ "$2" = prefix ]; then
		set_up_slurm /opt/slurm/etc
		mkdir /opt/slurm/sbin && cp -L /usr/sbin/slurmd /opt/slurm/sbin && rm /usr/sbin/slurmd
		write /etc/systemd/system/slurmctld.service.d/prefix.conf <<<$'[Unit]\nConditionPathExists='
		# Debian's slurmd needs -f for what such a build has built in.
		write /etc/systemd/system/slurmd.service.d/prefix.conf <<-END
			[Unit]
			ConditionPathExists=
			[Service]
			ExecStart=
			ExecStart=/opt/slurm/sbin/slurmd -D -s -f /opt/slurm/etc/slurm.conf
		END
	else
		set_up_slurm /etc/controller
		write /etc/systemd/system/gpu-cmode-reset.service.d/override.conf <<<"$2"
		write /etc/gpu_cmode.conf <<<'required gpu_cmode.so default=prohibited'
		write /etc/default/slurmd <<<'SLURMD_OPTIONS="--conf-server node"'
		# Debian's units do not start without /etc/slurm/slurm.conf.
		write /etc/systemd/system/slurmctld.service.d/configless.conf <<<$'[Unit]\nConditionPathExists='
		write /etc/systemd/system/slurmd.service.d/configless.conf <<<$'[Unit]\nConditionPathExists=\nAfter=slurmctld.service'
	fi
	;;
late-driver)
	within 120 grep -q nvmlInit /driver/calls
	sleep 10
	load_driver
	;;
note-modes)
	cat /driver/mode.* >/run/modes-at-slurmd-start
	;;
report)
	set +e
	within 60 node_is_idle
	journalctl --no-pager -o short-monotonic -u gpu-cmode-reset -u slurmd -u slurmctld
	echo "fact modes=$(sed 'y/023/SPE/' /run/modes-at-slurmd-start)"
	echo "fact tries=$(grep -c '^gpu-cmode .* nvmlInit' /driver/calls)"
	echo "fact unit=$(systemctl show -p ActiveState -p Result --value gpu-cmode-reset | sort | xargs)"
	echo "fact slurmd=$(systemctl is-active slurmd) $(timeout 20 sinfo -ho %t)"
	echo "guest: exit status 0"
	systemctl poweroff --force --force
	;;
esac
