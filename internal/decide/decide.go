package decide

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
)

// The cases in this file are the rows of "A request is met or refused" in docs/promises.md, in the same order.

// Decide is the rule behind promises 1 and 4.
func Decide(f Facts) Decision {
	s := newStep(f)
	if s.needsJob() && f.Job == nil {
		return Decision{NeedsJob: true}
	}
	d := Decision{Firmness: s.firmness(), Doubt: s.doubtAboutOwner(), step: s}
	switch {
	case s.hasNothingToSet(d.Doubt), d.Doubt != nil && f.Ask.Source == FromPartition:
		d.Tasks = s.all(Task{})
	case f.Ask.Refusal != nil:
		d.Tasks = s.all(Task{Verdict: Refuse, Err: f.Ask.Refusal})
	case s.Err != nil:
		d.Tasks = s.all(s.refusal(TheGPUs, s.Err))
	case len(s.open.Usable) > 0 && f.Driver == nil:
		return Decision{NeedsDriver: true}
	default:
		d.decideWithDriver(s)
	}
	for i, task := range s.Tasks {
		d.Tasks[i].Usable = task.Usable
	}
	return d
}

func (s step) hasNothingToSet(doubt *Reason) bool {
	return !s.Ask.Asks() || s.List == "" && len(s.open.Usable) == 0 || s.list == "" && doubt == nil
}

// needsJob is true for a step that Slurm gave no GPU, but that can open its job's. Without a fence, that is
// every srun in a job that has its GPUs through --exclusive, and so also the ranks of mpirun.
func (s step) needsJob() bool {
	switch {
	case s.List != "" || len(s.open.Usable) == 0 || s.Ask.Asks() && s.doubtAboutSharing() != nil:
		return false
	case s.Ask.JobWide:
		return s.Ask.Asks()
	}
	return !s.open.Exists() && (s.Ask.Asks() || s.AwaitsRepair)
}

func (s step) firmness() Firmness {
	onNode := len(s.open.Usable)
	if s.Slurm.Listed {
		onNode = s.Slurm.Count("gpu")
	}
	isTyped := s.Ask.Asks() && s.Ask.Source == FromOption
	switch {
	// Its job has only a part of the node, so the step has turned the GPUs down, as with --gres=none.
	case s.List == "" && s.list != "" && len(s.granted) < onNode && !isTyped && !s.Ask.JobWide:
		return NeverRefuses
	case s.Ask.Source == FromJob, s.Ask.Source == FromPartition:
		return Yields
	case s.List == "" && s.Ask.Source == FromVariable && s.Ask.Request == s.Ask.Outer:
		return Yields
	}
	return MustBeMet
}

const (
	addGres     = "add --gres, as in --gres=gpu:1"
	otherNode   = "use another node"
	setFence    = "set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf"
	setSelect   = "set SelectType=select/cons_tres"
	listAllGPUs = "gres.conf must list every GPU of the node, and Gres= must count them"
)

// doubtAboutNode is for a node on which no GPU is ever one job's alone. Slurm's list means nothing there.
func (s step) doubtAboutNode() *Reason {
	switch {
	case s.Slurm.NoConsume():
		return &Reason{"other jobs may share it (its GRES is no_consume)", otherNode, "take no_consume out of Gres="}
	case !s.Slurm.Listed:
	case s.Slurm.Count("gpu") == 0 && s.Cards.Misnamed != "":
		cure := fmt.Sprintf("write Name=gpu Type=%.64s in gres.conf, and the same GRES in slurm.conf", s.Cards.Misnamed)
		return askSite("the GRES of this node's GPUs is not named gpu", cure)
	case s.Slurm.Count("gpu") == 0:
		return askSite("Slurm does not assign this node's GPUs to jobs", "list the GPUs in gres.conf and Gres=")
	case s.Slurm.Linear:
		return &Reason{"under select/linear, Slurm does not say which GPUs a job has", "ask for no mode, or have the site " + setSelect, setSelect}
	}
	return nil
}

func askSite(cause, siteCure string) *Reason {
	return &Reason{cause, otherNode + ", or have the site " + siteCure, siteCure}
}

