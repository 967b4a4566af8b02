package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestSecondTerminalIsToldWhatWorksOnceAScriptsDaemonHasDied(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'hold a'")
	r.Reached("a")
	kill(r, r.N1.Daemons()...)
	r.Until("the daemon has gone", func() bool { return r.N1.Daemons() == nil })
	terminal := "srun --overlap --jobid " + job
	assert.Equal(t, []string{"n1: the job's MPS daemon has died, and CUDA may find its GPUs busy: ask for shared"}, rig.Messages(r.Try(terminal+" true").Err))
	r.Prints(terminal+" --gpu_cmode=shared cuda-app", "GPU-n1-0 direct")
	r.Continue("a")
}

func TestPromiseMPSDaemonStaysUntilTheLastStepThatHoldsItEnds(t *testing.T) {
	forEach(t, "linuxproc cgroup job_container contain_spank pid_namespace", func(t *testing.T, r *rig.Rig) {
		job := withMPS(r).OK("sbatch --parsable -N2 --gres gpu:1 --gpu_cmode=mps --wrap 'hold script'")
		r.Reached("script")
		srun := "srun --overlap -N1 -w n2 --gpu_cmode=mps --jobid " + job + " "
		last := r.Hold("alice", "0", srun+"cuda-app hold 0")
		daemon := r.N2.Daemons()
		require.Len(t, daemon, 1)
		// Each step ends in another way, after the next one has joined.
		for step, end := range []func(id string){
			func(string) {},
			func(id string) { r.OK("scancel " + id) },
			func(string) { r.Admin(r.N2, "kill -9 $(pgrep -of 'hold [2]')") },
			func(string) { r.Until("its worker has ended", func() bool { return r.N2.Workers("step=3") == nil }) },
		} {
			name := fmt.Sprint(step + 1)
			next := r.Hold("alice", name, srun+"bash -c 'hold "+name+"; cuda-app'")
			end(fmt.Sprint(job, ".", step))
			assert.Empty(t, rig.Messages(last.Finish().Err))
			assert.Equal(t, daemon, r.N2.Daemons(), name)
			last = next
		}
		assertServed(t, last.Finish().Out, "n2-0", 1)
		assert.Empty(t, r.N2.Daemons())
		r.Continue("script")
	})
}

func TestPromiseMPSDaemonOutlivesTheSlurmstepdThatStartedIt(t *testing.T) {
	r := withMPS(rig.Own(t, cluster.Options{}))
	job := allocate(r, "-w n1 --gres gpu:1 --gpu_cmode=mps")
	srun := "srun --overlap --gpu_cmode=mps --jobid " + job + " "
	r.Hold("alice", "a", srun+"hold a")
	second := r.Hold("alice", "b", srun+"bash -c 'hold b; cuda-app'")
	kill(r, append(r.N1.Workers("step=0"), stepd(r, job+".0"))...)
	r.Admin(r.N1, "gpu-cmode reset")
	assertServed(t, second.Finish().Out, "n1-0", 1)
	assert.Empty(t, r.N1.Daemons())
	r.Continue("a")
	r.OK("scancel " + job)
}

func TestMPSStepsThatStartAndEndTogetherShareOneDaemon(t *testing.T) {
	r := withMPS(rig.Usual(t))
	r.Write("together", together)
	out := r.OK(`salloc -w n1 --gres gpu:1 --gpu_cmode=mps bash -c '
		for _ in 1 2 3 4 5 6; do srun --overlap cuda-app ./together 6 & done; wait
		srun --gres none find /dev/shm -name "gpu_cmode*"'`)
	assertServed(t, out, "n1-0 n1-0 n1-0 n1-0 n1-0 n1-0", 1)
	assertServed(t, r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app srun --overlap cuda-app"), "n1-0 n1-0", 1)
}

func TestStepFromASecondTerminalIsGivenTheMPSDaemonButDoesNotHoldIt(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: allowMPS}, func(t *testing.T, r *rig.Rig) {
		other := r.Hold("bob", "other", "srun -w n1 --gres gpu:1 hold other")
		job := allocate(r, "-w n1 -n2 --gres gpu:2")
		srun := "srun --overlap -n1 --jobid " + job + " "
		holder := r.Hold("alice", "a", srun+"--gres gpu:1 --gpu_cmode=mps hold a")
		starts := r.N1.Calls("nvmlInit")
		guest := r.Hold("alice", "b", srun+"--gres gpu:1 cuda-app hold b")
		wider := r.Try(srun + "-n2 --gres gpu:2 bash -c 'echo ${CUDA_MPS_PIPE_DIRECTORY-none}'") // which would hide its second GPU
		assert.Equal(t, lines("none", "none"), wider.Out)
		assert.Regexp(t, "^n1: no MPS daemon of the job has all of this step's GPUs, .*--gres=gpu:1$", lines(rig.Messages(wider.Err)...))
		r.Prints("CUDA_MPS_PIPE_DIRECTORY=/mine "+srun+"--gres gpu:1 printenv CUDA_MPS_PIPE_DIRECTORY", "/mine")
		assert.Equal(t, starts, r.N1.Calls("nvmlInit"))
		holder.Finish()
		assert.Empty(t, r.N1.Daemons())
		assertServed(t, guest.Finish().Out, "n1-1", 1)
		r.OK("scancel " + job)
		other.Finish()
	})
}

