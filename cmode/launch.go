package cmode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// Tasks is the way to a step's tasks, which are in their cgroups and wait to run.
type Tasks interface {
	// Probe has each task try the files.
	Probe(paths []string) []fence.Answer
	// SetDeadline tells them how long to wait from now on.
	SetDeadline(time.Duration)
	// PassLock gives the step's lock to slurmstepd, before the first claim.
	PassLock(lock *os.File) error
	// StartDaemon has one task call mps.Keeper.Hold: it joins the job's daemon, or else starts this one.
	StartDaemon(task int, daemon mps.Daemon, within time.Duration) (mps.Started, error)
}

// Result is the answer for one task.
type Result struct {
	InForce bool           // the task has a GPU in the mode
	Err     error          // the task must not run
	Ignored error          // the task runs all the same: it has turned its job's GPUs down, or has nothing to change
	Got     config.Request // with InForce
	Paths   []string       // of its GPUs
	Client  *mps.Client    // if it is to use a daemon
	Notice  string         // about that daemon, for the user

	daemon      *mps.Daemon // that the task's group holds
	lacksDaemon bool        // Err is about that daemon
}

// StartTasks is the function behind promise 1. It puts each task's GPUs into the requested mode
// for as long as the step lives or, without a request, only repairs them. Release puts back what
// has changed, also after an error.
//
// It also reports whether the driver now has GPUs open that are not the job's.
func (n *Node) StartTasks(step Step, grant Grant, ask Ask, tasks Tasks) (results []Result, opensOthers bool) {
	facts, filesErr := n.gatherFacts(step, grant, tasks)
	limit, began := n.limits.ofLaunch(step), time.Now()
	req := stepRequest{step: step, Ask: ask, scope: n.findScope(step, grant, ask, fence.Union(facts.Tasks))}
	if step.ID == externStep {
		limit.spent = time.Since(began) // slurmstepd itself has waited for the controller
	}
	var listErr error
	facts.Granted, listErr = parseList(req.list)
	tasks.SetDeadline(limit.deadline())
	ctx, stop := limit.start()
	defer stop()

	results = make([]Result, len(facts.Tasks))
	var tooStrict map[int]error
	if req.none || req.doubt != nil {
		tooStrict = n.repairBefore(step, facts, limit.spent)
	}
	dirErr := n.dir.Check()
	switch err := cmp.Or(dirErr, filesErr, listErr); {
	case req.none && step.ID == externStep: // it has no task to refuse
	case req.none, req.ignoresDoubt():
		refuseTooStrict(results, facts, tooStrict)
	case ask.Refusal != nil:
		results = slices.Repeat([]Result{{Err: ask.Refusal}}, len(results))
	case err != nil:
		results = slices.Repeat([]Result{req.refusal(fence.TheGPUs, err)}, len(results))
	default:
		results, opensOthers = n.claimForTasks(ctx, req, facts, tasks)
	}
	for i, r := range results {
		switch {
		case r.Err == nil:
		case req.optional:
			results[i] = Result{Ignored: r.Err}
		case req.takesJobsMode() && !r.lacksDaemon && n.jobHolds(req, facts, facts.Tasks[i]):
			results[i] = Result{Ignored: r.Err, InForce: true, Got: req.Request}
		}
	}
	if req.none || req.yields {
		n.offerJobsDaemon(results, step, grant, facts)
	}
	return results, opensOthers
}

// findScope may ask the controller.
func (n *Node) findScope(step Step, grant Grant, ask Ask, tasks fence.Fence) scope {
	ofJob := func() (string, error) { return grant.OfJob(n.limits.ofQuestion(step, ask.Asks())) }
	if ask.Asks() {
		return scopeOf(ask, grant, n.slurm, tasks, ofJob)
	}
	s := scope{list: grant.list, none: true}
	if s.list == "" && step.ID != externStep && len(tasks.Usable) > 0 && !tasks.Exists() && n.mayNeedRepair(step.Job) {
		s.list, _ = ofJob() // with no answer, the step runs
		s.optional = isPartOfNode(s.list, n.slurm, tasks)
	}
	return s
}

// claimForTasks is the part of a launch that needs the driver.
func (n *Node) claimForTasks(ctx context.Context, req stepRequest, facts fence.Facts, tasks Tasks) (results []Result, opensOthers bool) {
	if len(fence.Union(facts.Tasks).Usable) > 0 {
		facts.GPUs, facts.DriverErr = n.cards.list(ctx)
	}
	choice := fence.Choose(facts)
	req.doubt = cmp.Or(req.doubt, choice.Doubt)
	if req.ignoresDoubt() {
		return make([]Result, len(facts.Tasks)), choice.OpensOthers
	}
	if ctx.Err() != nil {
		var stop func()
		ctx, stop = n.limits.ofLaunch(req.step).startOvertime()
		defer stop()
	}
	groups := groupsOf(choice)
	if req.MPS && req.WantsOneDaemon {
		groups = n.withOneDaemon(groups, req.step, facts.OfStep(choice))
	}
	req.gpuCount, req.unfenced = len(facts.Granted), choice.Unfenced
	req.folder = sync.OnceValues(func() (string, error) { return n.steps.begin(req.step, tasks) })
	return n.startGroups(ctx, choice, groups, tasks, req), choice.OpensOthers
}

