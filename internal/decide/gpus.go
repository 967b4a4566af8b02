package decide

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/nvidia"
)

// This file finds the cards that a task's CUDA programs will use.

// step is Facts, with what follows from them directly.
type step struct {
	Facts
	open    fence.Fence // what any task can open
	list    string      // the step's own, or else its job's
	granted []int       // that list
	gpus    nvidia.GPUs // the driver's
	spare   []int       // the device files that the step can open, and that gres.conf leaves out. Some may have no card.
	dropped bool        // those have been taken out of the fences
}

func newStep(f Facts) step {
	s := step{Facts: f, list: f.List}
	if f.Job != nil {
		s.list = f.Job.List
	}
	if s.doubtAboutNode() != nil && f.Ask.Asks() {
		s.list = ""
	}
	var listErr error
	s.granted, listErr = parseList(s.list)
	s.Err = cmp.Or(f.Err, listErr, f.Worker.Err)
	if f.Driver != nil {
		s.gpus = f.Driver.GPUs
	}
	s.spare = slices.DeleteFunc(slices.Clone(f.Worker.Usable), func(device int) bool { return !f.Cards.IsSpare(device) })
	s.dropSpareCards()
	s.open = fence.Union(s.Tasks)
	return s
}

// dropSpareCards is for a node with a fence. Slurm fences only the cards that gres.conf lists, so every job can open the others.
func (s *step) dropSpareCards() {
	without := func(f fence.Fence) fence.Fence {
		f.Usable = slices.DeleteFunc(slices.Clone(f.Usable), s.Cards.IsSpare)
		return f
	}
	worker := without(s.Worker)
	// With too few cards left for Slurm's list, gres.conf has changed since slurmd read it.
	hasEnough := len(worker.Usable)+s.instances() >= len(s.granted) || slices.Contains(s.Cards.OfSlurm, fence.NoCard)
	if len(s.spare) == 0 || !s.Slurm.Constrained || s.slurmKnows() == 0 || !hasEnough {
		return
	}
	s.Worker, s.Tasks, s.dropped = worker, slices.Clone(s.Tasks), true
	for i, task := range s.Tasks {
		s.Tasks[i] = without(task)
	}
}

// maxList is less than what the hook passes on of a variable, so that a list which it
// had to cut is never taken for a whole one.
const maxList = 1000

// parseList reads Slurm's list of GPUs, such as "0,2,3".
func parseList(text string) ([]int, error) {
	if text == "" {
		return nil, nil
	}
	var positions []int
	for field := range strings.SplitSeq(text, ",") {
		n, err := strconv.ParseUint(field, 10, 16)
		if err != nil || len(text) > maxList || slices.Contains(positions, int(n)) {
			return nil, fmt.Errorf("cannot read Slurm's list of GPUs, %s", config.Quote(text))
		}
		positions = append(positions, int(n))
	}
	return positions, nil
}

func (s step) hasCards() bool { return s.Driver != nil && s.Driver.Err == nil }

func (s step) isFenced() bool { return s.Worker.Exists() || s.open.Exists() }

// slurmKnows returns how many GPUs the node's Gres= counts, or 0 if that is not known.
func (s step) slurmKnows() int {
	if !s.Slurm.Listed {
		return 0
	}
	return s.Slurm.Count("gpu")
}

// countIsKnown reports whether Gres= counts the node's cards. Under MIG it counts instances.
func (s step) countIsKnown() bool { return s.slurmKnows() > 0 && len(s.gpus.WithMIG()) == 0 }

// needsList reports whether only Slurm's list can tell the step's GPUs from those of other jobs.
func (s step) needsList() bool {
	return !s.isFenced() && (s.slurmKnows() == 0 || len(s.granted) < s.slurmKnows())
}

// stepOpens returns the devices to compare with Slurm's list. The tasks may use only some of the
// step's, so where Gres= cannot show a GPU that gres.conf leaves out, the worker's fence tells more.
func (s step) stepOpens() []int {
	if !s.countIsKnown() && s.WorkerInStep {
		return s.Worker.Usable
	}
	return s.open.Usable
}

// opensOnlyItsOwn reports whether Slurm's list is long enough for those devices. One can stand for several MIG instances.
func (s step) opensOnlyItsOwn() bool {
	furtherInstances := max(s.instances()-len(s.gpus.Among(s.stepOpens()).WithMIG()), 0)
	return s.gpus.Count(s.stepOpens())+furtherInstances <= len(s.granted)
}

// instances returns how many of the step's GPUs are MIG instances. A user can forge such names, but that never makes us change more GPUs.
func (s step) instances() (count int) {
	for _, name := range s.Visible {
		if strings.HasPrefix(name, "MIG-") {
			count++
		}
	}
	return count
}

// hasOnlyMIGInstances is for a node with no fence. Nothing is ever changed for such a step, so its cards do not matter.
func (s step) hasOnlyMIGInstances() bool {
	return s.needsList() && len(s.gpus.WithMIG()) > 0 && s.instances() >= len(s.granted)
}

