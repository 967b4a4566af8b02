package fence

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/internal/nvidia"
)

// Facts is all that the choice of GPUs rests on.
type Facts struct {
	// From Slurm's variables.
	Granted   []int // positions in the node's GRES list
	Instances int   // how many of those are MIG instances

	// From Slurm's configuration.
	SlurmKnows  int  // how many GPUs the node's Gres= counts; 0 if that is not known
	Constrained bool // Slurm is told to fence devices

	// From the kernel.
	Tasks        []Fence
	Worker       Fence
	WorkerInStep bool // the worker has the step's fence; in a numbered step on cgroup v2 it has the job's
	HasNVIDIA    bool

	// From the driver, which need not be asked if no task can use a /dev/nvidiaN.
	GPUs      nvidia.GPUs
	DriverErr error
}

// Choice is each task's GPUs, or why it has none.
type Choice struct {
	Tasks    []Task
	Unfenced bool // nothing keeps the step's processes from other jobs' GPUs
	// OpensOthers says that the driver now has GPUs open that may be other jobs'.
	OpensOthers bool
}

// Task is the choice for one task.
type Task struct {
	GPUs    nvidia.GPUs
	Err     error
	Subject string // of Err, such as "/dev/nvidia0"
}

// TheGPUs is the subject of an error that is about no GPU in particular.
const TheGPUs = "the GPUs"

// NoMode says why a task's GPUs have no compute mode to set. It is no fault.
type NoMode string

func (e NoMode) Error() string { return string(e) }

// The causes that callers can tell apart.
const (
	ErrOtherVendor   NoMode = "the GPUs are not NVIDIA's"
	errUnfencedMIG   NoMode = "MIG is on, and no device fence shows which GPUs are this job's"
	errUnfencedMixed NoMode = "the node has GPUs of several vendors, and no device fence shows which are this job's"
)

var (
	// ErrNoSuchGPU says that a device file or a record has no GPU behind it.
	ErrNoSuchGPU = errors.New("the driver lists no such GPU")
	errNoDevice  = errors.New("the task can use no /dev/nvidiaN: is the NVIDIA driver loaded?")
)

// Choose is the rule behind promise 4. It returns the GPUs that each task's CUDA programs will use.
func Choose(f Facts) Choice {
	union := Union(f.Tasks)
	if f.Worker.Err != nil {
		return f.refuse(TheGPUs, f.Worker.Err)
	}
	if len(union.Usable) == 0 {
		return f.refuse(TheGPUs, f.withoutNVIDIA(union))
	}
	fenced := f.Worker.Exists() || union.Exists()
	choice := f.chooseByFenceOrList(union, fenced)
	if !fenced && slices.ContainsFunc(choice.Tasks, func(t Task) bool { return t.Err != nil }) {
		choice.OpensOthers = true
	}
	return choice
}

func (f Facts) chooseByFenceOrList(union Fence, fenced bool) Choice {
	subject := "" // each task's first GPU
	if !fenced && len(union.Usable) > len(f.Granted) {
		subject = "GPU " + commas(f.Granted)
	}
	if f.DriverErr != nil {
		return f.refuse(subject, f.DriverErr)
	}
	if err := f.checkCount(); err != nil {
		return f.refuse(TheGPUs, err)
	}

	// Without that count, a GPU that gres.conf leaves out shows when the step can open 3 GPUs, but
	// Slurm gave it 2. The tasks may use only some of the step's, so the worker's fence tells more.
	open := union.Usable
	if !f.countIsKnown() && f.WorkerInStep {
		open = f.Worker.Usable
	}
	opensOnlyItsOwn := f.positionsFor(open) <= len(f.Granted)

	if err := f.checkListNamesGPUs(opensOnlyItsOwn); !fenced && err != nil {
		return f.refuse(subject, err)
	}
	switch {
	case opensOnlyItsOwn:
		return Choice{Tasks: f.each(f.byFence), Unfenced: !fenced && !f.Constrained}
	case !fenced && (f.countIsKnown() || !f.Constrained):
		return f.byIndex(subject)
	}
	return f.refuse(TheGPUs, fmt.Errorf("the step can use %s, but Slurm gave it %d of them: "+
		"gres.conf must list every GPU of the node", strings.Join(nvidia.Paths(open), ", "), len(f.Granted)))
}

// countIsKnown reports whether Gres= counts the node's cards. Under MIG it counts instances.
func (f Facts) countIsKnown() bool { return f.SlurmKnows > 0 && len(f.GPUs.WithMIG()) == 0 }

// checkCount refuses a node with a GPU that Slurm does not know. No fence keeps a task from that one.
func (f Facts) checkCount() error {
	present := f.GPUs.Count(f.Worker.Usable) + len(f.Worker.Denied)
	if f.countIsKnown() && present > f.SlurmKnows {
		return fmt.Errorf("the node has %d GPUs, but Slurm knows %d: "+
			"gres.conf must list every GPU of the node, and Gres= must count them", present, f.SlurmKnows)
	}
	return nil
}

