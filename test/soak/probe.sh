#!/bin/bash
# usage: probe MODE [SECONDS]
# Checks the task's GPUs at its start and at its end, and notes each check in "checks".
asked=$1
case $asked in
shared) want=Default ;;
exclusive | mps) want=Exclusive_Process ;;
prohibited) want=Prohibited ;;
esac

check() {
	local modes verdict=right
	modes=$(nvidia-smi --query-gpu=compute_mode --format=csv,noheader) || exit # a cancel ends it too
	if [ "$asked" = mps ]; then
		modes=$modes$(cuda-app | grep -v ' server ')
	fi
	! grep -qvx "$want" <<<"$modes" || verdict=wrong
	echo "$verdict: job $SLURM_JOB_ID step ${SLURM_STEP_ID-batch} on $SLURMD_NODENAME wants $want, has ${modes//$'\n'/ }" >>checks
}

check
sleep "${2-0}"
check