// listHas reports whether Slurm's list has the GPU with this UUID. Like CUDA, it also accepts the start of a UUID.
func (s step) listHas(uuid string) bool {
	return slices.ContainsFunc(s.gpus, func(gpu nvidia.GPU) bool {
		return strings.HasPrefix(gpu.UUID, uuid) && slices.Contains(s.granted, gpu.Index)
	})
}

func (s step) modelsDiffer() bool {
	named := s.gpus.Among(s.Worker.Usable)
	return slices.ContainsFunc(named, func(gpu nvidia.GPU) bool { return gpu.Model != named[0].Model })
}

// found is a task's cards, or why it has none.
type found struct {
	gpus           nvidia.GPUs
	isOtherVendors bool
	err            error
	subject        string // of err, such as "/dev/nvidia0"
}

func (f found) first() string { return nvidia.Path(f.gpus.Devices()[0]) }

// find returns a task's cards or, with meansAll, all that it can open.
func (s step) find(task fence.Fence, meansAll bool) found {
	byList := !s.isFenced() && s.list != "" && len(s.open.Usable) > len(s.granted)
	subject := TheGPUs
	if byList {
		subject = "GPU " + s.list
	} else if len(task.Usable) > 0 {
		subject = nvidia.Path(task.Usable[0])
	}
	switch failed := s.gpus.Failed(); {
	case task.Err != nil:
		return found{subject: TheGPUs, err: task.Err}
	// A node whose NVIDIA driver is broken may have /dev/dri too, for its display.
	case len(task.Usable) == 0 && task.OtherVendor && (task.Exists() || s.dropped || !s.HasNVIDIA):
		return found{isOtherVendors: true}
	case len(task.Usable) == 0:
		return found{subject: TheGPUs, err: errNoDevice}
	case s.Driver.Err != nil:
		return found{subject: subject, err: s.Driver.Err}
	case meansAll && len(failed) > 0 && len(s.gpus.Among(task.Usable)) < len(task.Usable):
		return found{subject: TheGPUs, err: failed[0].Err}
	case meansAll:
		return found{gpus: s.gpus.Among(task.Usable)}
	case s.hasOnlyMIGInstances():
		return found{gpus: s.gpus.WithMIG()}
	case s.opensOnlyItsOwn():
		return s.byFence(task)
	}
	gpus, err := s.byIndex()
	return found{gpus: gpus, subject: subject, err: err}
}

// byFence gives a task the GPUs that it can use.
func (s step) byFence(task fence.Fence) found {
	gpus := s.gpus.Among(task.Usable)
	for _, device := range task.Usable {
		if _, known := gpus.Find(device); known {
			continue
		}
		// A file that the driver does not know has no card behind it, unless a GPU has failed or gone.
		if failed := s.gpus.Failed(); len(failed) > 0 {
			return found{subject: nvidia.Path(device), err: failed[0].Err}
		}
		oneHasGone := s.gpus.Count(s.Worker.Usable) < len(s.granted) && len(s.gpus.WithMIG()) == 0
		if oneHasGone || len(gpus) == 0 {
			return found{subject: nvidia.Path(device), err: nvidia.ErrNoSuchGPU}
		}
	}
	return found{gpus: gpus}
}

// byIndex reads Slurm's list as CUDA will on a node without a fence.
func (s step) byIndex() (gpus nvidia.GPUs, err error) {
	for _, index := range slices.Sorted(slices.Values(s.granted)) {
		if index >= len(s.gpus) {
			return nil, fmt.Errorf("the driver lists only %d GPUs", len(s.gpus))
		}
		if err := s.gpus[index].Err; err != nil {
			return nil, err
		}
		gpus = append(gpus, s.gpus[index])
	}
	return gpus, nil
}

// Granted returns the positions in the step's list, or else in its job's.
func (d Decision) Granted() []int { return d.step.granted }

// OfStep returns the whole GPUs of all the tasks. It adds those that no task is bound to, if the worker's
// fence shows them: it has no more GPUs than Slurm gave the step, so it has just those.
func (d Decision) OfStep() nvidia.GPUs {
	var devices []int
	if len(d.step.Worker.Usable) <= len(d.step.granted) {
		devices = slices.Clone(d.step.Worker.Usable)
	}
	for _, task := range d.Tasks {
		devices = append(devices, task.GPUs.Devices()...)
	}
	return d.step.gpus.Among(devices).Whole()
}

// Includes guesses, without the driver, whether a GPU is the step's. That is good enough for
// a repair, which only gives a GPU the mode that it should have.
func (d Decision) Includes(device, index int) bool {
	s := d.step
	hasAll := s.Slurm.Constrained && (s.Ask.JobWide || len(s.open.Usable) <= len(s.granted))
	if s.isFenced() || hasAll {
		return slices.Contains(s.open.Usable, device)
	}
	return slices.Contains(s.granted, index)
}
