package decide

import (
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
)

// This file finds the cards that a task's CUDA programs will use. There are two ways:
//
//   - With a device cgroup, they are those of Slurm's cards that the task can open.
//   - Without one, they are the cards that CUDA will take Slurm's numbers for.
//
// Each way has reasons for which it cannot be trusted. A count of cards that does not fit can be such a reason. A count
// that fits proves nothing: three numbers also fit three cards after a fourth card has gone.

// found is a task's cards, or why it has none.
type found struct {
	gpus           nvidia.GPUs
	isOtherVendors bool
	err            error
	subject        string // of err, such as "/dev/nvidia0"
}

func (f found) first() string { return nvidia.Path(f.gpus.Devices()[0]) }

// reasonInCards returns why we cannot tell which cards Slurm's numbers mean.
func (s step) reasonInCards() *Reason {
	switch mismatch := s.Node.Mismatch(); {
	case mismatch.HasTooMany():
		cause := fmt.Sprintf("the node has %d GPUs, but Slurm knows %d", mismatch.Present, mismatch.Counted)
		return &Reason{cause, s.adviceOnGres(), s.adviceOnGres()}
	case s.hasOnlyMIGInstances():
		return nil
	case s.hasDeviceCgroup():
		return s.reasonAgainstCgroup()
	}
	return s.reasonAgainstNumbers()
}

// adviceOnGres is for a node with a card that Slurm does not know.
func (s step) adviceOnGres() string {
	if s.slurm.GresConf.Files == nil && !s.slurm.Dynamic {
		return "gres.conf must name the cards for jobs with File=, and Gres= must count them"
	}
	return "gres.conf must list every GPU of the node, and Gres= must count them"
}

// hasOnlyMIGInstances is for a step that can open every card. Nothing is ever changed for a MIG
// instance, so it does not matter which cards the instances are on.
func (s step) hasOnlyMIGInstances() bool {
	return !s.isRestricted() && !s.hasWholeNode() && len(s.Node.GPUs.WithMIG()) > 0 && s.instances() >= len(s.numbers)
}

// hasWholeNode reports whether the step has as many GPUs as Gres= counts.
func (s step) hasWholeNode() bool { return s.Node.Counted() > 0 && len(s.numbers) >= s.Node.Counted() }

// hasEveryNumber reports whether Slurm's numbers for the step cover every card that CUDA lists, as "0,1" does
// on a node with two cards. The order of the cards then does not matter.
func (s step) hasEveryNumber() bool {
	lacks := func(gpu nvidia.GPU) bool { return !slices.Contains(s.numbers, gpu.Index) }
	return !slices.ContainsFunc(s.Node.GPUs, lacks) && !s.slurmExportsUUIDs()
}

// find returns a task's cards. If areKnown is false, it returns every card that the task can open.
func (s step) find(task inventory.Access, areKnown bool) found {
	usable, failed := s.usable(task), s.Node.GPUs.Failed()
	goesByNumbers := !s.hasDeviceCgroup() && !s.hasWholeNode() && s.numbers != nil
	switch {
	case task.Err != nil:
		return found{subject: TheGPUs, err: task.Err}
	// A node whose NVIDIA driver is broken may have /dev/dri too, for its display.
	case len(usable) == 0 && task.OtherVendor && (len(s.Node.Files.Devices) > 0 || !s.Node.Files.HasNVIDIA):
		return found{isOtherVendors: true}
	case len(usable) == 0:
		return found{subject: TheGPUs, err: errNoDevice}
	case s.Node.DriverErr != nil && goesByNumbers:
		return found{subject: "GPU " + s.numberList, err: s.Node.DriverErr}
	case s.Node.DriverErr != nil:
		return found{subject: nvidia.Path(usable[0]), err: s.Node.DriverErr}
	case !areKnown && len(failed) > 0 && len(s.Node.GPUs.Among(task.Usable)) < len(task.Usable):
		return found{subject: TheGPUs, err: failed[0].Err}
	case !areKnown:
		return found{gpus: s.Node.GPUs.Among(task.Usable)}
	case s.numbers != nil && s.hasOnlyMIGInstances():
		return found{gpus: s.Node.GPUs.WithMIG()}
	case goesByNumbers:
		gpus, err := s.byNumbers()
		return found{gpus: gpus, subject: "GPU " + s.numberList, err: err}
	}
	return s.behind(usable)
}

