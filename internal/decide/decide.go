package decide

import (
	"cmp"
	"fmt"
	"slices"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
)

// Decide says for each task whether its GPUs get the mode. They do only if Slurm gave them to this
// job alone. A task that would run without its mode is refused.
func Decide(f Facts) Decision {
	s := newStep(f)
	if s.needsJob() && f.Job == nil {
		return Decision{NeedsJob: true}
	}
	d := Decision{Priority: s.priority(), Reason: s.reasonInOwner(), step: s}
	switch {
	case s.hasNothingToSet(d.Reason), d.Reason != nil && f.Ask.Source == FromPartition:
		d.Tasks = s.all(Task{})
	case f.Ask.Refusal != nil:
		d.Tasks = s.all(Task{Verdict: Refuse, Err: f.Ask.Refusal})
	case s.Err != nil:
		d.Tasks = s.all(s.refusal(TheGPUs, s.Err))
	case s.canOpenAGPU() && !f.Node.AskedDriver:
		return Decision{NeedsDriver: true}
	default:
		d.decideWithDriver(s)
	}
	for i, task := range s.Tasks {
		d.Tasks[i].Usable = s.usable(task)
	}
	return d
}

func (s step) canOpenAGPU() bool { return len(s.usable(s.tasks)) > 0 }

func (s step) hasNothingToSet(reason *Reason) bool {
	return !s.Ask.Asks() || !s.hasOwnGPUs && !s.canOpenAGPU() || s.numberList == "" && reason == nil
}

// needsJob is true for a step that Slurm gave no GPU, but that can open its job's. Without a device cgroup,
// that is every srun in a job that has its GPUs through --exclusive, and so also the ranks of mpirun.
func (s step) needsJob() bool {
	switch {
	case s.hasOwnGPUs || !s.canOpenAGPU() || s.Ask.Asks() && s.reasonInSharing() != nil:
		return false
	case s.Ask.JobWide && s.Ask.Asks():
		return true
	}
	return !s.tasks.IsRestricted() && (s.Ask.Asks() || s.AwaitsRepair)
}

func (s step) priority() Priority {
	hasOption := s.Ask.Asks() && s.Ask.Source == FromOption
	switch {
	case s.hasTurnedGPUsDown() && !hasOption && !s.Ask.JobWide:
		return Optional
	case s.Ask.Source == FromJob, s.Ask.Source == FromPartition:
		return Inherited
	case !s.hasOwnGPUs && s.Ask.Source == FromVariable && s.Ask.Request == s.Ask.Outer:
		return Inherited
	}
	return Required
}

// hasTurnedGPUsDown recognizes "srun --gres=none": a step with no GPU, whose job has only some of
// the node's GPUs. If the job has all the GPUs, or a shard of the only one, we assume --exclusive,
// under which Slurm also assigns a step no GPU.
func (s step) hasTurnedGPUsDown() bool {
	onNode := len(s.tasks.Usable)
	if s.slurm.Listed {
		onNode = s.Node.Counted()
	}
	return !s.hasOwnGPUs && s.numbers != nil && len(s.numbers) < onNode && !s.slurm.GresConf.NoDevices
}

func (d *Decision) decideWithDriver(s step) {
	hasCards := s.Node.AskedDriver && s.Node.DriverErr == nil
	var areKnown bool
	switch {
	case s.slurm.GresConf.NoDevices:
	case s.numbers == nil: // the step shares its GPUs, and Slurm has not named them
		areKnown = s.tasks.IsRestricted() || s.slurm.Constrained && s.slurm.NoConsume()
	case hasCards:
		reason := s.reasonInCards()
		d.Reason, areKnown = cmp.Or(d.Reason, reason), reason == nil
	}
	// Slurm itself names MIG instances by their UUIDs.
	byUUID := areKnown && s.Node.Counted() > 0 && s.seesUnmanagedCard() && s.hasDeviceCgroup() && s.instances() == 0
	for _, access := range s.Tasks {
		task := s.decideTask(s.find(access, areKnown), d.Reason)
		task.ByUUID = byUUID && task.GPUs != nil
		d.Tasks = append(d.Tasks, task)
	}
	d.NoDeviceCgroup = !s.hasDeviceCgroup()
	d.OpensOthers = hasCards && (!areKnown || !s.hasDeviceCgroup() && !s.hasWholeNode() && !s.hasEveryNumber())
}

