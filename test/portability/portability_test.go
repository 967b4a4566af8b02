// Package portability runs the builds that scripts/testing/test-portability makes for other systems.
package portability

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// claimAndRelease plays slurmstepd's part on a node, with another system's loader and libc.
func claimAndRelease(t *testing.T, build, loader, libraries string, show ...string) {
	r := rig.Own(t, cluster.Options{Show: show})
	out := r.Admin(r.N1, fmt.Sprintf(`set -e
		run="%[1]s --library-path %[2]s:/kit/%[3]s /kit/%[3]s"
		worker() { $run/gpu_cmode.so $1 hook=1 job=7 step=0 uid=0 node=n1 folder=$folder option=shared env=SLURM_STEP_GPUS=1 3>&1; }
		folder=$(worker begin | sed -n 's/^hold //p')
		mkdir /run/gpu_cmode/steps/$folder
		{ flock 9; worker claim; $run/gpu-cmode status | grep nvidia1; } 9</run/gpu_cmode/steps/$folder
		worker release`, loader, libraries, build))
	assert.Equal(t, `deadline 33000
log job 7 step 0 (root): GPU-n1-1 (/dev/nvidia1): exclusive -> shared
set SLURM_STEP_GPU_CMODE=shared
ok
/dev/nvidia1  GPU-n1-1  shared     job 7 step 0 (root)
deadline 27000
log end of job 7 step 0 (root): GPU-n1-1 (/dev/nvidia1): shared -> exclusive
ok`, out)
}

func TestWorkerAndCommandRunOnAarch64(t *testing.T) {
	qemu, system := os.Getenv("TEST_QEMU"), os.Getenv("TEST_AARCH64")
	claimAndRelease(t, "aarch64", qemu+" "+system+"/lib/ld-linux-aarch64.so.1", system+"/lib", filepath.Dir(qemu), system)
}

func TestWorkerAndCommandRunOnGlibc228(t *testing.T) {
	system := os.Getenv("TEST_RHEL8")
	claimAndRelease(t, "rhel8", system+"/lib64/ld-2.28.so", system+"/lib64", system)
}
