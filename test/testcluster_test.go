package test

import (
	"testing"

	"gpu_cmode/test/internal/rig"
)

// Slurm mounts each job's namespace on a file, on whichever CPU slurmstepd happens to run.
func TestOurTestClusterCanKeepAJobsMountsFromEveryCPU(t *testing.T) {
	forEach(t, "job_container", func(_ *testing.T, r *rig.Rig) {
		for _, node := range r.Nodes() {
			r.Admin(node, `set -e; touch /run/mounts
				for cpu in $(seq 0 $(($(nproc --all) - 1))); do
					taskset -c $cpu true 2>/dev/null || continue
					taskset -c $cpu unshare --mount=/run/mounts true
					umount /run/mounts
				done`)
		}
	})
}

func TestOurTestClusterHasARealDeviceCgroup(t *testing.T) {
	r := rig.Usual(t)
	r.Prints(`srun --gres gpu:1 bash -c 'cat /dev/nvidia0 /dev/nvidia1 2>&1; true'`,
		"cat: /dev/nvidia0: No such device or address", "cat: /dev/nvidia1: Operation not permitted")
}
