package packages

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// scripts/testing/test-packages has built against the headers of conda-forge's Slurm, and installed
// into $TEST_KIT/installed. That Slurm's own plugins are linked with -z now, so none of its programs
// except slurmctld can load a select plugin. Its sbatch and salloc get as far as checking their
// options, which includes loading our plugin. Debian's Slurm of the same release runs the jobs.
func TestSnippetsFullPathWorksWithASlurmUnderItsOwnPrefix(t *testing.T) {
	prefix := os.Getenv("TEST_PREFIXED_SLURM")
	r := rig.Own(t, cluster.Options{NoPlugin: true, Show: []string{prefix}})
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode && cp -r /kit/installed/opt/site /opt")
	}
	bin := "SLURM_CONF=/etc/slurm/slurm.conf " + prefix + "/bin/"
	clients := []string{bin + "sbatch --wrap true", bin + "salloc"}

	r.Plugstack("required gpu_cmode.so")
	for _, client := range clients {
		bare := r.Run(client + " --help")
		assert.Positive(t, bare.Code, client)
		assert.Contains(t, bare.Err, "Failed to load plugin gpu_cmode.so", client)
	}

	r.Plugstack("")
	r.Admin(r.Login, "SLURM_CONF=/etc/slurm/slurm.conf PATH="+prefix+"/sbin:"+prefix+"/bin /opt/site/sbin/gpu-cmode enable")
	for _, client := range clients {
		assert.Contains(t, r.OK(client+" --help"), "--gpu_cmode", client)
		assert.Contains(t, r.Run(client+" --gpu_cmode=nonsense").Err, `gpu_cmode: unknown mode "nonsense"`, client)
	}
	assert.Regexp(t, `\n[1-9]\d* passed, 0 failed`, r.Try("/opt/site/share/gpu_cmode/acceptance").Out)
}
