#!/bin/bash
# The program of every task, script and salloc of the soak. SOAK_STEP is its name.
# usage: puppet task|script|shell
name=$SOAK_STEP
[[ $name != *_ ]] || name+=$SLURM_ARRAY_TASK_ID

look() { echo "$1 $SLURMD_NODENAME $(cuda-modes -v)" >>"$name.reports"; }

[ "$1" = shell ] || look up
if [ "$1" = task ]; then
	flock --shared "$name.end" true
else
	echo "$SLURM_JOB_ID" >"$name.job"
	while read -r command && [ "$command" != exit ]; do
		bash -c "$command" </dev/null &
	done <"$name.orders"
fi
[ "$1" = shell ] || look down