func TestPromiseTaskThatSavesItsWorkAfterACancelKeepsItsMPSDaemon(t *testing.T) {
	r := withMPS(rig.Own(t, cluster.Options{Conf: []string{fmt.Sprint("KillWait=", 30*cluster.Slowness())}}))
	r.Write("train", "#!/bin/bash\ntrap 'hold saving; cuda-app >saved; exit' TERM\nhold training & wait")
	// The script ends at once, and leaves its step behind.
	job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'srun ./train & wait'")
	r.Reached("training")
	r.OK("scancel " + job)
	r.Reached("saving")
	r.Until("the script's worker has gone", func() bool { return r.N1.Workers("step=4294967291") == nil })
	r.Continue("saving")
	r.Ended(job)
	assertServed(t, r.Read("saved"), "n1-0", 1)
}

func TestPromiseWaitForChildrenDoesNotWaitForTheMPSDaemon(t *testing.T) {
	forEach(t, "wait_for_children", func(t *testing.T, r *rig.Rig) {
		withMPS(r).Prints("srun --gres gpu:1 --gpu_cmode=mps echo --wait-for db", "--wait-for db")
		assertServed(t, r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=mps --wait-for-children bash -c '(sleep 3; cuda-app) &'"), "n1-0", 1)
	})
}

func TestMPSLogsGoWhereTheJobSaysAndStay(t *testing.T) {
	r := withMPS(rig.Usual(t))
	const srun = " srun -w n1 --gres gpu:1 --gpu_cmode=mps "
	job := r.OK(`CUDA_MPS_LOG_DIRECTORY='my $(logs)/-x' srun -w n1 -n2 --gpus-per-task=1 --gpu_cmode=mps cuda-app printenv SLURM_JOB_ID | tail -1`)
	r.Prints(`cd my*/-x; stat -c '%U %n' mps.*/*.log`, strings.Split(strings.ReplaceAll(
		"alice mps.J.0.n1.nvidia0/control.log,alice mps.J.0.n1.nvidia0/server.log,alice mps.J.0.n1.nvidia1/control.log,alice mps.J.0.n1.nvidia1/server.log",
		"J", job), ",")...)

	r.OK("ln -s /etc link; touch file")
	for path, cause := range map[string]string{"/etc": "Permission denied", "link": "Permission denied", "file": "Not a directory", strings.Repeat("a/", 900): "the path is too long"} {
		result := r.Try("CUDA_MPS_LOG_DIRECTORY=" + path + srun + "-n2 cuda-app")
		assertServed(t, result.Out, "n1-0 n1-0", 1)
		assert.Regexp(t, `^n1: the MPS daemon's logs are not kept: cannot write to CUDA_MPS_LOG_DIRECTORY=".*": `+cause+"$", lines(rig.Messages(result.Err)...))
	}
	assert.Equal(t, []string{"n1: CUDA_MPS_LOG_DIRECTORY has no effect, since the job's MPS daemon runs already: set it before you submit the job"},
		rig.Messages(r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=mps", "CUDA_MPS_LOG_DIRECTORY=late srun true")))
	assert.Empty(t, r.Batch("CUDA_MPS_LOG_DIRECTORY=$PWD/early sbatch -w n1 --gres gpu:1 --gpu_cmode=mps", "srun true"))

	r.Write("job.sh", "#!/bin/sh\n#SBATCH --export=NONE --gres=gpu:1 --gpu_cmode=mps -N2\nmkdir sub; cd sub; srun true")
	r.OK(r.Example("docs/mps.md", "Logs"))
	r.AllEnded()
	r.Prints("ls logs/*/control.log | wc -l", "2")

	r.N1.MPSFault("fail")
	assert.Contains(t, lines(r.Refused("CUDA_MPS_LOG_DIRECTORY=failed"+srun+"true")...), "Failed to initialize")
	r.Prints("tail -qn1 failed/*/control.log", "Failed to initialize")
	r.N1.MPSFault("")
	r.OK(srun + "true")
}

func TestRelativeMPSLogDirectoryIsInTheTasksDirectoryAlsoInsideAContainer(t *testing.T) {
	forEach(t, "job_container contain_spank pid_namespace", func(t *testing.T, r *rig.Rig) {
		withMPS(r).OK("mkdir other")
		assert.Empty(t, r.Batch("CUDA_MPS_LOG_DIRECTORY=logs sbatch --gres gpu:1 --gpu_cmode=mps", "true"))
		r.OK("CUDA_MPS_LOG_DIRECTORY=logs srun --chdir=$PWD/other --gres gpu:1 --gpu_cmode=mps true")
		r.Prints("ls logs/*/control.log other/logs/*/control.log | wc -l", "2")
	})
}

func TestDeathOfAnMPSDaemonIsReportedAndItsAdviceWorks(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := r.OK("sbatch --parsable -o out -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'hold script'")
	r.Reached("script")
	srun := "srun --overlap --jobid " + job + " --gpu_cmode="
	step := r.Hold("alice", "a", srun+"mps cuda-app hold a")
	pid := r.N1.Daemons()[0]
	kill(r, pid)
	r.Until("the daemon has gone", func() bool { return r.N1.Daemons() == nil })

	assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "exclusive, mps (! pid "+pid+" has died)")
	assert.Regexp(t, `gpu_cmode.\d+",\s+"ok": false`, r.Admin(r.N1, "gpu-cmode status --json"))
	check := r.N1.Root("gpu-cmode check && gpu-cmode reset")
	assert.Zero(t, check.Code)
	assert.Contains(t, check.Err, "warning: /dev/nvidia0: the MPS daemon of job "+job+" has died")
	assert.Zero(t, r.N1.Root("pgrep -f 'mps-[s]erver'").Code, "the server may still be at work")

	assert.Regexp(t, "has died, .*: cancel the job's other sruns, or wait until they have ended, and then ask for shared$", lines(r.Refused(srun+"mps true")...))
	died := "n1: the MPS daemon of job " + job + " on /dev/nvidia0 has died"
	assert.Contains(t, step.Finish().Err, died)
	assert.Contains(t, r.N1.Log(), died)
	assert.Regexp(t, "has died, .*: ask for shared, or submit the job again$", lines(r.Refused(srun+"mps true")...))
	r.Prints(srun+"shared bash -c '$Q; echo ${CUDA_MPS_PIPE_DIRECTORY-none}'", shared, "none")
	r.Continue("script")
	r.Ended(job)
	assert.Contains(t, r.Read("out"), died)

	// With no script to hold the dead one, the next step gets a new daemon.
	job = allocate(r, "-w n1 --gres gpu:1")
	srun = "srun --overlap --jobid " + job + " --gpu_cmode=mps "
	step = r.Hold("alice", "b", srun+"cuda-app hold b")
	kill(r, r.N1.Daemons()...)
	assert.Regexp(t, "has died, .*: cancel the job's other sruns, or wait until they have ended$", lines(r.Refused(srun+"true")...))
	step.Finish()
	assertServed(t, r.OK(srun+"cuda-app"), "n1-0", 1)
	r.OK("scancel " + job)
}

func TestScriptThatStartsItsOwnMPSDaemonFaresAsTheManualSays(t *testing.T) {
	r := withMPS(rig.Usual(t))
	const sbatch = "sbatch -w n1 -n2 --gres gpu:1 --gpu_cmode=mps"
	const replaced = "n1: CUDA_MPS_PIPE_DIRECTORY is replaced, since mode mps gives the job a daemon: do not set it, and start no daemon yourself"
	assert.Equal(t, []string{replaced}, rig.Messages(r.Batch("CUDA_MPS_PIPE_DIRECTORY=/tmp/mine "+sbatch, "srun true")))

	const script = "nvidia-cuda-mps-control -d; srun cuda-app; echo quit | nvidia-cuda-mps-control"
	out := r.Batch(sbatch, script)
	assert.Regexp(t, `(?s)^An instance of this daemon is already running\n(GPU-n1-0 server \d+\n){2}.* has died`, out)
	out = r.Batch(sbatch, "export CUDA_MPS_PIPE_DIRECTORY=$PWD/mine; "+script)
	assert.Equal(t, []string{replaced}, rig.Messages(out))
	assert.Equal(t, 2, strings.Count(out, " server "))
}

func TestTaskWithAllOfItsMPSDaemonsGPUsSeesNumbers(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: allowMPS}, func(t *testing.T, r *rig.Rig) {
		other := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
		r.Write("show", "#!/bin/bash\necho $CUDA_VISIBLE_DEVICES $(cuda-app | cut -d' ' -f1)")
		r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=mps ./show", "0 GPU-n1-1")
		out := r.Batch("sbatch -w n1 -n2 --gres gpu:2 --gpu_cmode=mps", "./show; srun -n1 --gres gpu:2 ./show; srun --gpus-per-task=1 ./show")
		assert.Equal(t, []string{"0,1 GPU-n1-1", "0,1 GPU-n1-1", "GPU-n1-1 GPU-n1-1", "GPU-n1-2 GPU-n1-2"}, slices.Sorted(strings.SplitSeq(out, "\n")))
		r.Write("program", r.Read("show"))
		advice := strings.TrimSpace(r.Example("docs/mps.md", "UUIDs in CUDA_VISIBLE_DEVICES"))
		out = r.Batch("sbatch -w n1 -n5 --gres gpu:2 --gpu_cmode=mps", advice+" | sort")
		assert.Equal(t, lines("0 GPU-n1-1", "0 GPU-n1-1", "0 GPU-n1-1", "1 GPU-n1-2", "1 GPU-n1-2"), out)
		other.Finish()
	})
}
