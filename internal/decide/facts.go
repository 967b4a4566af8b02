// Package decide says what becomes of each task's request. The launch of a step and gpu-cmode check both ask
// it. This file has the question and the answer, and decide.go the flow. owner.go asks whether the step's GPUs
// are its job's alone, and cards.go which cards they are.
package decide

import (
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
)

// Ask is a step's request. The zero value asks for nothing.
type Ask struct {
	config.Request
	Source Source
	// JobWide says that this is the extern step's request, which is for all of the job's GPUs on this node.
	JobWide bool
	// Outer is the job's mode or, if that is not known, the mode of the script that has started the step.
	Outer config.Request
	// WantsOneDaemon gives all tasks one MPS daemon, as the script of their job has.
	WantsOneDaemon bool
	// Refusal says why the request is not valid here. That matters only to a step with a GPU.
	Refusal error
}

// Source says how a step has come by its request.
type Source int

// The sources.
const (
	FromOption    Source = iota // --gpu_cmode on this command
	FromVariable                // SLURM_GPU_CMODE, which the step may have inherited
	FromJob                     // the step has no request, but its sbatch or salloc had one
	FromPartition               // partition_default=
)

// Asks reports whether there is a request, valid or not.
func (a Ask) Asks() bool { return a.Mode != "" || a.Refusal != nil }

// Grant is what a step's variables say about its GPUs.
type Grant struct {
	Assigned string   // the GPUs that Slurm assigned to the step: positions in the node's GRES list, as in "0,2"
	Visible  []string // CUDA_VISIBLE_DEVICES
	BusOrder bool     // CUDA_DEVICE_ORDER makes CUDA number the GPUs as NVML does
	Shard    bool     // ShardVar is set
	MPSShare bool     // MPSShareVar is set
}

// Slurm sets these where other jobs may use the same GPU. But a job can also inherit them.
const (
	ShardVar    = "SLURM_SHARDS_ON_NODE"
	MPSShareVar = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
)

// Facts is all that a decision rests on.
type Facts struct {
	Ask Ask
	Grant
	Node inventory.Inventory // as the worker finds it

	Tasks []inventory.Access
	// WorkerInStep says that the worker is in the step's device cgroup. For an srun's
	// step on cgroup v2, the worker is only in the job's.
	WorkerInStep bool

	// AwaitsRepair says that some GPU of the node needs a repair: a step that has ended left it changed, or its reset
	// is pending. Even a step with no request must then know whether that GPU is its own.
	AwaitsRepair bool
	Err          error // why no claim can be made on this node

	Job *Job // it is slow to get, so it is nil until a Decision needs it
}

// Job is the GPUs that Slurm assigned to the step's job on this node.
type Job struct {
	Assigned string
	Err      error
}

// Decision is the answer for a step. With NeedsJob or NeedsDriver it says nothing else: get that fact, and ask again.
type Decision struct {
	NeedsJob, NeedsDriver bool

	Tasks    []Task
	Priority Priority
	Reason   *Reason // why the verdict is LeaveUnchanged

	NoDeviceCgroup bool // nothing keeps the step's processes from other jobs' GPUs
	OpensOthers    bool // the driver now has GPUs open that may be other jobs'

	step step
}

// Task is the decision for one task.
type Task struct {
	Verdict Verdict
	Usable  []int       // the devices that it can open, less those that Slurm does not manage
	GPUs    nvidia.GPUs // for Claim and LeaveUnchanged
	ByUUID  bool        // CUDA counts a card that Slurm does not manage, so Slurm's numbers would name other GPUs
	Err     error       // for Refuse: the whole message
}

// Verdict is what the launch does for a task.
type Verdict int

// The verdicts.
const (
	Nothing        Verdict = iota // there is nothing to set: repair the GPUs, and run
	Claim                         // the GPUs are the job's alone: set their mode
	LeaveUnchanged                // the GPUs may be another job's too: run only if they have the mode already
	Refuse
)

// Priority says what a request counts for beside those of other steps.
type Priority int

// The priorities.
const (
	Required  Priority = iota // the step gets its mode, or is refused
	Inherited                 // any other step on the GPU decides its mode, and neither step is refused for that
	Optional                  // the same, and the step also runs if the mode cannot be set
)

// Reason says why a request cannot be met, and what would work.
type Reason struct {
	Cause      string
	Advice     string // for the user
	SiteAdvice string // for the administrator; empty if the card itself lacks the mode
}

func (r *Reason) Error() string { return r.Cause + ": " + r.Advice }

const (
	addGres          = "add --gres, as in --gres=gpu:1"
	otherNode        = "use another node"
	constrainDevices = "set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf"
)

// forSite returns a reason that only an administrator can remove.
func forSite(cause, siteAdvice string) *Reason {
	return &Reason{cause, otherNode + ", or have the site " + siteAdvice, siteAdvice}
}
