package clients

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/rig"
)

const adopt = "account required pam_slurm_adopt.so"

// withEachShm runs a test where jobs share the node's /dev/shm, and where each has its own.
func withEachShm(t *testing.T, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	t.Run("shared", func(t *testing.T) { test(t, start(t)) })
	t.Run("private", func(t *testing.T) { test(t, start(t, "JobContainerType=job_container/tmpfs")) })
}

func assertTwoClientsOnEachNode(t *testing.T, r *rig.Rig) {
	t.Helper()
	lines := seen(r)
	assert.Len(t, lines, 4)
	assert.Regexp(t, `^GPU-n1-0 server \d+ GPU-n2-0 server \d+ $`, strings.Join(slices.Compact(lines), ""))
	r.OK("rm seen have")
}

// useMPICH does what a site's "module load mpich" would. Debian's default is Open MPI.
func useMPICH(r *rig.Rig) {
	r.OK("mkdir mpich; ln -s /usr/bin/mpiexec.mpich mpich/mpiexec; ln -s /usr/bin/hydra_pmi_proxy mpich")
}

func TestRanksOfMPICHAndOpenMPIAreClientsOnBothNodes(t *testing.T) {
	withEachShm(t, func(t *testing.T, r *rig.Rig) {
		noteServer(r, "4")
		useMPICH(r)
		script := r.Example(mpsPage, "MPICH under MPS")
		assert.Empty(t, r.Batch("PATH=$PWD/mpich:$PATH sbatch", script))
		assertTwoClientsOnEachNode(t, r)
		assert.Empty(t, r.Batch("OMPI_MCA_oob_tcp_if_include=lo sbatch", strings.Replace(script, "mpiexec", "mpirun -x CUDA_MPS_PIPE_DIRECTORY", 1)))
		assertTwoClientsOnEachNode(t, r)
	})
}

func TestRanksOverSSHAreClientsOnBothNodes(t *testing.T) {
	withEachShm(t, func(t *testing.T, r *rig.Rig) {
		noteServer(r, "4")
		useMPICH(r)
		r.StartSSH(adopt)
		assert.Empty(t, rig.Messages(r.Batch("PATH=$PWD/mpich:$PATH sbatch", r.Example(mpsPage, "Ranks over ssh"))))
		assertTwoClientsOnEachNode(t, r)
	})
}

func TestLoginOverSSHIsAClientOnlyOfRootsLink(t *testing.T) {
	withEachShm(t, func(t *testing.T, r *rig.Rig) {
		r.StartSSH(adopt)
		job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'cuda-app hold a'")
		r.Reached("a")
		assert.Equal(t, "CUDA error 46", r.Try("ssh n1 cuda-app").Out)
		line := r.Example(mpsPage, "Logins over ssh")
		r.Write(".bashrc", line)
		assert.Contains(t, r.OK("ssh n1 cuda-app"), "GPU-n1-0 server")
		r.Admin(r.N1, "mv .bashrc /etc/profile.d/gpu_cmode.sh")
		assert.Contains(t, r.OK("echo cuda-app | ssh -T n1"), "GPU-n1-0 server")
		r.Continue("a")
		r.Ended(job)

		job = r.OK("sbatch --parsable -w n1 --gres gpu:1 --wrap 'hold b'")
		r.Reached("b")
		assert.Zero(t, r.N1.Start("bob", "ln -s /dev/shm /dev/shm/gpu_cmode."+job).Wait().Code)
		assert.Contains(t, r.OK("echo 'echo job $SLURM_JOB_ID ${CUDA_MPS_PIPE_DIRECTORY-none}' | ssh -T n1"), "job "+job+" none")
		r.Admin(r.N1, "rm /dev/shm/gpu_cmode."+job)
		r.Continue("b")
	})
}

func TestUserCanSeeWhichProgramsAreClients(t *testing.T) {
	r := start(t)
	r.Write("clients", r.Example(mpsPage, "Is my program a client?"))
	out := strings.Fields(r.OK(`srun --gres gpu:1 --gpu_cmode=mps cuda-app bash -c 'echo $$; sh clients' | tail -n +2`))
	assert.Equal(t, []string{out[0], out[0]}, out)

	// With a daemon for each GPU, from a second terminal.
	r.Write("program", "#!/bin/bash\nexec cuda-app bash -c 'echo $$ >>$SLURMD_NODENAME; hold a'")
	r.Write("job.sh", r.Example(mpsPage, "MPI ranks under MPS"))
	job := r.OK("sbatch --parsable job.sh")
	r.Until("all ranks on n1 run", func() bool { return r.Run("wc -l <n1").Out == "4" })
	assert.ElementsMatch(t, strings.Fields(r.Read("n1")), strings.Fields(r.Try("srun --overlap -N1 -n1 -w n1 --jobid "+job+" sh clients").Out))
	r.Continue("a")
}

func TestOneJobTimesAProgramUnderBothModes(t *testing.T) {
	r := start(t)
	r.Write("program", "#!/bin/bash\necho $SLURM_STEP_GPU_CMODE $(cuda-app | cut -d' ' -f2) >>seen")
	assert.Equal(t, 2, strings.Count(r.Batch("sbatch", r.Example(mpsPage, "Is it faster?")), "real"))
	assert.Equal(t, []string{"mps server", "shared direct"}, slices.Compact(seen(r)))
}

func TestSecondTerminalUnderTheMPIRecipeIsToldWhatWorks(t *testing.T) {
	r := start(t)
	r.Write("program", "#!/bin/bash\nexec cuda-app hold $SLURMD_NODENAME")
	r.Write("job.sh", r.Example(mpsPage, "MPI ranks under MPS"))
	terminal := "srun --overlap -N1 -n1 -w n1 --jobid " + r.OK("sbatch --parsable job.sh")
	r.Reached("n1")
	messages := rig.Messages(r.Try(terminal + " cuda-app").Err)
	assert.Regexp(t, "^n1: no MPS daemon .* as with --gres=gpu:1$", strings.Join(messages, "|"))
	assert.Contains(t, r.OK(terminal+" --gres=gpu:1 cuda-app"), "GPU-n1-0 server")
	r.Continue("n1")
	r.Continue("n2")
}

func TestSharedWorksAfterTheRecipeForSSHAndADeadDaemon(t *testing.T) {
	r := start(t)
	useMPICH(r)
	r.StartSSH(adopt)
	r.Write("program", "#!/bin/bash\necho quit | nvidia-cuda-mps-control &>/dev/null || true")
	out := r.Batch("PATH=$PWD/mpich:$PATH sbatch", r.Example(mpsPage, "Ranks over ssh")+"srun --gpu_cmode=shared cuda-modes")
	assert.Contains(t, out, "has died")
	assert.Equal(t, 4, strings.Count(out, "modes shared"), out)
}
