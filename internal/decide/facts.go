// Package decide says what becomes of each task's request. The launch of a step and gpu-cmode check both
// ask it. This file has the question and the answer, decide.go the rules, and gpus.go the lookup of a task's cards.
package decide

import (
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// Ask is a step's request. The zero value asks for nothing.
type Ask struct {
	config.Request
	Source Source
	// JobWide says that it is the extern step's, for all of the job's GPUs on this node.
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
	FromOption    Source = iota // it was given to this command
	FromVariable                // so it may be inherited
	FromJob                     // the step has none of its own
	FromPartition               // its default
)

// Asks reports whether there is a request, valid or not.
func (a Ask) Asks() bool { return a.Mode != "" || a.Refusal != nil }

// Grant is what a step's variables say about its GPUs.
type Grant struct {
	List     string   // Slurm's positions in the node's GRES list, as in "0,2"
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
	Slurm slurmconf.Node
	Cards fence.Cards

	Tasks        []fence.Fence
	Worker       fence.Fence
	WorkerInStep bool // the worker has the step's fence; in a numbered step on cgroup v2 it has the job's
	HasNVIDIA    bool // the kernel sees such a card

	AwaitsRepair bool  // some GPU of the node does, and a step with no request must know whether that GPU is its job's
	Err          error // why no claim can be made on this node

	// These two are slow to get. They are nil until a Decision needs them.
	Job    *Job
	Driver *Driver
}

// Job is the list of the job's GPUs on this node.
type Job struct {
	List string
	Err  error
}

// Driver is the driver's list of GPUs.
type Driver struct {
	GPUs nvidia.GPUs
	Err  error
}

// Decision is the answer for a step. With NeedsJob or NeedsDriver it says nothing else: get that fact, and ask again.
type Decision struct {
	NeedsJob, NeedsDriver bool

	Tasks    []Task
	Firmness Firmness
	Doubt    *Reason // why the verdict is Check

	Unfenced    bool // nothing keeps the step's processes from other jobs' GPUs
	OpensOthers bool // the driver now has GPUs open that may be other jobs'

	step step
}

// Task is the decision for one task.
type Task struct {
	Verdict Verdict
	Usable  []int       // the devices that it can open
	GPUs    nvidia.GPUs // for Claim and Check
	ByUUID  bool        // CUDA counts a spare card, and Slurm does not, so its numbers would name other GPUs
	Err     error       // for Refuse: the whole message
}

// Verdict is what the launch does for a task.
type Verdict int

// The verdicts.
const (
	Nothing Verdict = iota // there is nothing to set: repair the GPUs, and run
	Claim                  // the GPUs are the job's alone
	Check                  // the GPUs may be meant, but must not change: run if they have the mode already
	Refuse
)

// Firmness is how firmly a request binds.
type Firmness int

// The degrees.
const (
	MustBeMet    Firmness = iota
	Yields                // any other step on the GPU decides its mode, and neither step is refused for that
	NeverRefuses          // it yields, and the step runs whatever happens
)

// Reason says why a request cannot be met, and what would work.
type Reason struct {
	Cause    string
	Cure     string // for the user
	SiteCure string // for the administrator; empty if the card itself lacks the mode
}

func (r *Reason) Error() string { return r.Cause + ": " + r.Cure }
