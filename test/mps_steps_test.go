package test

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseSecondTerminalGetsADaemonOnEachNodeOfAnMPSJob(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := r.OK("sbatch --parsable -N2 --gres gpu:2 --gpu_cmode=mps --wrap 'hold a'")
	r.Reached("a")
	assertServed(t, r.OK("srun --overlap -N2 -n2 --jobid "+job+" cuda-app"), "n1-0 n2-0", 2)
	assert.Empty(t, r.N2.Daemons())
	other := r.Hold("alice", "b", "srun --overlap -N1 -n1 -w n2 --gpu_cmode=shared --jobid "+job+" hold b")
	r.Prints("srun --overlap -N1 -n1 -w n2 --jobid "+job+" cuda-app", "GPU-n2-0 direct")
	other.Finish()
	r.Continue("a")
}

const allowMPS = "allow=shared,exclusive,prohibited,mps"

func withMPS(r *rig.Rig) *rig.Rig {
	r.Plugstack("required gpu_cmode.so default=exclusive " + allowMPS)
	return r
}

// served reads what cuda-app has printed. It returns each line's GPU, and how many servers they had.
func served(t *testing.T, out string) (gpus []string, servers int) {
	t.Helper()
	seen := map[string]bool{}
	for line := range strings.Lines(out) {
		match := regexp.MustCompile(`^GPU-(n\d)-(\d) server (\d+)`).FindStringSubmatch(line)
		require.NotNil(t, match, out)
		gpus, seen[match[1]+" "+match[3]] = append(gpus, match[1]+"-"+match[2]), true
	}
	slices.Sort(gpus)
	return gpus, len(seen)
}

func assertServed(t *testing.T, out, gpus string, servers int) {
	t.Helper()
	gotGPUs, gotServers := served(t, out)
	assert.Equal(t, gpus, strings.Join(gotGPUs, " "))
	assert.Equal(t, servers, gotServers, out)
}

// together keeps a task's context until all $1 tasks have one.
const together = `#!/bin/bash
touch have.$SLURM_JOB_ID.$SLURM_NODEID.$$
for _ in $(seq 600); do [ $(ls have.$SLURM_JOB_ID.* | wc -l) -lt $1 ] || exit 0; sleep 0.1; done; exit 1`

func TestPromiseMPSRanksShareADaemonThatGoesWithTheStep(t *testing.T) {
	forEach(t, "linuxproc cgroup job_container contain_spank", func(t *testing.T, r *rig.Rig) {
		withMPS(r).Write("together", together)
		r.N1.SetModes("SEEE")
		assertServed(t, r.OK("srun -w n1 -n3 --gres gpu:1 --gpu_cmode=mps cuda-app ./together 3"), "n1-0 n1-0 n1-0", 1)
		assert.Empty(t, r.N1.Daemons())
		assert.Equal(t, "EEEE", r.N1.Modes())

		r.Write("task", strings.Replace(firstRankLeaves, "$Q", "cuda-app", 1))
		out := r.OK(`salloc -w n1 -n3 --gres gpu:1 bash -c 'srun --gpu_cmode=mps ./task; srun -n1 find /dev/shm -name "gpu_cmode*"'`)
		assertServed(t, out, "n1-0 n1-0", 1)
	})
}

func TestMPSIsOffUntilTheSiteAllowsIt(t *testing.T) {
	r := rig.Usual(t)
	const refusal = `this site does not allow mode "mps": use shared, exclusive or prohibited`
	assert.Equal(t, []string{refusal}, r.Refused("srun --gres gpu:1 --gpu_cmode=mps true"))
	assert.Contains(t, r.Refused("SLURM_GPU_CMODE=mps srun -w n1 --gres gpu:1 true"), "n1: "+refusal)
	// Without MPS, the stand-ins show what the other tests rule out.
	assert.Equal(t, lines("GPU-n1-0 direct", "CUDA error 46"), r.Try("srun -w n1 --gres gpu:1 cuda-app cuda-app").Out)
}

