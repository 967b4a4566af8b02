// Package clients runs the recipes of docs/users.md. scripts/testing/test-clients installs the clients.
package clients

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

const page = "docs/users.md"

// start returns a cluster with Python on every host, and a ./program that notes what it sees.
func start(t *testing.T) *rig.Rig {
	python := os.Getenv("TEST_PYTHON")
	r := rig.Own(t, cluster.Options{Show: []string{python}})
	r.Command("python3", "#!/bin/sh\nexec "+python+`/bin/python3 "$@"`)
	r.Write("program", "#!/bin/bash\necho $(hostname) $("+cluster.Q+") >>seen")
	return r
}

func seen(r *rig.Rig) []string {
	r.AllEnded()
	return slices.Sorted(strings.SplitSeq(r.Read("seen"), "\n"))
}

func TestDaskWorkersShareOneGPU(t *testing.T) {
	r := start(t)
	r.Write("main.py", r.Example(page, "Dask")+`
import os, subprocess
from distributed import Client
with cluster, Client(cluster) as client:
    client.wait_for_workers(3, timeout=100)
    pids = client.run(lambda: subprocess.check_call("./program") or os.getpid())
    print(len(set(pids.values())))`)
	r.Prints("python3 main.py", "3")
	assert.Equal(t, slices.Repeat([]string{"n1 Default"}, 3), seen(r))
}

func TestSubmititsSpellingIsHonoured(t *testing.T) {
	r := start(t)
	r.Write("main.py", r.Example(page, "submitit")+`
import subprocess
print(executor.submit(subprocess.check_call, "./program").results())`)
	r.Prints("SUBMITIT_LOG_LEVEL=error python3 main.py", "[0, 0]") // it would warn that there is no sacct
	assert.Equal(t, []string{"n1 Default", "n1 Default"}, seen(r))
	r.Prints("grep -h -- -cmode logs/*.sh", "#SBATCH --gpu-cmode=shared")
}

func TestOpenMPIRanksOnBothNodesShareTheirGPUs(t *testing.T) {
	r := start(t)
	const network = "OMPI_MCA_oob_tcp_if_include=lo " // which Open MPI would pass over
	assert.Empty(t, r.Batch(network+"sbatch", r.Example(page, "Open MPI")))
	assert.Equal(t, []string{"n1 Default", "n1 Default", "n2 Default", "n2 Default"}, seen(r))
}

func TestSlurmrestdPassesTheVariable(t *testing.T) {
	r := start(t)
	out := r.OK(`SOCKET=$PWD/rest.sock
		slurmrestd -a rest_auth/local -s v0.0.38 unix:$SOCKET & trap "kill $!" EXIT
		for _ in $(seq 200); do [ -S $SOCKET ] || sleep 0.1; done
		` + r.Example(page, "slurmrestd"))
	assert.Contains(t, out, `"job_id": 1`)
	assert.Equal(t, []string{"n1 Default"}, seen(r))
}

func TestPySlurmsRouteHonoursTheVariableButNotTheDirective(t *testing.T) {
	r := start(t)
	const submit = `/kit/pyslurm $'#!/bin/bash\n#SBATCH --gpu_cmode=prohibited\n./program' PATH=/usr/bin`
	r.OK(submit + " SLURM_GPU_CMODE=shared")
	assert.Equal(t, []string{"n1 Default"}, seen(r))
	r.OK("rm seen; " + submit)
	assert.Equal(t, []string{"n1 Exclusive_Process"}, seen(r))
}

func TestMaestrosRanksKeepTheModeAsTheyEndInTurn(t *testing.T) {
	r := start(t)
	r.Write("program", `#!/bin/bash
		sleep $SLURM_LOCALID
		echo $SLURM_LOCALID $($U | sed -n $((CUDA_VISIBLE_DEVICES + 1))p) >>seen`)
	assert.Empty(t, r.Batch("sbatch", "#SBATCH --nodes=1\n#SBATCH --ntasks=4\n\n"+r.Example(page, "Maestro")))
	assert.Equal(t, []string{"0 GPU-n1-3, Default", "1 GPU-n1-2, Default", "2 GPU-n1-1, Default", "3 GPU-n1-0, Default"}, seen(r))
}

func TestAcceptanceScriptCountsCUDAContexts(t *testing.T) {
	r := start(t)
	for _, node := range r.Nodes() {
		r.Admin(node, "cp /kit/libcuda.so.1 /usr/lib")
	}
	assert.Contains(t, r.OK("/kit/acceptance"), "\n10 passed, 0 failed, 0 skipped")
}
