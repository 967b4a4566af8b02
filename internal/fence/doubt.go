package fence

import (
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/internal/nvidia"
)

// Doubt is a reason to change no GPU: we cannot tell which are the step's, or that they are the step's alone.
// The step still runs if every GPU that could be meant has the mode already.
type Doubt struct {
	Cause string
	Cure  string // what would work
}

// inDoubt gives each task all the GPUs that it can open.
func (f Facts) inDoubt(doubt *Doubt) Choice {
	tasks := f.each(func(task Fence) Task {
		gpus := f.GPUs.Among(task.Usable)
		if failed := f.GPUs.Failed(); len(failed) > 0 && len(gpus) < len(task.Usable) {
			return Task{Subject: TheGPUs, Err: failed[0].Err}
		}
		return Task{GPUs: gpus}
	})
	return Choice{Tasks: tasks, Doubt: doubt, OpensOthers: true}
}

// doubtAboutCount finds a GPU that Slurm does not know. No fence keeps a task from that one.
func (f Facts) doubtAboutCount() *Doubt {
	present := f.GPUs.Count(f.Worker.Usable) + len(f.Worker.Denied)
	if !f.countIsKnown() || present <= f.SlurmKnows {
		return nil
	}
	return &Doubt{
		fmt.Sprintf("the node has %d GPUs, but Slurm knows %d", present, f.SlurmKnows),
		"gres.conf must list every GPU of the node, and Gres= must count them",
	}
}

// doubtAboutList is for a step that has no fence, and only a part of the node. Slurm's list is then
// a row of numbers, which we may take for NVML's indices only where it can mean nothing else.
func (f Facts) doubtAboutList(opensOnlyItsOwn bool) *Doubt {
	const wholeNode = "ask for all of the node's GPUs, or have the site set ConstrainDevices=yes"
	uuids := slices.DeleteFunc(slices.Clone(f.Visible), func(name string) bool { return !strings.HasPrefix(name, "GPU-") })
	namesOnlyUUIDs := len(uuids) > 0 && len(uuids) == len(f.Visible)
	switch {
	case f.Constrained && !opensOnlyItsOwn && f.SlurmKnows > 0:
		return &Doubt{"Slurm is told to fence off other jobs' GPUs, but has not", "use another node; slurmd's log may say why"}
	case f.Constrained:
		return nil
	case len(f.GPUs.WithMIG()) > 0:
		return &Doubt{"the node has MIG, and no device fence shows which GPUs are this job's", wholeNode}
	case f.Worker.OtherVendor && f.SlurmKnows > len(f.Worker.Usable):
		return &Doubt{"the node has GPUs of several vendors, and no device fence shows which are this job's", wholeNode}
	case opensOnlyItsOwn:
		return nil
	case slices.ContainsFunc(uuids, func(uuid string) bool { return !f.listHas(uuid) }):
		return &Doubt{"CUDA_VISIBLE_DEVICES names other GPUs than Slurm's list", wholeNode}
	case f.modelsDiffer() && !f.BusOrder && !namesOnlyUUIDs:
		return &Doubt{"the node's GPUs are of different models, and CUDA may number them otherwise than Slurm", "export CUDA_DEVICE_ORDER=PCI_BUS_ID"}
	}
	return nil
}

// listHas takes the start of a UUID too, as CUDA does.
func (f Facts) listHas(uuid string) bool {
	return slices.ContainsFunc(f.GPUs, func(gpu nvidia.GPU) bool {
		return strings.HasPrefix(gpu.UUID, uuid) && slices.Contains(f.Granted, gpu.Index)
	})
}

func (f Facts) modelsDiffer() bool {
	named := f.GPUs.Among(f.Worker.Usable)
	return slices.ContainsFunc(named, func(gpu nvidia.GPU) bool { return gpu.Model != named[0].Model })
}
