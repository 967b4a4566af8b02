package packages

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// The hosts have no systemd. Their process 1 runs the lines of its input.
const systemctl = `#!/bin/bash
[ "$*" = "restart slurmd" ] || exit 0
pid=$(cat /run/slurmd.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done
echo slurmd -N $(hostname) >/proc/1/fd/0
until [ $(grep -c "slurmd started on" /cluster/$(hostname)/log) = 2 ]; do sleep 0.1; done`

// step returns the commands of one of the manual's steps, for a pilot on n1.
func step(r *rig.Rig, heading string) string {
	return "set -e\n" + strings.ReplaceAll(r.Example("docs/install.md", heading), "gpu[01-02]", "n1")
}

// pilot follows the manual up to its last step, on GPUs that were shared, while a job runs on n2.
func pilot(t *testing.T) (r *rig.Rig, other *rig.Held) {
	r = rig.Own(t, cluster.Options{NoPlugin: true, Commands: map[string]string{"systemctl": systemctl}})
	r.N1.SetModes("SSSS")
	r.N2.SetModes("SSSS")
	other = r.Hold("bob", "a", "salloc -w n2 --gres gpu:1 srun bash -c 'cuda-app hold a; cuda-app cuda-app'")
	r.OK("mkdir build && cp /kit/*.deb build")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode; "+step(r, "1. Install it everywhere"))
	}
	r.Admin(r.Login, step(r, "2. Reserve the two nodes"))
	r.Admin(r.Login, step(r, "3. Enable it for those nodes alone"))
	assert.Empty(t, r.N1.Root(step(r, "4. Start it on each of the two")).Err)
	assert.Equal(t, "EEEE", r.N1.Modes())
	assert.Regexp(t, `nodes tested: n1\n8 passed, 0 failed`, r.Try(step(r, "5. Run the acceptance test")).Out)
	r.Settled()
	assert.Empty(t, rig.Messages(r.Admin(r.N1, "exec 2>&1; "+step(r, "6. Watch for a week"))))

	r.Prints("srun -w n2 --gres gpu:1 $Q", "Default")
	assert.Contains(t, strings.Join(r.Refused("srun -w n2 --gres gpu:1 --gpu_cmode=exclusive true"), ""), "which is allowed on n1")
	assert.Zero(t, r.N2.Calls(""))
	return r, other
}

func TestPilotGoesOnToTheWholeCluster(t *testing.T) {
	r, other := pilot(t)
	assert.Equal(t, 3, strings.Count(other.Finish().Out, "direct"))
	r.Admin(r.Login, step(r, "7. Go on, or go back"))
	assert.Empty(t, r.N2.Root(step(r, "4. Start it on each of the two")).Err)
	r.Prints("srun -N2 --gres gpu:1 --gpu_cmode=prohibited $Q", "Prohibited", "Prohibited")
}

func TestPilotGoesBackToTheModeThatTheSiteHad(t *testing.T) {
	r, other := pilot(t)
	last := r.Hold("alice", "b", "srun --reservation=pilot --gres gpu:1 --gpu_cmode=prohibited hold b")
	r.Admin(r.Login, "sed -i /gpu_cmode/d /etc/slurm/plugstack.conf")
	back := r.N1.Start("root", "exec >waiting; "+step(r, "Putting the GPUs back"))
	r.Until("it waits for the job", func() bool { return r.Run("grep -q job waiting").Code == 0 })
	assert.Equal(t, "PEEE", r.N1.Modes())
	last.Finish()
	require.Zero(t, back.Wait().Code)
	for _, host := range append(r.Nodes(), r.Login) {
		assert.NotContains(t, r.Admin(host, "dpkg -r gpu-cmode 2>&1"), "WARNING")
	}
	assert.Equal(t, 3, strings.Count(other.Finish().Out, "direct"))
	r.AllEnded()
	r.Admin(r.Login, "scontrol delete reservationname=pilot")
	assert.Equal(t, "SSSS SSSS", r.N1.Modes()+" "+r.N2.Modes())
	r.N1.SetModes("EEEE")
	r.N2.SetModes("EEEE")
}