// doubtAboutSharing is for GPUs that Slurm gives to several jobs at once.
func (s step) doubtAboutSharing() *Reason {
	hasGres := func(kind string) bool { return s.Slurm.Gres == "" || s.Slurm.Count(kind) > 0 }
	switch {
	case s.doubtAboutNode() != nil:
		return s.doubtAboutNode()
	case s.Shard && hasGres("shard"):
		return &Reason{Cause: "other jobs may share it (" + ShardVar + " is set)", Cure: "ask for a whole GPU"}
	case s.MPSShare && hasGres("mps"):
		return &Reason{Cause: "other jobs may share it (" + MPSShareVar + " is set)", Cure: "ask for a whole GPU"}
	}
	return nil
}

// doubtAboutOwner returns why the step's GPUs may not be its job's alone. It needs no driver.
func (s step) doubtAboutOwner() *Reason {
	switch {
	case s.doubtAboutSharing() != nil:
		return s.doubtAboutSharing()
	case s.Job != nil && s.Job.Err != nil:
		return &Reason{Cause: "Slurm does not say which GPUs are the job's (" + s.Job.Err.Error() + ")", Cure: addGres}
	case s.list == "" && s.Ask.Source == FromOption && !s.Ask.JobWide:
		return &Reason{Cause: "Slurm gave this step no GPU", Cure: addGres}
	case s.list == "":
		return nil
	case s.List == "" && s.Slurm.MayShareGPUs():
		return &Reason{Cause: "Slurm gave this step no GPU, and other jobs may share those of its job", Cure: addGres}
	case s.Slurm.MixesShardsAndWholeGPUs():
		return askSite("this Slurm may also have given it to a job with a shard", "give the node's GPUs a Type= or Cores= in gres.conf, or upgrade Slurm to 23.11.5")
	}
	return nil
}

// doubtAboutCards returns why we cannot tell which cards Slurm's list means.
func (s step) doubtAboutCards() *Reason {
	const wholeNode = "ask for all of the node's GPUs, or have the site " + setFence
	present := s.gpus.Count(s.Worker.Usable) + len(s.Worker.Denied)
	uuids := slices.DeleteFunc(slices.Clone(s.Visible), func(name string) bool { return !strings.HasPrefix(name, "GPU-") })
	opensSpareCard := !s.dropped && len(s.gpus.Among(s.spare)) > 0
	switch {
	case opensSpareCard && !s.Slurm.Constrained:
		return askSite("the node has a card that is not Slurm's, and no device fence shows which GPUs are this job's", setFence)
	case opensSpareCard:
		return askSite("slurmd gives out a card that gres.conf no longer lists", "restart slurmd")
	case s.countIsKnown() && present > s.slurmKnows(): // no fence keeps a task from a GPU that Slurm does not know
		return &Reason{fmt.Sprintf("the node has %d GPUs, but Slurm knows %d", present, s.slurmKnows()), listAllGPUs, listAllGPUs}
	case s.hasOnlyMIGInstances():
		return nil
	case s.needsList() && s.Slurm.Constrained && !s.opensOnlyItsOwn() && s.slurmKnows() > 0:
		return &Reason{"Slurm is told to fence off other jobs' GPUs, but has not", otherNode + "; slurmd's log may say why", "see that gres.conf has File=, and restart slurmd"}
	case (!s.needsList() || s.Slurm.Constrained) && !s.opensOnlyItsOwn():
		cause := fmt.Sprintf("the step can use %s, but Slurm gave it %d of them", strings.Join(nvidia.Paths(s.stepOpens()), ", "), len(s.granted))
		return &Reason{cause, listAllGPUs, listAllGPUs}
	case !s.needsList() || s.Slurm.Constrained:
		return nil

	// The step has a part of a node with no fence. We may take the list for NVML's indices only where it can mean nothing else.
	case len(s.gpus.WithMIG()) > 0:
		return askSite("the node has MIG, and no device fence shows which GPUs are this job's", setFence)
	case s.Worker.OtherVendor && s.slurmKnows() > len(s.Worker.Usable):
		return &Reason{"the node has GPUs of several vendors, and no device fence shows which are this job's", wholeNode, setFence}
	case s.opensOnlyItsOwn():
		return nil
	case slices.ContainsFunc(uuids, func(uuid string) bool { return !s.listHas(uuid) }):
		return &Reason{"CUDA_VISIBLE_DEVICES names other GPUs than Slurm's list", wholeNode, setFence}
	case s.modelsDiffer() && !s.BusOrder && (len(uuids) == 0 || len(uuids) < len(s.Visible)):
		return &Reason{"the node's GPUs are of different models, and CUDA may number them otherwise than Slurm", "export CUDA_DEVICE_ORDER=PCI_BUS_ID", setFence}
	}
	return nil
}

