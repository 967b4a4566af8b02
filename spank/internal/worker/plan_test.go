package worker

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/nvml/mock"
)

func TestNodeThatMayShareGPUsHasNoJobWideMode(t *testing.T) {
	for gres, hasOne := range map[string]bool{"gpu:1": true, "gpu:1,shard:8": false, "gpu:1,mps:100": false} {
		fromPartition := cmode.Request{Mode: cmode.Shared, Weak: true}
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
