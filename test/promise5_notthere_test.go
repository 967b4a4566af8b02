package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// selfPortrait prints all that a task can tell about its surroundings, except what differs
// from one job to the next.
const selfPortrait = `#!/bin/bash
ulimit -a; umask; ls /proc/self/fd
grep -E '^Sig(Blk|Ign)' /proc/self/status # not the shell's, which blocks signals as it forks
env | grep -vE '^SLURM_.*(JOB_?ID|PORT|PID|_TIME|SLUID)' | sort
`

func spyOn(r *rig.Rig, hosts ...*cluster.Host) {
	for _, host := range hosts {
		r.Admin(host, "echo /kit/spy.so >/etc/ld.so.preload")
	}
}

func TestPromiseJobWithoutRequestCannotTellThePluginIsThere(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Write("portrait", selfPortrait)
	look := func() []any {
		return []any{
			r.Try("ulimit -Sn 1024; srun -Q -w n1 --gres gpu:1 ./portrait"),
			r.Batch("ulimit -Sn 1024; sbatch -w n1 --gres gpu:1", "./portrait"),
		}
	}
	with := look()
	r.Plugstack("")
	assert.Equal(t, look(), with)
	assert.Contains(t, with[1], "SLURM_JOB_GPUS=0")
}

func TestPromiseSlurmstepdGetsNoThread(t *testing.T) {
	r := rig.Usual(t)
	// slurmstepd's own helper threads come and go, so take the fewest.
	threads := func(option string) string {
		return r.OK("srun -w n1 --gres gpu:1 " + option +
			` bash -c 'for i in 1 2 3 4 5 6 7 8; do sleep 0.1; ls /proc/$PPID/task | wc -l; done | sort -n | head -1'`)
	}
	idle, asked := threads(""), threads("--gpu_cmode=shared")
	r.Plugstack("")
	without := threads("")
	assert.Equal(t, []string{without, without}, []string{idle, asked})
}

func TestPromiseJobWithoutRequestStartsNoWorker(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	spyOn(r, r.Login, r.N1, r.N2)
	neighbour := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared hold a")
	require.Equal(t, []string{"prolog", "step"}, r.N1.WorkerVerbs())
	calls := r.N1.Calls("")

	r.N1.SetModes("SPSE")
	r.Prints("srun -w n1 --gres gpu:3 $Q", prohibited, shared, exclusive)
	r.Prints("srun -l -N 2 --ntasks-per-node=1 --gres gpu:1 $Q | sort", "0: Prohibited", "1: Exclusive_Process")
	assert.Equal(t, prohibited, r.Batch("sbatch -w n1 --gres gpu:1", "srun $Q"))
	r.Settled()

	assert.Equal(t, "SPSE", r.N1.Modes())
	assert.Equal(t, calls, r.N1.Calls(""))
	assert.Equal(t, []string{"prolog", "step"}, r.N1.WorkerVerbs())
	assert.Equal(t, []string{"check"}, r.Login.WorkerVerbs())
	assert.Empty(t, r.N2.WorkerVerbs())
	assert.NoDirExists(t, r.N2.Path("/run/gpu_cmode"))
	r.N1.SetModes("SEEE")
	neighbour.Finish()
}

func TestSubmittersLimitsAndGoVariablesDoNoHarm(t *testing.T) {
	r := rig.Usual(t)
	for _, setting := range []string{"ulimit -v 524288", "export GOMEMLIMIT=4GB GODEBUG=inittrace=1,gctrace=1"} {
		for option, mode := range map[string]string{"": exclusive, "--gpu_cmode=shared": shared} {
			out := r.Batch(setting+"; ulimit -Sn 1024; sbatch 2>err --gres gpu:1 "+option, "$Q; ulimit -Sn")
			assert.Equal(t, lines(mode, "1024"), out, setting)
			assert.Empty(t, r.Read("err"))
		}
	}
}

func TestPromisePluginLoadsUnderLDBindNow(t *testing.T) {
	r := rig.Usual(t)
	// Slurm 22.05 itself gets no further than this. Later releases go on to submit.
	assert.Contains(t, r.OK("LD_BIND_NOW=1 sbatch --help"), "--gpu_cmode")
}

func TestNodeJudgesWhenTheSubmitHostCannotStartTheWorker(t *testing.T) {
	r := rig.Usual(t)
	for _, value := range []string{"bad", ""} {
		out := r.Batch("ulimit -v 524288; sbatch --gres gpu:1 --gpu_cmode="+value, "echo ran")
		assert.Contains(t, out, `gpu_cmode: n1: unknown mode "`+value)
		assert.NotContains(t, out, "ran")
	}
}

func TestTaskWithRequestInheritsNothingOfThePlugin(t *testing.T) {
	r := rig.Usual(t)
	r.Write("portrait", selfPortrait+"ps --ppid $$ -o comm=\n:")
	const run = " ./portrait | grep -vi gpu_cmode"
	assert.Equal(t, r.OK("srun -w n1 --gres gpu:1"+run), r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=shared"+run))
}

func TestWorkerIsClean(t *testing.T) {
	r := rig.Usual(t)
	r.N1.Faults("nvmlInit_v2 -1 hang 0")
	job := r.Login.Start("alice", "umask 0; LD_LIBRARY_PATH=/cluster/home srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q")
	r.Until("the worker is in the driver", func() bool { return r.N1.Calls("nvmlInit") == 1 })
	pid := r.N1.Workers()[0]
	assert.Equal(t, lines("0", "/", "Umask:\t0077", "0", "/dev/null"),
		r.Admin(r.N1, "cd /proc/"+pid+`; wc -c <environ; readlink cwd; grep Umask status; awk '/core file/ {print $6}' limits
			readlink fd/* | grep -vE '^(socket|anon_inode):|^/driver/|^/sys/fs/cgroup/' | sort -u`))
	r.Admin(r.N1, "for signal in TERM INT HUP QUIT USR1 USR2 ALRM TSTP XCPU; do kill -$signal "+pid+"; done")
	r.N1.Faults()
	assert.Equal(t, shared, job.Wait().Out)
}