func (d *Decision) decideWithDriver(s step) {
	var ofCards *Reason
	if s.hasCards() && s.list != "" {
		ofCards = s.doubtAboutCards()
	}
	d.Doubt = cmp.Or(d.Doubt, ofCards)
	meansAll := ofCards != nil || s.list == ""
	for _, task := range s.Tasks {
		found := s.find(task, meansAll)
		d.Tasks = append(d.Tasks, s.decideTask(found, d.Doubt))
		d.OpensOthers = d.OpensOthers || found.err != nil && !s.isFenced()
	}
	d.Unfenced = !s.isFenced() && !s.Slurm.Constrained
	d.OpensOthers = s.hasCards() && (d.OpensOthers || meansAll || s.needsList() && !s.opensOnlyItsOwn())
}

// The reasons that are about a task's own cards.
var (
	errOtherVendor = &Reason{Cause: "they are not NVIDIA's, and have no compute modes", Cure: "ask for shared, or for no mode"}
	errMIG         = &Reason{Cause: "a MIG instance has no compute modes", Cure: "ask for shared, for no mode, or for a GPU without MIG"}
	errMIGDaemon   = &Reason{Cause: "MIG is on, and the daemon is for whole GPUs", Cure: "use a GPU without MIG, or ask for no mode"}
	errNoDevice    = &Reason{"the task can use no /dev/nvidiaN", "is the NVIDIA driver loaded?", "correct File= in gres.conf, or keep the node out with node_allow=none:NODE"}
	// The sample prolog for gres/mps takes any MPS process for its own, and sets the node down.
	errGresMPS = &Reason{"the node has Slurm's gres/mps, which cannot run beside this daemon", otherNode + ", or ask for shared", "take mps out of this node's modes with node_allow="}
)

func (s step) decideTask(found found, doubt *Reason) Task {
	isDefault, mig := s.Ask.Source == FromPartition, found.gpus.WithMIG()
	byUUID := s.dropped && s.gpus.Count(s.spare) > 0 && s.instances() == 0 // Slurm itself names MIG instances by their UUIDs
	switch {
	case doubt != nil && isDefault:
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
	case doubt != nil && s.Ask.MPS:
		return s.refusal(found.first(), &Reason{doubt.Cause + ", and the daemon is for whole GPUs that are the job's alone", doubt.Cure, doubt.SiteCure})
	case doubt != nil:
		return Task{Verdict: Check, GPUs: found.gpus, ByUUID: byUUID}
	case len(mig) > 0 && s.Ask.MPS:
		return s.refusal(found.first(), errMIGDaemon)
	case len(mig) > 0 && s.Ask.Mode != nvidia.Shared && !isDefault:
		return s.refusal(nvidia.Path(mig[0].Device), errMIG)
	case s.Ask.MPS && s.Slurm.Count("mps") > 0:
		return s.refusal(found.first(), errGresMPS)
	}
	return Task{Verdict: Claim, GPUs: found.gpus, ByUUID: byUUID}
}

// Verify is the second half of the verdict Check, for one GPU. A MIG instance counts as shared.
func (d Decision) Verify(gpu nvidia.GPU, modeOf func(uuid string) (nvidia.Mode, error)) (err error) {
	mode := nvidia.Shared
	if !gpu.MIG {
		mode, err = modeOf(gpu.UUID)
	}
	if err != nil || mode == d.step.Ask.Mode {
		return err
	}
	return &Reason{fmt.Sprintf("%s, so it stays %s", d.Doubt.Cause, mode), d.Doubt.Cure, d.Doubt.SiteCure}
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
