// Package clients runs the manual's recipes with the real tools, which scripts/testing/test-clients installs.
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

const (
	page    = "docs/users.md"
	mpsPage = "docs/mps.md"
)

// start returns a cluster with Python on every host, and a ./program that notes what it sees.
func start(t *testing.T, conf ...string) *rig.Rig { return startWith(t, cluster.Options{Conf: conf}) }

func startWith(t *testing.T, options cluster.Options) *rig.Rig {
	python := os.Getenv("TEST_PYTHON")
	options.Show, options.Plugin = []string{python}, "allow=shared,exclusive,prohibited,mps"
	r := rig.Own(t, options)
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

func TestSlurmrestdsJobGetsTheModeOfItsScript(t *testing.T) {
	r := start(t)
	out := r.OK(`SOCKET=$PWD/rest.sock
		slurmrestd -a rest_auth/local -s v0.0.38 unix:$SOCKET & trap "kill $!" EXIT
		for _ in $(seq 200); do [ -S $SOCKET ] || sleep 0.1; done
		` + r.Example(page, "slurmrestd"))
	assert.Contains(t, out, `"job_id": 1`)
	assert.Equal(t, []string{"n1 Default"}, seen(r))
}

func TestPySlurmsRouteHonoursTheVariableAndElseTheDirective(t *testing.T) {
	r := start(t)
	submit := func(header, more string) {
		r.OK(`rm -f seen; /kit/pyslurm $'#!/bin/bash\n` + header + `\n./program; srun ./program' PATH=/usr/bin ` + more)
	}
	submit("#SBATCH --gpu_cmode=prohibited", "SLURM_GPU_CMODE=shared")
	assert.Equal(t, []string{"n1 Default", "n1 Default"}, seen(r))
	// Each of these is read as sbatch reads it.
	for header, mode := range map[string]string{
		"#SBATCH --gpu_cmode=prohibited": "Prohibited", `\n #\n#SBATCH -J x --gpu-c "Shared" # why`: "Default", "#SBATCH -J x # --gpu_cmode=shared": "Exclusive_Process",
	} {
		submit(header, "")
		assert.Equal(t, []string{"n1 " + mode, "n1 " + mode}, seen(r), header)
		r.OK(`rm seen; sbatch --gres gpu:1 <<<$'#!/bin/bash\n` + header + `\n./program'`)
		assert.Equal(t, []string{"n1 " + mode}, seen(r), header)
	}
	submit("#SBATCH --gpu_cmode=%sshraed", "")
	r.AllEnded()
	assert.Contains(t, r.OK("test ! -e seen && cat slurm-*.out | tr -d :"), `unknown mode "%sshraed"`)

	r.Admin(r.N1, "echo /kit/spy.so >/etc/ld.so.preload")
	submit(`#SBATCH --gpus=1\n# --gpu_cmode=shared\ntrue\n#SBATCH --gpu_cmode=shared`, "")
	assert.Equal(t, []string{"n1 Exclusive_Process", "n1 Exclusive_Process"}, seen(r))
	assert.Empty(t, r.N1.WorkerVerbs())
}

func TestMaestrosRanksKeepTheModeAsTheyEndInTurn(t *testing.T) {
	r := start(t)
	r.Write("program", `#!/bin/bash
		sleep $SLURM_LOCALID
		echo $SLURM_LOCALID $($U | sed -n $((CUDA_VISIBLE_DEVICES + 1))p) >>seen`)
	// Of the size, Maestro's own header has only the nodes.
	assert.Empty(t, r.Batch("sbatch", "#SBATCH --nodes=1\n\n"+r.Example(page, "Maestro")))
	assert.Equal(t, []string{"0 GPU-n1-3, Default", "1 GPU-n1-2, Default", "2 GPU-n1-1, Default", "3 GPU-n1-0, Default"}, seen(r))
}

// noteServer makes ./program a CUDA program, which waits until count of them have a context.
func noteServer(r *rig.Rig, count string) {
	r.Write("program", `#!/bin/bash
		cuda-app bash -c 'echo >>have; for _ in $(seq 300); do [ $(wc -l <have) = `+count+` ] || sleep 0.1; done' | sed "s/$/ $*/" >>seen`)
}

func TestMPIRanksOnEachNodeShareAnMPSServer(t *testing.T) {
	r := start(t)
	noteServer(r, "8")
	assert.Empty(t, r.Batch("sbatch", r.Example(mpsPage, "MPI ranks under MPS")))
	lines := seen(r)
	assert.Len(t, lines, 8)
	assert.Regexp(t, `^GPU-n1-0 server \d+ GPU-n1-1 server \d+ GPU-n2-0 server \d+ GPU-n2-1 server \d+ $`, strings.Join(slices.Compact(lines), ""))
}

func TestSweepRunsSideBySideOnOneGPU(t *testing.T) {
	r := start(t)
	noteServer(r, "4")
	assert.Empty(t, r.Batch("sbatch", r.Example(mpsPage, "A sweep of small trainings")))
	assert.Regexp(t, `^(GPU-n1-0 server \d+ --seed [1-4]){4}$`, strings.Join(seen(r), ""))
	assert.Equal(t, "1", r.OK("cut -d' ' -f3 seen | sort -u | wc -l"))
}

func TestSweepSpreadsOverTwoGPUs(t *testing.T) {
	r := start(t)
	noteServer(r, "4")
	assert.Empty(t, r.Batch("sbatch", r.Example(mpsPage, "A sweep over two GPUs")))
	assert.Regexp(t, `^(GPU-n1-0 server \d+ --seed [24]){2}(GPU-n1-1 server \d+ --seed [13]){2}$`, strings.Join(seen(r), ""))
}

func TestEachElementOfAnArrayPacksItsGPU(t *testing.T) {
	r := start(t)
	noteServer(r, "6")
	r.Write("job.sh", r.Example(mpsPage, "A job array of packed GPUs"))
	r.OK("sbatch job.sh")
	assert.Len(t, seen(r), 6)
	r.Prints("cut -d' ' -f5 seen | sort | xargs; grep server seen | cut -d' ' -f1,3 | sort | uniq -c | awk '{print $1}'; cat slurm-*.out", "0 1 2 3 4 5", "3", "3")
}

func TestAcceptanceScriptCountsCUDAContextsAndMPSClients(t *testing.T) {
	r := start(t)
	assert.Contains(t, r.OK("/kit/acceptance"), "\nnodes tested: n1\n15 passed, 0 failed, 0 skipped")

	r.Command("sleep", "#!/bin/sh\nexec /bin/sleep 1")
	r.N1.MPSFault("tire")
	assert.Contains(t, r.Try("/kit/acceptance -w n1").Out, `FAIL  an MPS daemon serves 100 clients, one after another: wanted "100 clients", got "50 clients"`)
	r.N1.MPSFault("")

	// A driver that forgets an idle GPU's mode, and clients that never reach their daemon.
	r.Command("sleep", "#!/bin/sh\n[ $1 != 10 ] || touch idle; exec /bin/sleep 2")
	r.Command("python3", "#!/bin/sh\nCUDA_MPS_PIPE_DIRECTORY=/none exec "+os.Getenv("TEST_PYTHON")+`/bin/python3 "$@"`)
	run := r.Login.Start("alice", "/kit/acceptance -x n2")
	r.Until("the GPU is idle", func() bool { _, err := os.Stat(r.Home("idle")); return err == nil })
	r.N1.SetModes("SEEE")
	out := run.Wait().Out
	for _, name := range []string{"a mode survives", "two processes are clients", "tasks with a GPU each"} {
		assert.Contains(t, out, "FAIL  "+name)
	}
}
