package cmode

import (
	"strings"
	"time"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/mps"
)

// Grant is what Slurm gave a step on this node.
type Grant struct {
	decide.Grant
	// OfJob returns Slurm's numbers for the job's GPUs on this node, as in "0,2". It may have to ask the controller.
	OfJob func(within time.Duration) (string, error)

	pipes string // of an MPS daemon that the step has inherited
}

// GrantOf reads the step's environment. A user can export any variable, so it takes the GPUs only
// from the variable that Slurm overwrites in this kind of step.
func GrantOf(step claims.Step, env map[string]string) Grant {
	grant := decide.Grant{
		Assigned: env["SLURM_JOB_GPUS"],
		Visible:  strings.FieldsFunc(env["CUDA_VISIBLE_DEVICES"], func(c rune) bool { return c == ',' }),
		BusOrder: env["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID",
		Shard:    env[decide.ShardVar] != "",
		MPSShare: env[decide.MPSShareVar] != "",
	}
	if step.IsNumbered() {
		grant.Assigned = env["SLURM_STEP_GPUS"]
	}
	return Grant{Grant: grant, pipes: env[mps.PipesVar]}
}
