#!/bin/bash
# usage: hold NAME
# Says in NAME.up which job it is in, and waits until the test creates NAME.go.
echo "${SLURM_JOB_ID-}" >"/cluster/home/$1.$$" && mv "/cluster/home/$1.$$" "/cluster/home/$1.up"
exec {nap}<> <(:) # to sleep on without starting a process
until [ -e "/cluster/home/$1.go" ]; do
	[ $SECONDS -lt 1200 ] || exit 1
	read -r -t 0.05 -u "$nap"
done
exit 0
