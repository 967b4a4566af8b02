package cmode

import (
	"strings"
	"time"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/slurmconf"
)

// Grant is what Slurm gave a step on this node.
type Grant struct {
	// OfJob returns the list of the job's GPUs on this node. It may have to ask the controller.
	OfJob func(within time.Duration) (string, error)

	list     string   // positions in the node's GRES list
	visible  []string // CUDA_VISIBLE_DEVICES
	busOrder bool
	shard    bool   // shardVar is set
	mps      bool   // mpsVar is set
	pipes    string // of an MPS daemon that the step has inherited
}

// Slurm sets these where other jobs may use the same GPU. But a job can also inherit them.
const (
	shardVar = "SLURM_SHARDS_ON_NODE"
	mpsVar   = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
)

// Grant reads the step's grant from its environment, and reports whether it has a list of GPUs.
// That list comes only from the variable that Slurm overwrites in this kind of step.
func (s Step) Grant(env map[string]string) (grant Grant, hasList bool) {
	grant = Grant{
		list:     env["SLURM_JOB_GPUS"],
		visible:  strings.FieldsFunc(env["CUDA_VISIBLE_DEVICES"], func(c rune) bool { return c == ',' }),
		busOrder: env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID",
		shard:    env[shardVar] != "",
		mps:      env[mpsVar] != "",
		pipes:    env[mps.PipesVar],
	}
	if s.depth() == numberedDepth {
		grant.list = env["SLURM_STEP_GPUS"]
	}
	return grant, grant.list != ""
}

// sharedBy returns the variable that shows other jobs may use the same GPUs, or "".
func (g Grant) sharedBy(node slurmconf.Node) string {
	unknown := node.Gres == ""
	switch {
	case g.shard && (unknown || node.Count("shard") > 0):
		return shardVar
	case g.mps && (unknown || node.Count("mps") > 0):
		return mpsVar
	}
	return ""
}