// The reasons that are about a task's own cards.
var (
	errOtherVendor = &Reason{
		Cause:  "they are not NVIDIA's, and have no compute modes",
		Advice: "ask for shared, or for no mode",
	}
	errMIG = &Reason{
		Cause:  "a MIG instance has no compute modes",
		Advice: "ask for shared, for no mode, or for a GPU without MIG",
	}
	errMIGDaemon = &Reason{
		Cause:  "MIG is on, and the daemon is for whole GPUs",
		Advice: "use a GPU without MIG, or ask for no mode",
	}
	errNoDevice = &Reason{
		"the task can use no /dev/nvidiaN", "is the NVIDIA driver loaded?",
		"correct File= in gres.conf, or keep the node out with node_allow=none:NODE",
	}
	// Slurm's example prolog for gres/mps would mistake our daemon for its own, and set the node down.
	errGresMPS = &Reason{
		"the node has Slurm's gres/mps, which cannot run beside this daemon", otherNode + ", or ask for shared",
		"take mps out of this node's modes with node_allow=",
	}
)

func (s step) decideTask(found found, reason *Reason) Task {
	isDefault, mig := s.Ask.Source == FromPartition, found.gpus.WithMIG()
	switch {
	case reason != nil && isDefault:
		return Task{}
	case found.isOtherVendors && s.Ask.Mode == nvidia.Shared: // any number of processes can use such a GPU
		return Task{Verdict: Claim}
	case found.isOtherVendors && isDefault:
		return Task{}
	case found.isOtherVendors:
		return s.refusal(TheGPUs, errOtherVendor)
	case found.err != nil:
		return s.refusal(found.subject, found.err)
	case len(found.gpus) == 0:
		return Task{}
	case reason != nil && s.Ask.MPS:
		cause := reason.Cause + ", and the daemon is for whole GPUs that are the job's alone"
		return s.refusal(found.first(), &Reason{cause, reason.Advice, reason.SiteAdvice})
	case reason != nil:
		return Task{Verdict: LeaveUnchanged, GPUs: found.gpus}
	case len(mig) > 0 && s.Ask.MPS:
		return s.refusal(found.first(), errMIGDaemon)
	case len(mig) > 0 && s.Ask.Mode != nvidia.Shared && !isDefault:
		return s.refusal(nvidia.Path(mig[0].Device), errMIG)
	case s.Ask.MPS && s.slurm.Count("mps") > 0:
		return s.refusal(found.first(), errGresMPS)
	}
	return Task{Verdict: Claim, GPUs: found.gpus}
}

// Verify returns an error unless a GPU that is left unchanged has the requested
// mode already. A MIG instance counts as shared.
func (d Decision) Verify(gpu nvidia.GPU, modeOf func(uuid string) (nvidia.Mode, error)) (err error) {
	mode := nvidia.Shared
	if !gpu.MIG {
		mode, err = modeOf(gpu.UUID)
	}
	if err != nil || mode == d.step.Ask.Mode {
		return err
	}
	return &Reason{fmt.Sprintf("%s, so it stays %s", d.Reason.Cause, mode), d.Reason.Advice, d.Reason.SiteAdvice}
}

// TheGPUs is the subject of an error that is about no GPU in particular.
const TheGPUs = "the GPUs"

// CannotSet is the message for a task that must not run.
func CannotSet(subject string, request config.Request, err error) error {
	return fmt.Errorf("cannot set %s to %s: %w", subject, request, err)
}

func (s step) refusal(subject string, err error) Task {
	return Task{Verdict: Refuse, Err: CannotSet(subject, s.Ask.Request, err)}
}

func (s step) all(task Task) []Task { return slices.Repeat([]Task{task}, len(s.Tasks)) }

// Numbers returns Slurm's numbers for the step's GPUs, or else for its job's.
func (d Decision) Numbers() []int { return d.step.numbers }

// OfStep returns the GPUs of all the tasks, except those with MIG. A step can also have a GPU to which no task is
// bound. That GPU is included if the worker's own device cgroup shows it to be the step's.
func (d Decision) OfStep() nvidia.GPUs {
	s := d.step
	var devices []int
	if own := s.usable(s.Node.Own); s.hasDeviceCgroup() && len(own) <= len(s.numbers) {
		devices = slices.Clone(own)
	}
	for _, task := range d.Tasks {
		devices = append(devices, task.GPUs.Devices()...)
	}
	return s.Node.GPUs.Among(devices).Whole()
}

// Includes guesses, without the driver, whether a GPU is the step's. That is good enough for
// a repair, which only gives a GPU the mode that it should have.
func (d Decision) Includes(device, index int) bool {
	s := d.step
	usable := s.usable(s.tasks)
	if s.isRestricted() || s.hasWholeNode() {
		return slices.Contains(usable, device)
	}
	if s.numbersFollowDevices() {
		index = slices.Index(usable, device)
	}
	return slices.Contains(s.numbers, index)
}