func TestMPSTravelsByEveryRoute(t *testing.T) {
	r := withMPS(rig.Usual(t))
	r.Write("show", "#!/bin/bash\nPATH=/usr/bin; echo $SLURM_STEP_GPU_CMODE $("+cluster.Q+") $(cuda-app | cut -d' ' -f2) $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
	const want = "mps " + exclusive + " server"
	for _, submit := range []string{
		"srun --gpu-cmode MPS --export=NONE", "SLURM_GPU_CMODE=mps srun", "_SLURM_SPANK_OPTION_lua_gpu_cmode=mps srun", "salloc --gres gpu:1 --gpu_cmode=mps srun",
	} {
		r.Prints(submit+" --gres gpu:1 ./show", want)
	}
	assert.Equal(t, lines(want, want), r.Batch("sbatch --export=NONE --gres gpu:1", "#SBATCH --gpu_cmode=mps\n./show; /usr/bin/srun ./show"))
	r.Prints("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=1G CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25 srun --gres gpu:1 --gpu_cmode=mps "+
		"bash -c './show; echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE'", want+" 0=1G", "25")
}

func TestMPSGivesEachSetOfGPUsEachNodeAndEachJobADaemon(t *testing.T) {
	r := withMPS(rig.Usual(t))
	r.Write("together", together)
	other := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app hold a")
	assertServed(t, r.OK("srun -w n1 -n8 --gres gpu:2 --ntasks-per-gpu=4 --gpu_cmode=mps cuda-app ./together 8"),
		"n1-1 n1-1 n1-1 n1-1 n1-2 n1-2 n1-2 n1-2", 2)
	assertServed(t, r.OK("srun -N2 --ntasks-per-node=2 --gres gpu:1 --gpu_cmode=mps cuda-app"), "n1-1 n1-1 n2-0 n2-0", 2)
	assert.Len(t, r.N1.Daemons(), 1)
	assertServed(t, other.Finish().Out, "n1-0", 1)
}

func TestPromiseInnerStepsReachTheirOwnGPUThroughTheScriptsDaemon(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: allowMPS}, func(t *testing.T, r *rig.Rig) {
		r.Write("together", together)
		other := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
		out := r.Batch("sbatch -w n1 -n4 --gres gpu:2 --gpu_cmode=mps", `
			cuda-app ./together 4 &
			srun --overlap -n1 --gres gpu:2 cuda-app ./together 4 &
			srun --overlap -n2 --gpus-per-task=1 cuda-app ./together 4
			wait
			env -u SLURM_GPU_CMODE srun -n2 --gpus-per-task=1 cuda-app`)
		assertServed(t, out, "n1-1 n1-1 n1-1 n1-1 n1-2 n1-2", 1)
		other.Finish()
	})
}

func TestJobWideMPSIsExclusiveWithoutADaemon(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " default=previous"})
	r.N2.SetModes("SEEE")
	job := r.OK("sbatch --parsable -o out -N2 --gres gpu:1 --gpu_cmode=mps --wrap 'hold a; srun cuda-app'")
	r.Reached("a")
	modesBecome(r, "EEEE", "EEEE")
	assert.Empty(t, r.N2.Daemons())
	r.Continue("a")
	r.Ended(job)
	assertServed(t, r.Read("out"), "n1-0 n2-0", 2)
	assert.Equal(t, "SEEE", r.N2.Modes())
	r.N2.SetModes("EEEE")
}

func TestNoStepKeepsAnotherJobsDaemon(t *testing.T) {
	r := withMPS(rig.Usual(t))
	r.Write("show", "#!/bin/sh\necho ${CUDA_MPS_PIPE_DIRECTORY-none}")
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps bash -c './show >pipes; hold a'")
	const inherit = "CUDA_MPS_PIPE_DIRECTORY=$(cat pipes) srun -w n1 "
	for _, options := range []string{"", "--gres gpu:1", "--gres gpu:1 --gpu_cmode=shared"} {
		r.Prints(inherit+options+" ./show", "none")
	}
	assert.NotContains(t, []string{"none", r.Read("pipes")}, r.OK(inherit+"--gres gpu:1 --gpu_cmode=mps ./show"))
	r.Prints("CUDA_MPS_PIPE_DIRECTORY=/tmp/mine srun --gres gpu:1 --gpu_cmode=shared ./show", "/tmp/mine")
	job.Finish()
}

