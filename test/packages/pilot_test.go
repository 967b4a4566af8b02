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
echo "$*" >>/run/systemctl.log
[ "$*" = "restart slurmd" ] || exit 0
starts() { grep -c "slurmd started on" /cluster/$(hostname)/log; }
before=$(starts) pid=$(cat /run/slurmd.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done
echo slurmd -N $(hostname) >/proc/1/fd/0
until [ $(starts) != $before ]; do sleep 0.1; done`

// step returns the commands of one of the manual's steps, for a pilot on n1.
func step(r *rig.Rig, heading string) string {
	return "set -e\n" + strings.ReplaceAll(r.Example("docs/install.md", heading), "gpu[01-02]", "n1")
}

// slurmsDefaults has no device cgroup and no PrologFlags.
var slurmsDefaults = cluster.Options{
	NoPlugin: true, NoDeviceCgroup: true, Conf: []string{"PrologFlags=", "TaskPlugin="}, Commands: map[string]string{"systemctl": systemctl},
}

// pilot follows the manual's first three steps, on GPUs that are shared. Meanwhile a job runs on each
// node. The second stage of that on n2 needs two processes on a GPU.
func pilot(t *testing.T) (r *rig.Rig, other *rig.Held) {
	r = rig.Own(t, slurmsDefaults)
	r.N1.SetModes("SSSS")
	r.N2.SetModes("SSSS")
	neighbour := r.Hold("bob", "n", "srun -w n1 --gres gpu:1 bash -c 'hold n; cuda-modes'")
	other = r.Hold("bob", "a", "salloc -w n2 --gres gpu:3 bash -c 'srun cuda-app hold a; srun cuda-app cuda-app'")
	r.OK("mkdir build && cp /kit/*.deb build")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode; "+step(r, "1. Install it everywhere"))
	}
	r.Admin(r.Login, step(r, "2. Enable it for two nodes"))
	r.Admin(r.N1, step(r, "On each of the two nodes"))
	assert.Regexp(t, `nodes tested: n1\n6 passed, 0 failed`, r.Try(step(r, "3. Test it")).Out)
	assert.Equal(t, "modes shared", neighbour.Finish().Out)

	r.Prints("srun -w n2 --gres gpu:1 cuda-modes", "modes shared")
	assert.Equal(t, cluster.Result{Out: "modes shared"}, r.Login.Start("bob", "srun -Q -I20 -w n1 --gres gpu:1 cuda-modes").Wait(), "other users keep the pilot's node")
	assert.Contains(t, strings.Join(r.Refused("srun -w n2 --gres gpu:1 --gpu_cmode=exclusive true"), ""), "which is allowed on n1")
	assert.Zero(t, r.N2.Calls(""))
	return r, other
}

func TestPilotGoesOnToABusyClusterAndBreaksNoJob(t *testing.T) {
	r, running := pilot(t)
	queued := r.OK("sbatch --parsable -o out -w n2 --gres gpu:2 --wrap 'cuda-modes; srun cuda-modes'")
	r.Admin(r.Login, step(r, "4. Go on, or go back"))
	r.Admin(r.N2, step(r, "On each of the two nodes"))
	for _, node := range r.Nodes() {
		r.Admin(node, step(r, "Making exclusive the default")+"gpu-cmode check")
	}
	require.Equal(t, "PD", r.OK("squeue -ho %t -j "+queued))
	assert.Equal(t, 3, strings.Count(running.Finish().Out, "direct"))
	r.Ended(queued)
	assert.Equal(t, "modes exclusive exclusive\nmodes exclusive exclusive", r.Read("out"))
	r.Prints("srun -N2 --gres gpu:1 --gpu_cmode=prohibited cuda-modes", "modes prohibited", "modes prohibited")
}

func TestPilotGoesBackToTheModeThatTheSiteHad(t *testing.T) {
	r, other := pilot(t)
	r.Admin(r.N1, step(r, "Making exclusive the default"))
	last := r.Hold("alice", "b", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold b")
	r.Admin(r.N1, step(r, "Putting the GPUs back"))
	r.Admin(r.Login, step(r, "Taking the line out"))
	assert.Equal(t, "PSSS", r.N1.Modes())
	last.Finish()
	assert.Equal(t, 3, strings.Count(other.Finish().Out, "direct"))
	r.AllEnded()
	for _, host := range append(r.Nodes(), r.Login) {
		assert.NotContains(t, r.Admin(host, "dpkg -r gpu-cmode 2>&1"), "WARNING")
	}
	assert.Equal(t, "SSSS SSSS", r.N1.Modes()+" "+r.N2.Modes())
	r.N1.SetModes("EEEE")
	r.N2.SetModes("EEEE")
}
