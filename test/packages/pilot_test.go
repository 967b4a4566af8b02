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
	return "set -e\n" + strings.NewReplacer("gpu[01-02]", "n1", "exclusive:batch", "exclusive:all").Replace(r.Example("docs/install.md", heading))
}

// pilot follows the manual's first six steps, on GPUs that were shared. Meanwhile a job runs on n2,
// whose second stage needs two processes on a GPU.
func pilot(t *testing.T) (r *rig.Rig, other *rig.Held) {
	r = rig.Own(t, cluster.Options{NoPlugin: true, Commands: map[string]string{"systemctl": systemctl}})
	r.N1.SetModes("SSSS")
	r.N2.SetModes("SSSS")
	other = r.Hold("bob", "a", "salloc -w n2 --gres gpu:3 bash -c 'srun cuda-app hold a; srun cuda-app cuda-app'")
	r.OK("mkdir build && cp /kit/*.deb build")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode; "+step(r, "1. Install it everywhere"))
	}
	r.Admin(r.Login, step(r, "2. Reserve the two nodes"))
	r.Admin(r.Login, step(r, "3. Enable it for those nodes alone"))
	assert.Empty(t, r.N1.Root(step(r, "4. Start it on each of the two")).Err)
	assert.Equal(t, "SSSS", r.N1.Modes())
	acceptance := r.Try(step(r, "5. Run the acceptance test")).Out
	assert.Regexp(t, `nodes tested: n1\n8 passed, 0 failed`, acceptance)
	assert.NotContains(t, acceptance, "mps is not allowed")
	r.Settled()
	assert.Empty(t, rig.Messages(r.Admin(r.N1, "exec 2>&1; "+step(r, "6. Watch for a week"))))

	r.Prints("srun -w n2 --gres gpu:1 $Q", "Default")
	assert.Contains(t, strings.Join(r.Refused("srun -w n2 --gres gpu:1 --gpu_cmode=exclusive true"), ""), "which is allowed on n1")
	assert.Zero(t, r.N2.Calls(""))
	return r, other
}

func TestPilotGoesOnToABusyClusterAndBreaksNoJob(t *testing.T) {
	r, running := pilot(t)
	queued := r.OK("sbatch --parsable -o out -w n2 --gres gpu:2 --wrap 'hold b; $Q; srun $Q'")
	withMPS := r.OK("sbatch --parsable --hold -o mps --reservation=pilot --gres gpu:1 --gpu_cmode=mps --wrap cuda-app")
	r.Admin(r.Login, "scontrol update job="+withMPS+" reservation=")
	r.Admin(r.Login, step(r, "7. Go on, or go back"))
	assert.Empty(t, r.N2.Root(step(r, "4. Start it on each of the two")).Err)
	require.Equal(t, "PD", r.OK("squeue -ho %t -j "+queued))
	assert.Equal(t, 3, strings.Count(running.Finish().Out, "direct"))
	r.OK("scontrol release " + withMPS)
	r.Ended(withMPS)
	assert.Contains(t, r.Read("mps"), " server ")

	r.Reached("b")
	assert.Equal(t, "EESS", r.N2.Modes())
	r.Admin(r.Login, step(r, "8. Make exclusive the default"))
	for _, node := range r.Nodes() {
		r.Admin(node, "gpu-cmode reset && gpu-cmode check")
	}
	r.Continue("b")
	r.Ended(queued)
	assert.Equal(t, strings.Repeat("\nExclusive_Process", 4)[1:], r.Read("out"))
	r.Prints("srun -N2 --gres gpu:1 --gpu_cmode=prohibited $Q", "Prohibited", "Prohibited")
}

func TestPilotGoesBackToTheModeThatTheSiteHad(t *testing.T) {
	r, other := pilot(t)
	last := r.Hold("alice", "b", "srun --reservation=pilot --gres gpu:1 --gpu_cmode=prohibited hold b")
	r.Admin(r.Login, "sed -i /gpu_cmode/d /etc/slurm/plugstack.conf")
	back := r.N1.Start("root", "exec >waiting; "+step(r, "Putting the GPUs back"))
	r.Until("it waits for the job", func() bool { return r.Run("grep -q job waiting").Code == 0 })
	assert.Equal(t, "PSSS", r.N1.Modes())
	last.Finish()
	require.Zero(t, back.Wait().Code)
	for _, host := range append(r.Nodes(), r.Login) {
		assert.NotContains(t, r.Admin(host, "dpkg -r gpu-cmode 2>&1"), "WARNING")
	}
	assert.Equal(t, 3, strings.Count(other.Finish().Out, "direct"))
	r.AllEnded()
	r.Admin(r.N1, "rm /run/gpu_cmode/default"+last.Job) // a note whose epilog ran without the plugin; it goes at the next boot
	r.Admin(r.Login, "scontrol delete reservationname=pilot")
	assert.Equal(t, "SSSS SSSS", r.N1.Modes()+" "+r.N2.Modes())
	r.N1.SetModes("EEEE")
	r.N2.SetModes("EEEE")
}
