package clients

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// These are the cells of TestPromiseRequestIsMetOrRefused that need MPI. None may refuse.
func TestRequestIsMetForTheRanksOfMpirunAndMpiexec(t *testing.T) {
	t.Parallel()
	for _, flags := range []string{"", "Alloc", "contain"} {
		for _, noDeviceCgroup := range []bool{false, true} {
			t.Run(fmt.Sprint("PrologFlags=", flags, ",noDeviceCgroup=", noDeviceCgroup), func(t *testing.T) {
				r := startWith(t, cluster.Options{Conf: []string{"PrologFlags=" + flags}, NoDeviceCgroup: noDeviceCgroup})
				useMPICH(r)
				for _, launcher := range []string{"OMPI_MCA_oob_tcp_if_include=lo mpirun", "PATH=$PWD/mpich:$PATH mpiexec"} {
					for _, sbatch := range []string{"sbatch --gpu_cmode=shared", "SLURM_GPU_CMODE=shared sbatch"} {
						for _, gpus := range []string{"--gres=gpu:1", "--exclusive"} {
							output := r.Batch(sbatch+" -N2 --ntasks-per-node=2 "+gpus, launcher+" cuda-modes")
							allowed := []rig.Verdict{rig.Met}
							if !noDeviceCgroup && gpus == "--exclusive" {
								allowed = append(allowed, rig.NoGPU) // the device cgroup leaves an srun no GPU
							}
							assert.Contains(t, allowed, rig.Judge(output, "shared", 4), "%s %s; %s\n%s", sbatch, gpus, launcher, output)
						}
					}
				}
			})
		}
	}
}
