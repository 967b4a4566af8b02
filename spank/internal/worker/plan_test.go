package worker

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/slurmconf"
)

func TestOnlyTheBatchStepsPartitionIsBelieved(t *testing.T) {
	const batch, interactive = 0xfffffffb, 0xfffffffa
	settings, err := config.Parse([]string{"partition_default=shared:viz"})
	require.NoError(t, err)
	for _, id := range []uint32{batch, interactive, 0} {
		w := worker{request: request{step: claims.Step{Job: 7, ID: id}, env: map[string]string{partitionVar: "viz"}}, settings: settings}
		got, err := w.missedDefault(w.controller(-1)) // with no slurmstepd, there is no squeue to ask
		assert.Equal(t, id == batch, got == nvidia.Shared, id)
		assert.Equal(t, id == batch, err == nil, id)
	}
}

func TestNodeThatMayShareGPUsHasNoJobWideMode(t *testing.T) {
	settings, _ := config.Parse(nil)
	for gres, hasOne := range map[string]bool{"gpu:1": true, "gpu:1,shard:8": false, "gpu:1,mps:100": false} {
		for _, kind := range []claims.NoteKind{claims.JobNote, claims.DefaultNote} {
			noted := claims.Noted{Kind: kind, Request: config.Request{Mode: nvidia.Shared}}
			ask := worker{settings: settings}.jobWideAsk(noted, nil, slurmconf.Node{Gres: gres, Listed: true})
			assert.Equal(t, hasOne, ask.Asks(), gres)
		}
	}
}

func TestPrologKeepsTheJobsGPUsApartFromItsMode(t *testing.T) {
	settings, _ := config.Parse([]string{"partition_default=exclusive:viz"})
	const gpus, viz = " env=SLURM_JOB_GPUS=0,1", " env=SLURM_JOB_PARTITION=viz"
	const sbatch, srun = " env=SPANK_GPU_CMODE=shared", " env=SPANK_SRUN_GPU_CMODE=prohibited"
	nodes := []slurmconf.Node{
		{Listed: true, Contained: true, Gres: "gpu:2"},
		{Listed: true, Contained: true, Gres: "gpu:2", Constrained: true},
		{Listed: true, Gres: "gpu:2"}, // here the prolog's list may be wrong
	}
	for words, want := range map[string][3]string{
		gpus:                            {"", "", ""},
		gpus + sbatch:                   {"job shared [0,1]", "job shared [0,1]", "job shared"},
		gpus + sbatch + srun + viz:      {"job shared [0,1]", "job shared [0,1]", "job shared"},
		gpus + srun:                     {"gpus  [0,1]", "", ""},
		gpus + srun + viz:               {"default exclusive [0,1]", "default exclusive [0,1]", "default exclusive"},
		gpus + " env=SPANK_GPU_CMODE=x": {"gpus  [0,1]", "", ""},
		sbatch + viz:                    {"job shared []", "", "job shared"},
		viz:                             {"", "", "default exclusive"},
	} {
		r, err := parse(strings.Fields("prolog hook=2" + words))
		require.NoError(t, err)
		for i, node := range nodes {
			noted := worker{request: r, settings: settings}.toNote(node)
			got := fmt.Sprint(noted.Kind, " ", noted.Mode)
			if noted.GPUs != nil {
				got += " [" + *noted.GPUs + "]"
			}
			assert.Equal(t, want[i], strings.TrimSpace(got), words)
		}
	}
}

func TestNotesListCountsOnlyWhereThePrologKnowsTheGPUs(t *testing.T) {
	for name, c := range map[string]struct {
		node       slurmconf.Node
		note, want string
	}{
		"contain":                 {slurmconf.Node{Listed: true, Contained: true, Gres: "gpu:a:4,shard:8"}, `,"gpus":"3"`, "3"},
		"no contain":              {slurmconf.Node{Listed: true, Gres: "gpu:4"}, `,"gpus":"3"`, "1"},
		"two types":               {slurmconf.Node{Listed: true, Contained: true, Gres: "gpu:a:2,gpu:b:2"}, `,"gpus":"3"`, "1"},
		"a dynamic node":          {slurmconf.Node{Contained: true, Gres: "gpu"}, `,"gpus":"3"`, "1"},
		"contain since the start": {slurmconf.Node{Listed: true, Contained: true, Gres: "gpu:4"}, "", "1"},
	} {
		root := newRoot(t)
		require.NoError(t, rundir.Under(root).Create())
		require.NoError(t, os.WriteFile(root+"/run/gpu_cmode/job7", []byte(`{"version":1,"mode":"shared"`+c.note+"}"), 0o600))
		h := host{gpus: cmode.NewNode(root, config.Settings{}, c.node, nil, nil), slurm: c.node}
		w := worker{request: request{step: claims.Step{Job: 7}, node: "n1"}}
		got, err := w.completePlan(plan{}, h, answering("7", "x", "Nodes=n1 GRES=gpu:1(IDX:1)", "")).grant.OfJob(time.Minute)
		require.NoError(t, err)
		assert.Equal(t, c.want, got, name)
	}
}
