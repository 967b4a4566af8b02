package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseSrunInAScriptWithMPSDoesTheSameOnEveryNode(t *testing.T) {
	forEach(t, "cgroup job_container pid_namespace", func(t *testing.T, r *rig.Rig) {
		withMPS(r).Write("rank", "#!/bin/bash\nPATH=/usr/bin:/cluster/bin; cuda-app >>ranks; echo $CUDA_MPS_PIPE_DIRECTORY >>pipes; hold $SLURMD_NODENAME")
		for options, gpus := range map[string]string{
			"--ntasks-per-node=4":               "n1-0 n1-0 n1-1 n1-1 n2-0 n2-0 n2-1 n2-1",
			"--ntasks-per-node=2 --export=NONE": "n1-0 n1-0 n2-0 n2-0", // no rank has the second GPU
		} {
			out := r.Batch("sbatch -N2 --gres gpu:2 --gpu_cmode=mps "+options, `PATH=/usr/bin
				srun --gpu-bind=single:2 ./rank &
				until [ -e n1.up ] && [ -e n2.up ] || ! kill -0 $!; do sleep 0.1; done
				srun --overlap -n2 --ntasks-per-node=1 /usr/bin/cuda-app; touch n1.go n2.go; wait; echo $CUDA_MPS_PIPE_DIRECTORY >>pipes`)
			assertServed(t, out, "n1-0 n2-0", 2)
			assertServed(t, r.Read("ranks"), gpus, 2)
			assert.Regexp(t, `^/dev/shm/gpu_cmode\.\d+$`, r.OK("sort -u pipes; rm pipes ranks n?.up n?.go"))
		}
	})
}

func TestPromiseNameThatAnotherUserHasTakenHarmsNoMPSJob(t *testing.T) {
	r := withMPS(rig.Own(t, cluster.Options{}))
	job := allocate(r, "-w n1 --gres gpu:1")
	name := "/dev/shm/gpu_cmode." + job
	bobs := r.N1.Start("bob", "CUDA_MPS_PIPE_DIRECTORY="+name+" nvidia-cuda-mps-control -d &>/dev/null; ls "+name).Wait()
	require.Contains(t, bobs.Out, "control")
	out := r.OK("srun --gpu_cmode=mps --jobid " + job + ` bash -c 'ps -o user= -p $(cuda-app | cut -d" " -f3); echo $CUDA_MPS_PIPE_DIRECTORY'`)
	assert.Equal(t, lines("alice", name), out)
	after := r.N1.Start("bob", "cd "+name+".taken.*; ls; printf 'get_server_list\nquit\n' | CUDA_MPS_PIPE_DIRECTORY=$PWD nvidia-cuda-mps-control; rm -r $PWD").Wait()
	assert.Equal(t, bobs, after, "bob's daemon has its files, and has never had a client")
	r.OK("scancel " + job)
}

func TestPromiseMPSWorksWhereTheUserOwnsDevShm(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	for _, mode := range []string{"700", "1777"} {
		r.Plugstack("required /kit/usershm.so " + mode + "\nrequired gpu_cmode.so " + allowMPS)
		job := r.OK("sbatch --parsable -o out -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'stat -c %U /dev/shm >owner; cuda-app; srun cuda-app hold " + mode + "'")
		r.Reached(mode)
		assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "exclusive, mps (pid ")
		r.Continue(mode)
		r.Ended(job)
		assert.Equal(t, "alice", r.Read("owner"))
		assertServed(t, r.Read("out"), "n1-0 n1-0", 1)
		assert.Empty(t, r.Admin(r.N1, "ls -A /run/usershm."+job))
	}
}

func TestStepThatHoldsNoDaemonNeverReachesAnotherGPU(t *testing.T) {
	withAndWithoutDeviceCgroup(t, cluster.Options{Plugin: allowMPS}, func(t *testing.T, r *rig.Rig) {
		neighbour := r.Hold("bob", "other", "srun -w n1 --gres gpu:1 hold other")
		job := allocate(r, "-w n1 -n4 --gres gpu:2")
		srun := "srun -n1 --exact --gres gpu:1 --jobid " + job
		first := r.Hold("alice", "a", srun+" --gpu_cmode=mps hold a")
		terminal := r.Hold("alice", "b", srun+" --overlap bash -c 'cuda-app; hold b; cuda-app'")
		first.Finish()
		r.Hold("alice", "c", srun+" hold c") // so that the next step gets the job's other GPU
		r.Hold("alice", "d", srun+" --gpu_cmode=mps hold d")
		assert.Regexp(t, `^GPU-n1-1 server \d+\nGPU-n1-1 direct$`, terminal.Finish().Out)
		r.OK("scancel " + job)
		neighbour.Finish()
	})
}

func TestJobWithMPSHasOneDaemonOnlyWhereItsScriptRuns(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := r.OK("sbatch --parsable -N2 --ntasks-per-node=2 --gres gpu:2 --gpu_cmode=mps --wrap 'hold script'")
	r.Reached("script")
	srun := "srun -N1 -n1 --exact --jobid " + job
	assert.Contains(t, lines(r.Refused(srun+" -w n1 --gpu_cmode=shared true")...), "the job's MPS daemon serves it")
	r.Prints(srun+" -w n2 --gpu_cmode=shared cuda-modes", "modes shared shared")

	r.Hold("alice", "a", srun+" -w n2 --gres gpu:1 hold a")
	assert.Contains(t, lines(r.Refused(srun+" -w n2 --overlap --gres gpu:2 --gpu_cmode=mps true")...), "has only some of the task's GPUs")
	terminal := r.Try(srun + " -w n2 --overlap --gres gpu:2 true")
	assert.Zero(t, terminal.Code)
	assert.Contains(t, terminal.Err, "no MPS daemon of the job has all of this step's GPUs")
	r.Hold("alice", "b", srun+" -w n2 --gres gpu:1 hold b")
	assert.Len(t, r.N2.Daemons(), 2)
	r.OK("scancel " + job)
}
