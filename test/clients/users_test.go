package clients

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// twoProcesses makes ./program need two contexts on its GPU.
func twoProcesses(r *rig.Rig) { r.Write("program", "#!/bin/bash\ncuda-app cuda-app") }

const twoContexts = "GPU-n1-0 direct\nGPU-n1-0 direct"

func TestPlainScriptAndInteractiveShellGetShared(t *testing.T) {
	r := start(t)
	twoProcesses(r)
	assert.Equal(t, twoContexts, r.Batch("sbatch", r.Example(page, "A batch script")))
	r.Write("shell", r.Example(page, "An interactive shell"))
	r.OK(`echo './program >out; exit' | script -qec 'bash shell' /dev/null`)
	assert.Equal(t, twoContexts, r.Read("out"))
}

func TestTwoJupyterKernelsShareOneGPU(t *testing.T) {
	r := start(t)
	r.OK("mkdir -p .ipython/profile_default/startup")
	r.Write(".ipython/profile_default/startup/gpu.py", `import os; os.system("cuda-app hold kernel >>seen &")`)
	r.Write("job.sh", r.Example(page, "Jupyter"))
	job := r.OK("PATH=$PATH:" + os.Getenv("TEST_PYTHON") + "/bin JUPYTER_TOKEN=test sbatch --parsable job.sh")
	const newKernel = "curl --silent --fail -X POST 'http://127.0.0.1:8888/api/kernels?token=test'"
	for range 2 {
		r.Until("Jupyter starts a kernel", func() bool { return r.Run(newKernel).Code == 0 })
	}
	r.Until("both kernels have tried the GPU", func() bool { return r.Run("wc -l <seen").Out == "2" })
	assert.Equal(t, twoContexts, r.Read("seen"))
	r.OK("scancel " + job)
}

func TestVariableThatAScriptSetsChangesOnlyItsLaterSteps(t *testing.T) {
	assert.Equal(t, "modes exclusive\nmodes shared\nmodes exclusive",
		start(t).Batch("sbatch --gres gpu:1", "export SLURM_GPU_CMODE=shared; cuda-modes; srun cuda-modes; cuda-modes"))
}

func TestJobThatAlreadyRunsCanBeRescued(t *testing.T) {
	r := start(t)
	twoProcesses(r)
	for gpus, more := range map[string]string{"--gres=gpu:1": "", "--exclusive": " --gres=gpu:4"} {
		job := r.OK("rm -f a.*; sbatch --parsable -o out -w n1 " + gpus + " --wrap 'hold a; srun --overlap true && ./program'")
		r.Reached("a")
		rescue := r.Login.Start("alice", strings.Replace(r.Example(page, "A job that already runs"), "4211", job+more, 1))
		r.Until("the GPU is shared", func() bool { return r.N1.Modes()[0] == 'S' })
		r.Continue("a")
		r.Ended(job)
		rescue.Wait()
		assert.Equal(t, twoContexts, r.Read("out"), gpus)
	}
}

func TestOptionWinsOverASitesOwnProlog(t *testing.T) {
	const script = "#!/bin/sh\n/usr/bin/nvidia-smi -i \"$SLURM_JOB_GPUS\" -c 3"
	r := startWith(t, cluster.Options{
		Conf: []string{"Prolog=/cluster/bin/modes", "Epilog=/cluster/bin/modes"}, Commands: map[string]string{"modes": script},
	})
	r.Plugstack("required gpu_cmode.so")
	r.N1.SetModes("SEEE")
	assert.Equal(t, "modes shared\nmodes shared", r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", "cuda-modes; srun cuda-modes"))
	r.Prints("srun -w n1 --gres gpu:1 cuda-modes", "modes exclusive")
}