// checkListNamesGPUs is for a step with no fence. It returns an error if the positions in Slurm's
// list are not the driver's indices, because Slurm also counts MIG instances or other vendors' GPUs.
func (f Facts) checkListNamesGPUs(opensOnlyItsOwn bool) error {
	anyMIG := len(f.GPUs.WithMIG()) > 0
	// Where Slurm is told to fence, only a step with the whole node should have no fence.
	fenceHasFailed := !opensOnlyItsOwn && f.SlurmKnows > len(f.Granted)
	switch {
	case anyMIG && (!f.Constrained || fenceHasFailed):
		return errUnfencedMIG
	case !f.Constrained && f.Worker.OtherVendor && f.SlurmKnows > len(f.Worker.Usable):
		return errUnfencedMixed
	}
	return nil
}

// OfStep returns the GPUs of all the tasks. It adds those that no task is bound to, if the worker's
// fence shows them: it has no more GPUs than Slurm gave the step, so it has just those.
func (f Facts) OfStep(choice Choice) nvidia.GPUs {
	var devices []int
	if len(f.Worker.Usable) <= len(f.Granted) {
		devices = slices.Clone(f.Worker.Usable)
	}
	for _, task := range choice.Tasks {
		devices = append(devices, task.GPUs.Devices()...)
	}
	return f.GPUs.Among(devices)
}

// Includes guesses, without the driver, whether a GPU is the step's. That is good enough for
// a repair, which only gives a GPU the mode that it should have. The extern step has no list.
func (f Facts) Includes(device, index int, isExtern bool) bool {
	union := Union(f.Tasks)
	hasAll := f.Constrained && (isExtern || len(union.Usable) <= len(f.Granted))
	if f.Worker.Exists() || union.Exists() || hasAll {
		return slices.Contains(union.Usable, device)
	}
	return slices.Contains(f.Granted, index)
}

// positionsFor returns how long Slurm's list must be to account for these device files. One
// file can stand for several MIG instances.
func (f Facts) positionsFor(devices []int) int {
	furtherInstances := max(f.Instances-len(f.GPUs.Among(devices).WithMIG()), 0)
	return f.GPUs.Count(devices) + furtherInstances
}

// byFence gives a task the GPUs that it can use.
func (f Facts) byFence(task Fence) Task {
	gpus := f.GPUs.Among(task.Usable)
	for _, device := range task.Usable {
		if _, known := gpus.Find(device); known {
			continue
		}
		// A file that the driver does not know is a spare, unless a GPU has failed or gone.
		if failed := f.GPUs.Failed(); len(failed) > 0 {
			return Task{Subject: nvidia.Path(device), Err: failed[0].Err}
		}
		oneHasGone := f.GPUs.Count(f.Worker.Usable) < len(f.Granted) && len(f.GPUs.WithMIG()) == 0
		if oneHasGone || len(gpus) == 0 {
			return Task{Subject: nvidia.Path(device), Err: ErrNoSuchGPU}
		}
	}
	if len(gpus) == 0 {
		return Task{Subject: TheGPUs, Err: f.withoutNVIDIA(task)}
	}
	return Task{GPUs: gpus}
}

// byIndex reads Slurm's list as CUDA will on a node without a fence.
func (f Facts) byIndex(subject string) Choice {
	var gpus nvidia.GPUs
	for _, index := range slices.Sorted(slices.Values(f.Granted)) {
		if index >= len(f.GPUs) {
			return f.refuse(subject, fmt.Errorf("the driver lists only %d GPUs", len(f.GPUs)))
		}
		if err := f.GPUs[index].Err; err != nil {
			return f.refuse(subject, err)
		}
		gpus = append(gpus, f.GPUs[index])
	}
	return Choice{Tasks: f.each(func(Fence) Task { return Task{GPUs: gpus} }), Unfenced: true, OpensOthers: true}
}

// withoutNVIDIA returns the error for a task that can use no NVIDIA GPU. A node whose NVIDIA driver is
// broken may have /dev/dri too, for its display.
func (f Facts) withoutNVIDIA(task Fence) error {
	if task.OtherVendor && (task.Exists() || !f.HasNVIDIA) {
		return ErrOtherVendor
	}
	return errNoDevice
}

// refuse gives no task a GPU. An empty subject stands for the first that the task can use.
func (f Facts) refuse(subject string, err error) Choice {
	return Choice{Tasks: f.each(func(task Fence) Task {
		if len(task.Usable) == 0 {
			return Task{Subject: cmp.Or(subject, TheGPUs), Err: err}
		}
		return Task{Subject: cmp.Or(subject, nvidia.Path(task.Usable[0])), Err: err}
	})}
}

// each chooses for the tasks whose fence is known, and refuses the others.
func (f Facts) each(choose func(Fence) Task) (tasks []Task) {
	for _, task := range f.Tasks {
		if task.Err != nil {
			tasks = append(tasks, Task{Subject: TheGPUs, Err: task.Err})
		} else {
			tasks = append(tasks, choose(task))
		}
	}
	return tasks
}

func commas(numbers []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", ",")
}
