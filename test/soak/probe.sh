#!/bin/bash
# usage: probe MODE [SECONDS]
# Checks the task's GPUs at its start and at its end, and notes each check in "checks".
case $1 in
shared) want=Default ;;
exclusive) want=Exclusive_Process ;;
prohibited) want=Prohibited ;;
esac

check() {
	local modes verdict=right
	modes=$(nvidia-smi --query-gpu=compute_mode --format=csv,noheader) || exit # a cancel ends it too
	! grep -qvx "$want" <<<"$modes" || verdict=wrong
	echo "$verdict: job $SLURM_JOB_ID step ${SLURM_STEP_ID-batch} on $SLURMD_NODENAME wants $want, has ${modes//$'\n'/ }" >>checks
}

check
sleep "${2-0}"
check
