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

// claimAndRelease runs a worker and the command with another system's loader and libc. The worker
// releases the claim of a step whose own worker has been killed.
func claimAndRelease(t *testing.T, build, loader, libraries string, show ...string) {
	r := rig.Own(t, cluster.Options{Show: show})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared hold a")
	out := r.Admin(r.N1, fmt.Sprintf(`set -e
		run="%[1]s --library-path %[2]s:/kit/%[3]s /kit/%[3]s"
		$run/gpu_cmode.so check hook=2 client=srun option=shared 3>&1
		$run/gpu-cmode status | grep nvidia0
		kill -9 %[4]s
		$run/gpu_cmode.so release hook=2 job=1 step=0 node=n1 3>&1`, loader, libraries, build, r.N1.Workers()[0]))
	assert.Equal(t, `deadline 33000
ok
/dev/nvidia0  GPU-n1-0  shared     job 1 step 0 (alice)
deadline 27000
log end of job 1 step 0 (alice): GPU-n1-0 (/dev/nvidia0): shared -> exclusive
ok`, out)
	assert.Equal(t, "EEEE", r.N1.Modes())
	job.Finish()
}

func TestWorkerAndCommandRunOnAarch64(t *testing.T) {
	qemu, system := os.Getenv("TEST_QEMU"), os.Getenv("TEST_AARCH64")
	claimAndRelease(t, "aarch64", qemu+" "+system+"/lib/ld-linux-aarch64.so.1", system+"/lib", filepath.Dir(qemu), system)
}

func TestWorkerAndCommandRunOnGlibc228(t *testing.T) {
	system := os.Getenv("TEST_RHEL8")
	claimAndRelease(t, "rhel8", system+"/lib64/ld-2.28.so", system+"/lib64", system)
}