// The first way: a device cgroup.

// usable returns the devices that a process can open. A device cgroup never denies a card
// that Slurm does not manage, so with a device cgroup such a card is left out.
func (s step) usable(process inventory.Access) []int {
	if !s.hasDeviceCgroup() || s.Node.Counted() == 0 || s.slurm.GresConf.NoDevices || s.gresConfIsNewer() {
		return process.Usable
	}
	return s.Node.Managed(process.Usable)
}

// gresConfIsNewer reports whether a card has been taken out of gres.conf since slurmd started. Slurm has then given
// the step more GPUs than the step can open among those that gres.conf still names.
func (s step) gresConfIsNewer() bool {
	own := s.Node.Own.Usable
	hasTooFew := len(s.Node.Managed(own))+s.instances() < len(s.numbers)
	return hasTooFew && len(s.Node.Unmanaged(own)) > 0 && !slices.Contains(s.Node.Gres.Devices, inventory.NoCard)
}

// reasonAgainstCgroup returns nil if the step can open no more of Slurm's cards than Slurm gave it.
func (s step) reasonAgainstCgroup() *Reason {
	if s.gresConfIsNewer() {
		return forSite("slurmd gives out a card that gres.conf no longer lists", "restart slurmd")
	}
	// The tasks may be bound to only some of the step's GPUs, so the worker's own access tells more.
	devices := s.usable(s.tasks)
	if s.WorkerInStep {
		devices = s.usable(s.Node.Own)
	}
	opens := s.Node.GPUs.Count(devices)
	if !s.isRestricted() && !s.hasWholeNode() && !s.hasEveryNumber() {
		// Count device files, and not cards: a file whose card has gone may be another job's.
		opens = len(devices)
	}
	furtherInstances := max(s.instances()-len(s.Node.GPUs.Among(devices).WithMIG()), 0) // one card can have several
	switch {
	case opens+furtherInstances <= len(s.numbers):
		return nil
	case !s.isRestricted() && s.Node.Counted() > 0:
		const cause = "ConstrainDevices=yes is set, but the step can open other jobs' GPUs"
		const siteAdvice = "see that gres.conf has File=, and restart slurmd"
		return &Reason{cause, otherNode + "; slurmd's log may say why", siteAdvice}
	}
	paths := strings.Join(nvidia.Paths(devices), ", ")
	cause := fmt.Sprintf("the step can use %s, but Slurm gave it %d of them", paths, len(s.numbers))
	return &Reason{cause, s.adviceOnGres(), s.adviceOnGres()}
}

// behind returns the cards behind the device files that a task can open.
func (s step) behind(devices []int) found {
	gpus := s.Node.GPUs.Among(devices)
	for _, device := range devices {
		if _, isListed := gpus.Find(device); isListed {
			continue
		}
		// A file that the driver does not know has no card behind it, unless a GPU has failed or gone.
		if failed := s.Node.GPUs.Failed(); len(failed) > 0 {
			return found{subject: nvidia.Path(device), err: failed[0].Err}
		}
		oneHasGone := s.Node.GPUs.Count(s.usable(s.Node.Own)) < len(s.numbers) && len(s.Node.GPUs.WithMIG()) == 0
		if oneHasGone || len(gpus) == 0 && s.numbers != nil {
			return found{subject: nvidia.Path(device), err: nvidia.ErrNoSuchGPU}
		}
	}
	return found{gpus: gpus}
}

// seesUnmanagedCard reports whether CUDA counts a card that Slurm does not.
func (s step) seesUnmanagedCard() bool {
	return s.Node.GPUs.Count(s.Node.Unmanaged(s.Node.Own.Usable)) > 0
}

// The second way: Slurm's numbers.

