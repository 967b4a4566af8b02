package worker

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

func TestOnlyTheBatchStepsPartitionIsBelieved(t *testing.T) {
	const batch, interactive = 0xfffffffb, 0xfffffffa
	settings, err := config.Parse([]string{"partition_default=shared:viz"})
	require.NoError(t, err)
	for _, id := range []uint32{batch, interactive, 0} {
		w := worker{request: request{step: cmode.Step{Job: 7, ID: id}, env: map[string]string{partitionVar: "viz"}}, settings: settings}
		got, err := w.missedDefault(w.controller(-1)) // with no slurmstepd, there is no squeue to ask
		assert.Equal(t, id == batch, got == nvidia.Shared, id)
		assert.Equal(t, id == batch, err == nil, id)
	}
}

func TestNodeThatMayShareGPUsHasNoJobWideMode(t *testing.T) {
	settings, _ := config.Parse(nil)
	for gres, hasOne := range map[string]bool{"gpu:1": true, "gpu:1,shard:8": false, "gpu:1,mps:100": false} {
		for _, kind := range []cmode.NoteKind{cmode.JobNote, cmode.DefaultNote} {
			noted := cmode.Noted{Kind: kind, Request: config.Request{Mode: nvidia.Shared}, GPUs: "0"}
			ask := worker{settings: settings}.jobWideAsk(noted, nil, slurmconf.Node{Gres: gres, Listed: true})
			assert.Equal(t, hasOne, ask.Asks(), gres)
		}
	}
}

func TestPrologKeepsTheJobsGPUsApartFromItsMode(t *testing.T) {
	settings, _ := config.Parse([]string{"partition_default=exclusive:viz"})
	const gpus, viz = " env=SLURM_JOB_GPUS=0,1", " env=SLURM_JOB_PARTITION=viz"
	const sbatch, srun = " env=SPANK_GPU_CMODE=shared", " env=SPANK_SRUN_GPU_CMODE=prohibited"
	for words, want := range map[string][2]string{ // without a fence, and with one
		gpus:                            {"  ", "  "},
		gpus + sbatch:                   {"job shared 0,1", "job shared 0,1"},
		gpus + sbatch + srun + viz:      {"job shared 0,1", "job shared 0,1"},
		gpus + srun:                     {"gpus  0,1", "  "},
		gpus + srun + viz:               {"default exclusive 0,1", "default exclusive 0,1"},
		gpus + " env=SPANK_GPU_CMODE=x": {"gpus  0,1", "  "},
		sbatch + viz:                    {"job shared ", "  "},
	} {
		r, err := parse(strings.Fields("prolog hook=2" + words))
		require.NoError(t, err)
		for i, fenced := range []bool{false, true} {
			noted := worker{request: r, settings: settings}.toNote(slurmconf.Node{Gres: "gpu:2", Constrained: fenced})
			assert.Equal(t, want[i], fmt.Sprintf("%s %s %s", noted.Kind, noted.Mode, noted.GPUs), words)
		}
	}
}

func TestControllersListIsBelievedOnlyIfNoUserCanHaveWrittenIt(t *testing.T) {
	const others = "JobId=7 JobName=x\n   NodeList=n[1-3]\n   NumNodes=3 NumCPUs=3\n     Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:7)\n"
	for lines, want := range map[string]string{
		"Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:4(IDX:0-3)":                         "0,1,2,3",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a:2(IDX:1,4),gpu:b:1(IDX:6)": "1,4,6",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=tmp(CNT:5),gpu(IDX:2)":                        "2",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=":                                             "",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:0(IDX:N/A)":                               "",
		"Nodes=n1 GRES=gpu:4(IDX:0-3)\nNodes=n1 CPU_IDs=0 Mem=0 GRES=":               "scontrol has 2 lines for this node",
		"": "scontrol has 0 lines for this node",
	} {
		got, err := controller{7, func(string, ...string) (string, error) { return others + lines + "\n", nil }}.gpusOn("n1")
		if err != nil {
			got = err.Error()
		}
		assert.Equal(t, want, got, lines)
	}
}
