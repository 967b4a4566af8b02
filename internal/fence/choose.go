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
	Granted  []int    // positions in the node's GRES list
	Visible  []string // CUDA_VISIBLE_DEVICES
	BusOrder bool     // CUDA_DEVICE_ORDER makes CUDA number the GPUs as NVML does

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
	Tasks []Task
	// Doubt says why no GPU may be changed. Each task then has all the GPUs that could be meant.
	Doubt    *Doubt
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

var (
	// ErrOtherVendor says that a task's GPUs have no compute mode. It is no fault.
	ErrOtherVendor = errors.New("they are not NVIDIA's, and have no compute modes: ask for shared, or for no mode")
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
	if !fenced && len(f.Granted) > 0 && len(union.Usable) > len(f.Granted) {
		subject = "GPU " + commas(f.Granted)
	}
	if f.DriverErr != nil {
		return f.refuse(subject, f.DriverErr)
	}
	if len(f.Granted) == 0 {
		return f.inDoubt(nil) // the caller knows why there is no list
	}
	if doubt := f.doubtAboutCount(); doubt != nil {
		return f.inDoubt(doubt)
	}

	// Without that count, a GPU that gres.conf leaves out shows when the step can open 3 GPUs, but
	// Slurm gave it 2. The tasks may use only some of the step's, so the worker's fence tells more.
	open := union.Usable
	if !f.countIsKnown() && f.WorkerInStep {
		open = f.Worker.Usable
	}
	opensOnlyItsOwn := f.positionsFor(open) <= len(f.Granted)
	hasWholeNode := f.SlurmKnows > 0 && len(f.Granted) >= f.SlurmKnows
	needsList := !fenced && !hasWholeNode

	if instances := f.GPUs.WithMIG(); needsList && len(instances) > 0 && f.instances() >= len(f.Granted) {
		return Choice{Tasks: f.each(func(Fence) Task { return Task{GPUs: instances} }), OpensOthers: true}
	}
	if doubt := f.doubtAboutList(opensOnlyItsOwn); needsList && doubt != nil {
		return f.inDoubt(doubt)
	}
	switch {
	case opensOnlyItsOwn:
		return Choice{Tasks: f.each(f.byFence), Unfenced: !fenced && !f.Constrained}
	case needsList && !f.Constrained:
		return f.byIndex(subject)
	}
	return f.inDoubt(&Doubt{
		fmt.Sprintf("the step can use %s, but Slurm gave it %d of them", strings.Join(nvidia.Paths(open), ", "), len(f.Granted)),
		"gres.conf must list every GPU of the node",
	})
}

// instances returns how many of the step's GPUs are MIG instances. A user who adds some only makes its whole GPUs fewer.
func (f Facts) instances() (count int) {
	for _, name := range f.Visible {
		if strings.HasPrefix(name, "MIG-") {
			count++
		}
	}
	return count
}

// countIsKnown reports whether Gres= counts the node's cards. Under MIG it counts instances.
func (f Facts) countIsKnown() bool { return f.SlurmKnows > 0 && len(f.GPUs.WithMIG()) == 0 }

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
	furtherInstances := max(f.instances()-len(f.GPUs.Among(devices).WithMIG()), 0)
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