// reasonAgainstNumbers returns nil if the numbers can be read in only one way, or if the step has the whole node.
func (s step) reasonAgainstNumbers() *Reason {
	const wholeNode = "ask for all of the node's GPUs, or have the site " + constrainDevices
	const noCgroup = ", and no device cgroup shows which GPUs are this job's"
	gpus, uuids := s.Node.GPUs, s.visibleWith("GPU-")
	switch {
	case s.slurm.Err != nil:
		return forSite(s.slurm.Err.Error()+noCgroup, "correct that file")
	case len(gpus.Among(s.Node.Unmanaged(s.Node.Own.Usable))) > 0:
		return forSite("the node has a card that is not Slurm's"+noCgroup, constrainDevices)
	case s.hasWholeNode():
		return nil
	case len(gpus.WithMIG()) > 0:
		return forSite("the node has MIG"+noCgroup, constrainDevices)
	case s.Node.Own.OtherVendor && s.Node.Counted() > len(s.Node.Own.Usable):
		return &Reason{"the node has GPUs of several vendors" + noCgroup, wholeNode, constrainDevices}
	case slices.ContainsFunc(uuids, func(uuid string) bool { return !s.numbersInclude(uuid) }):
		return &Reason{"CUDA_VISIBLE_DEVICES names other GPUs than Slurm assigned", wholeNode, constrainDevices}
	case len(uuids) > 0 && len(uuids) == len(s.Visible), s.hasEveryNumber():
		return nil
	case s.slurmExportsUUIDs() && !s.knowsSlurmsOrder():
		const cause = "under Flags=env_uuid, Slurm may number this node's GPUs otherwise than the driver"
		return &Reason{cause, wholeNode, constrainDevices}
	case !s.slurmExportsUUIDs() && s.modelsDiffer() && !s.BusOrder:
		const cause = "the node's GPUs are of different models, and CUDA may number them otherwise than Slurm"
		return &Reason{cause, "export CUDA_DEVICE_ORDER=PCI_BUS_ID before you submit", constrainDevices}
	}
	return nil
}

// slurmExportsUUIDs reports whether Slurm itself turns its numbers into cards, as it does under Flags=env_uuid.
// If it has given the step numbers all the same, slurmd has not yet read that flag.
func (s step) slurmExportsUUIDs() bool {
	gotNumbers := s.hasOwnGPUs && len(s.visibleWith("GPU-")) < len(s.Visible)
	return s.slurm.GresConf.EnvUUID && !gotNumbers
}

// knowsSlurmsOrder reports whether we can tell which card Slurm means by a number under Flags=env_uuid. slurmd
// numbered the cards that it found at its start, so none may have gone since. AutoDetect=full can use the driver's
// order or that of the device numbers, so there the two must agree.
func (s step) knowsSlurmsOrder() bool {
	bothAgree := slices.IsSortedFunc(s.Node.GPUs, byDevice)
	hasAllCards := s.Node.Mismatch() == nil && len(s.Node.GPUs.Failed()) == 0
	return hasAllCards && (s.slurm.GresConf.AutoDetect != "full" || bothAgree)
}

func byDevice(a, b nvidia.GPU) int { return a.Device - b.Device }

// numbersFollowDevices reports whether Slurm's numbers count the cards in the order of their device numbers.
// Usually they count in the driver's order, since CUDA reads them so.
func (s step) numbersFollowDevices() bool {
	return s.slurmExportsUUIDs() && s.slurm.GresConf.AutoDetect == "nvidia"
}

// inOrder returns the cards in the order of Slurm's numbers.
func (s step) inOrder() nvidia.GPUs {
	if s.numbersFollowDevices() && len(s.Node.GPUs.Failed()) == 0 {
		return slices.SortedFunc(slices.Values(s.Node.GPUs), byDevice)
	}
	return s.Node.GPUs
}

func (s step) byNumbers() (gpus nvidia.GPUs, err error) {
	all := s.inOrder()
	for _, number := range slices.Sorted(slices.Values(s.numbers)) {
		if number >= len(all) {
			return nil, fmt.Errorf("the driver lists only %d GPUs", len(all))
		}
		if err := all[number].Err; err != nil {
			return nil, err
		}
		gpus = append(gpus, all[number])
	}
	return gpus, nil
}

// numbersInclude reports whether one of the step's numbers stands for the GPU with this
// UUID. Like CUDA, it also accepts the start of a UUID.
func (s step) numbersInclude(uuid string) bool {
	all := s.inOrder()
	return slices.ContainsFunc(s.numbers, func(number int) bool {
		return number < len(all) && strings.HasPrefix(all[number].UUID, uuid)
	})
}

func (s step) modelsDiffer() bool {
	named := s.Node.GPUs.Among(s.Node.Own.Usable)
	return slices.ContainsFunc(named, func(gpu nvidia.GPU) bool { return gpu.Model != named[0].Model })
}