func TestEachRefusalUnderMPSHasAdviceThatWorks(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'hold a'")
	r.Reached("a")
	srun := "srun --overlap --jobid " + job + " --gpu_cmode="
	for _, mode := range []string{"shared", "exclusive"} {
		assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to " + mode + ": the job's MPS daemon serves it: ask for mps; " +
			"to compare modes in one job, give sbatch none, and give one to each srun in turn"}, r.Refused(srun+mode+" true"))
	}
	assertServed(t, r.OK(srun+"mps cuda-app"), "n1-0", 1)
	r.Admin(r.N1, "rm /dev/shm/gpu_cmode.*/pipes/control")
	assert.Contains(t, lines(r.Refused(srun+"mps true")...), "runs, but does not answer: submit the job again")
	r.Continue("a")
	r.Ended(job)

	job = allocate(r, "-w n1 --gres gpu:2")
	srun = "srun --overlap --jobid " + job + " --gpu_cmode="
	first := r.Hold("alice", "b", srun+"mps --gres gpu:1 hold b")
	for _, mode := range []string{"mps", "shared"} {
		assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to " + mode + ": the job's MPS daemon has only some of the task's GPUs: " +
			"use mps on the same GPUs as the job's other steps, or wait until they have ended"}, r.Refused(srun+mode+" --gres gpu:2 true"))
	}
	assertServed(t, r.OK(srun+"mps --gres gpu:1 cuda-app"), "n1-0", 1)
	first.Finish()
	assertServed(t, r.OK(srun+"mps --gres gpu:2 cuda-app"), "n1-0", 1)
	r.OK("scancel " + job)

	const bound = "srun -w n1 -n2 --gres gpu:3 --gpu_cmode=mps --gpu-bind=mask_gpu:"
	assert.Contains(t, lines(r.Refused(bound+"0x3,0x6 true")...), "sets of GPUs overlap but differ")
	assertServed(t, r.OK(bound+"0x3,0x3 cuda-app"), "n1-0 n1-0", 1)
	assertServed(t, r.OK(bound+"0x3,0x4 cuda-app"), "n1-0 n1-2", 2)
	r.Settled()
	assert.Contains(t, r.Login.Root("srun -w n1 --gres gpu:1 --gpu_cmode=mps true").Err, "a daemon of root's would serve every user")
}

func TestMPSIsForWholeGPUs(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"shard", "mps"} {
		t.Run(kind, func(t *testing.T) {
			options := sharing(kind)
			options.MIG, options.Plugin = []int{3}, allowMPS
			r := rig.Own(t, options)
			for _, gres := range []string{kind + ":10", "gpu:4"} {
				assert.Contains(t, lines(r.Refused("srun -w n1 --gres "+gres+" --gpu_cmode=mps true")...), "the daemon is for whole GPUs")
			}
			const whole = "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app"
			if kind == "mps" {
				assert.Contains(t, lines(r.Refused(whole)...), "the node has Slurm's gres/mps")
			} else {
				assertServed(t, r.OK(whole), "n1-0", 1)
			}
			assert.Equal(t, kind == "mps", strings.Contains(r.N1.Root("gpu-cmode check").Err, "n1 refuses a request for mps: the node has Slurm's gres/mps"))
		})
	}
}

func TestPromiseTaskRunsOnlyOnceItsDaemonAnswers(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " default=shared timeout=" + timeout})
	r.N1.SetModes("SSSS")
	refused := func(cause string) {
		t.Helper()
		assert.Equal(t, slices.Repeat([]string{"n1: cannot set /dev/nvidia0 to mps: " + cause}, 2), r.Refused("srun -w n1 -n2 --gres gpu:1 --gpu_cmode=mps echo ran"))
		assert.Equal(t, "SSSS", r.N1.Modes())
		assert.Empty(t, r.N1.Traces())
	}
	r.N1.MPSFault("fail")
	refused(`the MPS daemon did not start: exit status 1; it printed "no CUDA-capable device is detected", and control.log ends with "probing\nFailed to initialize"`)
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check"))
	r.N1.MPSFault("hang")
	refused("the MPS daemon did not answer within " + timeout + `; control.log ends with ""`)
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: warning: /dev/nvidia0: the last 2 MPS daemons did not start, the latest for job 2: " +
		"see slurmd's log, and try a job with mps"}, r.N1.Root("gpu-cmode check"))
	r.N1.MPSFault("")
	r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=mps true")
	for _, program := range []string{"nvidia-cuda-mps-server", "nvidia-cuda-mps-control"} {
		r.Admin(r.N1, "rm /usr/*bin/"+program)
		cause := "cannot find " + program + ": install it, or add its directory to nvidia_path="
		refused(cause)
		assert.Equal(t, cluster.Result{Err: "gpu_cmode: allow= lists mps, but: " + cause, Code: 1}, r.N1.Root("gpu-cmode check"))
	}
	assert.Zero(t, r.Login.Root("gpu-cmode check").Code)
	r.N1.SetModes("EEEE")
}
