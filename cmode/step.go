package cmode

import (
	"fmt"
	"strconv"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/slurmconf"
)

// Slurm's ids for the steps that have no number.
const (
	interactiveStep uint32 = 0xfffffffa
	batchStep       uint32 = 0xfffffffb
	externStep      uint32 = 0xfffffffc
)

// Step is one run of a Slurm step on this node.
type Step struct {
	Job  uint32 `json:"job"`
	ID   uint32 `json:"step"`
	User string `json:"user"`
}

// Name is the step's name in Slurm's own output: its number, batch, interactive or extern.
func (s Step) Name() string {
	switch s.ID {
	case interactiveStep:
		return "interactive"
	case batchStep:
		return "batch"
	case externStep:
		return "extern"
	}
	return strconv.FormatUint(uint64(s.ID), 10)
}

func (s Step) String() string {
	return fmt.Sprintf("job %d step %s (%s)", s.Job, s.Name(), s.User)
}

const numberedDepth = 2

// depth orders the steps of a job from the outside in.
func (s Step) depth() int {
	switch s.ID {
	case externStep:
		return 0
	case batchStep, interactiveStep:
		return 1
	}
	return numberedDepth
}

// Grant is what Slurm gave a step on this node.
type Grant struct {
	list      string // positions in the node's GRES list
	instances int    // how many of them are MIG instances
	shard     bool   // shardVar is set
	mps       bool   // mpsVar is set
	pipes     string // of an MPS daemon that the step has inherited
	insideMPS bool   // the script or task that has started the step has mode mps
}

// Slurm sets these where other jobs may use the same GPU. But a job can also inherit them.
const (
	shardVar = "SLURM_SHARDS_ON_NODE"
	mpsVar   = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
)

// Grant reads the step's grant from its environment, or returns false if it has no GPU.
// Its list comes only from the variable that Slurm overwrites in this kind of step.
func (s Step) Grant(env map[string]string) (Grant, bool) {
	grant := Grant{
		list:  env["SLURM_JOB_GPUS"],
		shard: env[shardVar] != "",
		mps:   env[mpsVar] != "",
		pipes: env[mps.PipesVar],
		// A step inherits SLURM_STEP_GPU_CMODE even under --export=NONE.
		insideMPS: env["SLURM_STEP_GPU_CMODE"] == config.MPS,
		// A user who adds some only makes the step's whole GPUs fewer.
		instances: strings.Count(env["CUDA_VISIBLE_DEVICES"], "MIG-"),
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
