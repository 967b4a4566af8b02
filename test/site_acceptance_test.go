package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// These clusters have no Python, and so no CUDA test. test/clients has one that does.

func TestAcceptanceScriptTellsAHealthyClusterFromABrokenOne(t *testing.T) {
	r := rig.Usual(t)
	result := r.Try("/kit/acceptance -p all")
	assert.Equal(t, 3, result.Code)
	assert.Regexp(t, "\nnodes tested: n1\n9 passed, 0 failed, 6 skipped\nINCOMPLETE: no CUDA test ran on n1,.*\n\nReport:", result.Out)
	assert.Regexp(t, `\n  Slurm [\d.]+, GPU Stand-in GPU, driver 0.0, cgroup `+map[bool]string{false: "v1", true: "v2"}[cluster.CgroupV2()]+
		`\n  a step takes \d+ ms with no request, and \d+ ms with --gpu_cmode=shared, which so adds -?\d+ ms`+
		`\n  the worker of a step has \d+ kB resident\n  9 tests passed, 0 failed, 6 skipped$`, result.Out)

	r.N2.Faults("nvmlDeviceSetComputeMode -1 error 3")
	result = r.Try("/kit/acceptance -x n1")
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Out, `FAIL  srun --gres gpu:1 --gpu_cmode=shared: wanted "Default", got ""`)
	assert.Contains(t, result.Out, "skip  srun -N 2")
}

func TestAcceptanceScriptFailsIfItsBatchJobDrainsANode(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{"Epilog=/cluster/bin/epilog"}, Commands: map[string]string{
		"epilog": "#!/bin/sh\n! /usr/bin/scontrol show job $SLURM_JOB_ID | /bin/grep -q BatchFlag=1",
	}})
	result := r.Try("/kit/acceptance")
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Out, `FAIL  a batch job with a request leaves its nodes in service: wanted "", got "n1: Epilog error"`)
	r.Admin(r.Login, "scontrol update node=n1 state=resume")
	require.NoError(t, r.N1.RestartSlurmd()) // or the node would count as silent until Slurm's next ping
}

func TestAcceptanceScriptTestsEachNodeByItsOwnSettings(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so allow=shared node_allow=shared,prohibited,mps:n1 node_default=shared:n[1-2]")
	r.N1.SetModes("SSSS")
	r.N2.SetModes("EEEE") // nobody has run reset there
	result := r.Try("/kit/acceptance -w n1,n2")
	n1, n2, _ := strings.Cut(result.Out, "node  n2\n")
	assert.Contains(t, n1, "pass  with no request, a GPU is back in its default mode, Default")
	assert.Contains(t, n1, "pass  srun --gres gpu:1 --gpu_cmode=prohibited")
	assert.Contains(t, n1, "one MPS server: the node lacks python3")
	assert.NotContains(t, n1, "FAIL")
	assert.Contains(t, n2, `FAIL  with no request, a GPU is back in its default mode, Exclusive_Process: wanted "Exclusive_Process", got "Default"`)
	assert.Contains(t, n2, "skip  srun --gres gpu:1 --gpu_cmode=prohibited: the mode is not allowed there")
	assert.Contains(t, n2, "one MPS server: mps is not allowed there")
	assert.Contains(t, n2, "pass  srun -N 2")
	assert.Contains(t, n2, "nodes tested: n1 n2\n")
	assert.Contains(t, r.Login.Root("/kit/acceptance -wn1").Out, "one MPS server: root gets no daemon")
	r.AllEnded()
	r.N1.SetModes("EEEE")
	r.N2.SetModes("EEEE")
}

func TestAcceptanceScriptTakesEachFormOfANodeListAndSaysWhatItWaitsFor(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so allow=none") // which makes it quick
	r.Write("nodes", "n2\r\n\r\n# more\r\nn1\r\nn2")
	for _, form := range []string{"--nodelist=n2,n1", "--nodelist 'n[2,1]' -p all", "--nodef=nodes", "-w ./nodes"} {
		result := r.Try("/kit/acceptance " + form)
		assert.Regexp(t, "\nnodes tested: n2 n1\n1 passed, 0 failed, .*\nINCOMPLETE", result.Out, form)
	}
	assert.Contains(t, r.OK("/kit/acceptance --help"), "usage: acceptance")
	for _, form := range []string{"-w", "--nodelist=", "-F missing", "-w 'n[1-'"} {
		assert.Equal(t, 2, r.Try("/kit/acceptance "+form).Code, form)
	}

	other := r.Hold("bob", "a", "srun -w n1 --gres gpu:4 hold a")
	run := r.Login.Start("alice", "/kit/acceptance -w n1 >out")
	r.Until("it names the job", func() bool { return r.Run("grep '^wait  for job .*PENDING' out").Code == 0 })
	other.Finish()
	run.Wait()
}

func TestAcceptanceScriptPassesOnEachKindOfHealthySite(t *testing.T) {
	t.Parallel()
	shards := sharing("shard")
	shards.Plugin = "default=exclusive"
	for name, c := range map[string]struct {
		cluster.Options
		modes  string // of n1, whose first GPU another job has
		passed int
	}{
		"Slurm's defaults":     {cluster.Options{Conf: noContain.Conf, NoDeviceCgroup: true, Plugin: "default=previous"}, "PESS", 7},
		"default=shared":       {cluster.Options{Plugin: "default=shared", NoDeviceCgroup: true}, "SSSS", 6},
		"default=prohibited":   {cluster.Options{Plugin: "default=prohibited"}, "PPPP", 7},
		"shards":               {shards, "SSSS", 6},
		"Lua on a submit host": {cluster.Options{PrepareLogin: "cp /kit/lua.so /usr/lib/*/slurm-wlm/gpu_cmode.so"}, "EEEE", 7},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, c.Options)
			r.Command("sleep", "#!/bin/sh\n[ $1 = 10 ] || exec /bin/sleep $1")
			r.N1.SetModes(c.modes)
			other := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
			assert.Contains(t, r.Try("/kit/acceptance -w n1").Out, fmt.Sprintf("\n%d passed, 0 failed", c.passed))
			other.Finish()
			r.AllEnded()
			assert.Equal(t, c.modes, r.N1.Modes())
			r.N1.SetModes("EEEE")
		})
	}
}
