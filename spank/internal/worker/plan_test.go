package worker

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/nvml/mock"
)

func TestOnlyTheBatchStepsPartitionIsBelieved(t *testing.T) {
	const batch, interactive = 0xfffffffb, 0xfffffffa
	settings, err := config.Parse([]string{"partition_default=shared:viz"})
	require.NoError(t, err)
	for _, id := range []uint32{batch, interactive, 0} {
		w := worker{request: request{step: cmode.Step{Job: 7, ID: id}, env: map[string]string{partitionVar: "viz"}}, settings: settings}
		got, err := w.missedDefault(-1) // with no slurmstepd, there is no squeue to ask
		assert.Equal(t, id == batch, got == config.Request{Mode: nvidia.Shared, Weak: true}, id)
		assert.Equal(t, id == batch, err == nil, id)
	}
}

func TestNodeThatMayShareGPUsHasNoJobWideMode(t *testing.T) {
	for gres, hasOne := range map[string]bool{"gpu:1": true, "gpu:1,shard:8": false, "gpu:1,mps:100": false} {
		fromPartition := config.Request{Mode: nvidia.Shared, Weak: true}
		plan := jobWidePlan(cmode.Grant{}, fromPartition, nil, slurmconf.Node{Gres: gres, Listed: true})
		assert.Equal(t, hasOne, plan.want == fromPartition, gres)

		root := newRoot(t)
		require.NoError(t, os.WriteFile(root+"/slurm.conf", []byte("NodeName=n1 Gres="+gres), 0o644))
		words := "prolog hook=2 job=7 step=4294967292 node=n1 env=SLURM_JOB_GPUS=0 env=SPANK_GPU_CMODE=shared"
		serve(root, mock.New(0), append(strings.Fields(words), "env=SLURM_CONF="+root+"/slurm.conf"))
		_, err := os.Stat(root + "/run/gpu_cmode/job7")
		assert.Equal(t, hasOne, err == nil, gres)
	}
}
