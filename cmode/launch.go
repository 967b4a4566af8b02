package cmode

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
)

// Tasks is the way to a step's tasks, which are in their cgroups and wait to run.
type Tasks interface {
	// Probe has each task try the files.
	Probe(paths []string) []inventory.Answer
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
	Visible string         // if not empty, its CUDA_VISIBLE_DEVICES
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
func (n *Node) StartTasks(step Step, grant Grant, ask decide.Ask, tasks Tasks) (results []Result, opensOthers bool) {
	facts := n.gatherFacts(step, grant, ask, tasks)
	limit, began := n.limits.ofLaunch(step), time.Now()
	if decide.Decide(facts).NeedsJob {
		facts.Job = &decide.Job{}
		facts.Job.Assigned, facts.Job.Err = grant.OfJob(n.limits.ofQuestion(step, ask.Asks()))
	}
	if step.ID == externStep {
		limit.spent = time.Since(began) // slurmstepd itself has waited for the controller
	}
	tasks.SetDeadline(limit.deadline())
	ctx, stop := limit.start()
	defer stop()
	if decide.Decide(facts).NeedsDriver {
		facts.Node = facts.Node.WithDriver(n.lookup.List(ctx))
	}
	if ctx.Err() != nil {
		ctx, stop = limit.startOvertime()
		defer stop()
	}

	l := launch{Decision: decide.Decide(facts), Ask: facts.Ask, step: step, worker: facts.Node.Own, tasks: tasks}
	l.folder = sync.OnceValues(func() (string, error) { return n.steps.begin(step, tasks) })
	results = n.carryOut(ctx, l)
	for i, r := range results {
		switch {
		case r.Err == nil:
		case l.Priority == decide.Optional:
			results[i] = Result{Ignored: r.Err}
		case l.takesJobsMode() && !r.lacksDaemon && n.jobHolds(l, l.Tasks[i]):
			results[i] = Result{Ignored: r.Err, InForce: true, Got: l.Request}
		}
	}
	n.offerJobsDaemon(results, l, grant.pipes)
	return results, l.OpensOthers
}

// launch is what holds for all of a step's tasks.
type launch struct {
	decide.Decision
	decide.Ask
	step   Step
	worker inventory.Access
	tasks  Tasks
	folder func() (string, error) // makes and locks the step's, at the first call
}

// takesJobsMode reports whether the step has no request of its own.
func (l launch) takesJobsMode() bool {
	return !l.JobWide && (l.Source == decide.FromJob || l.Source == decide.FromPartition)
}

func (l launch) has(verdict decide.Verdict) bool {
	return slices.ContainsFunc(l.Tasks, func(task decide.Task) bool { return task.Verdict == verdict })
}

// carryOut works on all groups at once, so that a GPU's fault fails only the tasks that have it.
func (n *Node) carryOut(ctx context.Context, l launch) []Result {
	var tooStrict map[int]error
	if l.has(decide.Nothing) || l.has(decide.LeaveUnchanged) {
		tooStrict = n.repairBefore(ctx, l)
	}
	groups := groupsOf(l.Tasks)
	if l.MPS && l.WantsOneDaemon {
		groups = n.withOneDaemon(groups, l.step, l.OfStep())
	}
	calls := make([]*timed.Call[Result], len(groups))
	for i, g := range groups {
		calls[i] = timed.Start(func() (Result, error) { return n.startGroup(ctx, l, g), nil })
	}
	results := make([]Result, len(l.Tasks))
	for i, task := range l.Tasks {
		results[i].Err = task.Err
		if task.Verdict == decide.Nothing && !l.JobWide { // the extern step has no task to refuse
			for _, device := range task.Usable {
				results[i].Err = cmp.Or(results[i].Err, tooStrict[device])
			}
		}
	}
	for i, g := range groups {
		result, _ := calls[i].Wait(context.Background()) // startGroup keeps to ctx itself
		for _, task := range g.tasks {
			results[task] = result
			if l.Tasks[task].ByUUID {
				results[task].Visible = l.Tasks[task].GPUs.UUIDs()
			}
			if result.daemon != nil {
				results[task].Client = result.daemon.Client(l.Tasks[task].GPUs)
			}
		}
	}
	return results
}

// group is the tasks that have the same GPUs, or that are to have the same MPS daemon.
type group struct {
	tasks    []int
	gpus     nvidia.GPUs
	overlaps bool // another group has some of them
}

func groupsOf(tasks []decide.Task) (groups []group) {
	for number, task := range tasks {
		if task.Verdict != decide.Claim && task.Verdict != decide.LeaveUnchanged {
			continue
		}
		i := slices.IndexFunc(groups, func(g group) bool { return slices.Equal(g.gpus, task.GPUs) })
		if i < 0 {
			i, groups = len(groups), append(groups, group{gpus: task.GPUs})
		}
		groups[i].tasks = append(groups[i].tasks, number)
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

func (n *Node) startGroup(ctx context.Context, l launch, g group) Result {
	paths := nvidia.Paths(g.gpus.Devices())
	if len(paths) == 0 {
		return Result{Got: l.Request, InForce: true} // another vendor's, which are always shared
	}
	daemons, err := n.findDaemons(l.step, g)
	if err != nil {
		return Result{Err: decide.CannotSet(paths[0], l.Request, err)}
	}

	var subject atomic.Value // the GPU being worked on, since a call that hangs returns no error
	subject.Store(decide.TheGPUs)
	workingOn := func(path string) { subject.Store(path) }
	got, err := timed.Start(func() (config.Request, error) {
		if l.Tasks[g.tasks[0]].Verdict == decide.LeaveUnchanged {
			return l.Request, n.verifyUnchanged(l, g, workingOn)
		}
		return n.claimGPUs(l, g, daemons, workingOn)
	}).Wait(ctx)
	if err != nil {
		path := subject.Load().(string)
		return Result{Err: decide.CannotSet(path, l.Request, n.records.blame(path, err))}
	}

	result := Result{Got: got, InForce: got.Mode != "", Paths: paths}
	if got.MPS {
		result.daemon, result.Notice, err = n.holdDaemon(ctx, l, g)
		if err != nil {
			return Result{Err: decide.CannotSet(paths[0], l.Request, err), lacksDaemon: true}
		}
	}
	return result
}