// stepRequest is what holds for all of a step's claims.
type stepRequest struct {
	Ask
	scope
	step     Step
	gpuCount int // how many Slurm gave it
	unfenced bool
	folder   func() (string, error) // makes and locks the step's, at the first call
}

// ignoresDoubt is true for a partition's default, which in doubt changes nothing and is not refused.
func (req stepRequest) ignoresDoubt() bool { return req.doubt != nil && req.Source == FromPartition }

// takesJobsMode reports whether the step has no request of its own.
func (req stepRequest) takesJobsMode() bool {
	return !req.JobWide && (req.Source == FromJob || req.Source == FromPartition)
}

// acceptsNoMode reports whether a GPU that has no modes will do. Any number of processes can use one.
func (req stepRequest) acceptsNoMode() bool {
	return req.Mode == nvidia.Shared || req.Source == FromPartition
}

func (req stepRequest) refusal(subject string, err error) Result {
	return Result{Err: fmt.Errorf("cannot set %s to %s: %w", subject, req.Request, err)}
}

// group is the tasks that have the same GPUs, or that are to have the same MPS daemon.
type group struct {
	tasks    []int
	gpus     nvidia.GPUs
	overlaps bool // another group has some of them
}

func groupsOf(choice fence.Choice) (groups []group) {
	for task, chosen := range choice.Tasks {
		if len(chosen.GPUs) == 0 {
			continue
		}
		i := slices.IndexFunc(groups, func(g group) bool { return slices.Equal(g.gpus, chosen.GPUs) })
		if i < 0 {
			i, groups = len(groups), append(groups, group{gpus: chosen.GPUs})
		}
		groups[i].tasks = append(groups[i].tasks, task)
	}
	for i := range groups {
		for j := range groups {
			if i != j && len(groups[i].gpus.Among(groups[j].gpus.Devices())) > 0 {
				groups[i].overlaps = true
			}
		}
	}
	return groups
}

// startGroups works on all groups at once, so that a GPU's fault fails only the tasks that have it.
func (n *Node) startGroups(ctx context.Context, choice fence.Choice, groups []group, tasks Tasks, req stepRequest) []Result {
	calls := make([]*timed.Call[Result], len(groups))
	for i, g := range groups {
		calls[i] = timed.Start(func() (Result, error) { return n.startGroup(ctx, req, g, tasks), nil })
	}
	results := make([]Result, len(choice.Tasks))
	for task, chosen := range choice.Tasks {
		if errors.Is(chosen.Err, fence.ErrOtherVendor) && req.acceptsNoMode() {
			results[task] = Result{Got: req.Request, InForce: req.Mode == nvidia.Shared}
		} else if chosen.Err != nil {
			results[task] = req.refusal(chosen.Subject, chosen.Err)
		}
	}
	for i, g := range groups {
		result, _ := calls[i].Wait(context.Background()) // startGroup keeps to ctx itself
		for _, task := range g.tasks {
			results[task] = result
			if result.daemon != nil {
				results[task].Client = result.daemon.Client(choice.Tasks[task].GPUs)
			}
		}
	}
	return results
}

var errMIG = errors.New("a MIG instance has no compute modes: ask for shared, for no mode, or for a GPU without MIG")

func (n *Node) startGroup(ctx context.Context, req stepRequest, g group, tasks Tasks) Result {
	daemons, err := n.findDaemons(req, g)
	if err != nil {
		return req.refusal(nvidia.Path(g.gpus.Devices()[0]), err)
	}
	if mig := g.gpus.WithMIG(); len(mig) > 0 && req.doubt == nil && !req.acceptsNoMode() {
		return req.refusal(nvidia.Path(mig[0].Device), errMIG)
	}

	var subject atomic.Value // the GPU being worked on, since a call that hangs returns no error
	subject.Store(fence.TheGPUs)
	workingOn := func(path string) { subject.Store(path) }
	got, err := timed.Start(func() (config.Request, error) {
		if req.doubt != nil {
			return req.Request, n.verifyUnchanged(req, g, workingOn)
		}
		return n.claimGPUs(req, g, daemons, workingOn)
	}).Wait(ctx)
	if err != nil {
		path := subject.Load().(string)
		return req.refusal(path, n.records.blame(path, err))
	}

	result := Result{Got: got, InForce: got.Mode != "", Paths: nvidia.Paths(g.gpus.Devices())}
	if got.MPS {
		result.daemon, result.Notice, err = n.holdDaemon(ctx, req, g, tasks)
		if err != nil {
			return Result{Err: req.refusal(result.Paths[0], err).Err, lacksDaemon: true}
		}
	}
	return result
}
