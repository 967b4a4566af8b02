package cmode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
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
	Warning string         // for the user, if some GPU of the task has no mode
	Err     error          // the task must not run
	Got     config.Request // with InForce
	Paths   []string       // of its GPUs
	Client  *mps.Client    // if it is to use a daemon
	Notice  string         // about that daemon, for the user

	daemon *mps.Daemon // that the task's group holds
}

// StartTasks is the function behind promise 1. It puts each task's GPUs into the requested mode
// for as long as the step lives or, without a request, only repairs them. Release puts back what
// has changed, also after an error.
//
// It also reports whether the driver now has GPUs open that are not the job's.
func (n *Node) StartTasks(step Step, grant Grant, request config.Request, tasks Tasks) (results []Result, opensOthers bool) {
	facts, factsErr := n.gatherFacts(step, grant, tasks)
	limit := n.limits.ofLaunch(step)
	tasks.SetDeadline(limit.deadline())
	ctx, stop := limit.start()
	defer stop()

	sharedBy := grant.sharedBy(n.slurm)
	if request.Mode == "" || sharedBy != "" {
		n.repairBefore(step, facts)
	}
	if request.Mode == "" || (request.Weak && sharedBy != "") {
		return n.withJobsDaemon(make([]Result, len(facts.Tasks)), step, grant, facts), false
	}
	dirErr := n.dir.Check()
	if err := cmp.Or(dirErr, factsErr); err != nil {
		return slices.Repeat([]Result{refusal(request, fence.TheGPUs, err)}, len(facts.Tasks)), false
	}

	if len(fence.Union(facts.Tasks).Usable) > 0 {
		facts.GPUs, facts.DriverErr = n.cards.list(ctx)
	}
	choice := fence.Choose(facts)
	if ctx.Err() != nil {
		ctx, stop = limit.startOvertime()
		defer stop()
	}
	groups := groupsOf(choice)
	if request.MPS && grant.insideMPS {
		groups = n.withOneDaemon(groups, step, facts.OfStep(choice))
	}
	results = n.startGroups(ctx, choice, groups, tasks, stepRequest{
		gpuCount: len(facts.Granted),
		step:     step,
		request:  request,
		sharedBy: sharedBy,
		unfenced: choice.Unfenced,
		folder:   sync.OnceValues(func() (string, error) { return n.steps.begin(step, tasks) }),
	})
	if request.Weak {
		results = n.withJobsDaemon(results, step, grant, facts)
	}
	return results, choice.OpensOthers
}

// stepRequest is what holds for all of a step's claims.
type stepRequest struct {
	step     Step
	request  config.Request
	gpuCount int    // how many Slurm gave it
	sharedBy string // the variable that shows other jobs may use the same GPUs
	unfenced bool
	folder   func() (string, error) // makes and locks the step's, at the first call
}

// group is the tasks that have the same GPUs, or that are to have the same MPS daemon.
type group struct {
	tasks    []int
	gpus     nvidia.GPUs
	overlaps bool // another group has some of them
}

func groupsOf(choice fence.Choice) (groups []group) {
	for task, chosen := range choice.Tasks {
		if chosen.Err != nil {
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
		if chosen.Err != nil {
			results[task] = refusal(req.request, chosen.Subject, chosen.Err)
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

func (n *Node) startGroup(ctx context.Context, req stepRequest, g group, tasks Tasks) Result {
	devices := g.gpus.Whole().Devices()
	result := Result{Paths: nvidia.Paths(devices)}
	daemons, err := n.findDaemons(req, g)
	if err != nil {
		return refusal(req.request, nvidia.Path(g.gpus.Devices()[0]), err)
	}

	var subject atomic.Value // the GPU being worked on, since a call that hangs returns no error
	subject.Store(fence.TheGPUs)
	mode, err := timed.Start(func() (nvidia.Mode, error) {
		return n.claimGPUs(req, g, daemons, func(working string) { subject.Store(working) })
	}).Wait(ctx)
	if err != nil {
		path := subject.Load().(string)
		return refusal(req.request, path, n.records.blame(path, err))
	}

	result.Got, result.InForce = config.Request{Mode: mode, MPS: req.request.MPS}, len(devices) > 0 && mode != ""
	if mig := nvidia.Paths(g.gpus.WithMIG().Devices()); len(mig) > 0 && !req.request.Weak {
		result.Warning = fmt.Sprintf("mode %s is not set on %s: the plugin sets no mode for a MIG instance", req.request, strings.Join(mig, ", "))
	}
	if req.request.MPS {
		if result.daemon, result.Notice, err = n.holdDaemon(ctx, req, g, tasks); err != nil {
			return refusal(req.request, result.Paths[0], err)
		}
	}
	return result
}

// refusal keeps a task from running, unless the error only says that there is no mode to set.
func refusal(request config.Request, subject string, err error) Result {
	var noMode fence.NoMode
	harmless := errors.As(err, &noMode) && (!request.MPS || noMode == fence.ErrOtherVendor)
	switch {
	case !harmless:
		return Result{Err: fmt.Errorf("cannot set %s to %s: %w", subject, request, err)}
	case request.Weak:
		return Result{}
	}
	return Result{Warning: fmt.Sprintf("mode %s is not set: %v", request, err)}
}
