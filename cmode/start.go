package cmode

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/reconcile"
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
	Ignored error          // the task runs despite this error; see launch.excuse
	Got     config.Request // with InForce
	Paths   []string       // of its GPUs
	Visible string         // if not empty, its CUDA_VISIBLE_DEVICES
	Client  *mps.Client    // if it is to use a daemon
	Notice  string         // about that daemon, for the user

	isFirstHolder bool        // no other step of the job keeps all its GPUs awake
	daemon        *mps.Daemon // that the task's group holds
	lacksDaemon   bool        // Err is about that daemon
}

// StartTasks puts each task's GPUs into the requested mode for as long as the step lives or, without a request,
// only repairs them. Release puts back what has changed, also after an error.
//
// It also reports whether this process should stay for the whole step, to keep the step's GPUs open. Without
// persistence mode, the driver unloads a GPU that no process has open, and is slow to wake it again. The process should
// not stay if another step's process does that already, or if it has other jobs' GPUs open too.
func (n *Node) StartTasks(
	step claims.Step, grant Grant, ask decide.Ask, tasks Tasks,
) (results []Result, shouldStay bool) {
	l := &launch{node: n, step: step, tasks: tasks}
	l.makesResets = !n.slurm.JobsCanShareGPUs() && !n.Store.WasRunningAtReset(step.Job)
	l.dir = sync.OnceValues(func() (string, error) { return n.Store.BeginStep(step, tasks.PassLock) })

	facts := l.gatherFacts(grant, ask)
	limit, began := n.timeouts.ofLaunch(step), time.Now()
	if decide.Decide(facts).NeedsJob {
		facts.Job = &decide.Job{}
		facts.Job.Assigned, facts.Job.Err = grant.OfJob(n.timeouts.ofController(step, ask.Asks()))
	}
	if step.IsExtern() {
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

	l.Ask, l.Decision = facts.Ask, decide.Decide(facts)
	results = l.carryOut(ctx)
	l.excuse(results)
	l.offerJobsDaemon(results, grant.pipes)
	l.markIfResetIsStillPending(results, facts.Job != nil && facts.Job.Err != nil)
	return results, !l.OpensOthers && slices.ContainsFunc(results, func(r Result) bool { return r.isFirstHolder })
}

// launch is what holds for all of a step's tasks.
type launch struct {
	decide.Ask
	decide.Decision
	node  *Node
	step  claims.Step
	tasks Tasks
	dir   func() (string, error) // makes and locks the step's directory, at the first call

	// makesResets says that this step may carry out the pending resets of its GPUs. Its job began after the last
	// gpu-cmode reset, and has its GPUs alone, so no job from before the reset can be using them.
	makesResets bool
}

// gatherFacts asks Slurm's variables, its configuration and the kernel, but neither the controller nor the driver.
func (l *launch) gatherFacts(grant Grant, ask decide.Ask) decide.Facts {
	node := l.node.cards()
	facts := decide.Facts{
		Ask:          ask,
		Grant:        grant.Grant,
		Node:         node,
		WorkerInStep: !l.step.IsNumbered() || inventory.IsCgroupV1(l.node.root),
		AwaitsRepair: !ask.Asks() && len(l.toRepair()) > 0,
		Err:          l.node.Store.Dir.Check(),
	}
	if l.step.IsExtern() {
		// For mps, the job-wide mode is exclusive. The daemons start with the steps.
		facts.Ask.JobWide, facts.Ask.MPS = true, false
	}
	for _, answer := range l.tasks.Probe(node.Files.Paths()) {
		facts.Tasks = append(facts.Tasks, node.Files.Access(answer))
	}
	return facts
}

// carryOut works on all groups at once, so that a GPU's fault fails only the tasks that have it.
// That does not hold for a GPU that hangs the driver's start.
func (l *launch) carryOut(ctx context.Context) []Result {
	var tooStrict map[int]error
	if l.has(decide.Nothing) || l.has(decide.LeaveUnchanged) {
		tooStrict = l.repair(ctx)
	}
	groups := groupsOf(l.Tasks)
	if l.MPS && l.WantsOneDaemon {
		groups = l.withOneDaemon(groups)
	}
	calls := make([]*timed.Call[Result], len(groups))
	for i, g := range groups {
		calls[i] = timed.Start(func() (Result, error) { return g.start(ctx, l), nil })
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
		result, _ := calls[i].Wait(context.Background()) // start keeps to ctx itself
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

func (l *launch) has(verdict decide.Verdict) bool {
	return slices.ContainsFunc(l.Tasks, func(task decide.Task) bool { return task.Verdict == verdict })
}

// isOwn guesses, without the driver, whether a GPU is the step's.
func (l *launch) isOwn(device int) bool {
	return l.Includes(device, l.node.reconciler.LikelyIndex(device))
}

// resets reports whether this step carries out a GPU's pending reset.
func (l *launch) resets(device int) bool { return l.makesResets && l.node.Store.Pending(device) != nil }

// toRepair returns the GPUs of the whole node that this step would repair, if they were its own.
func (l *launch) toRepair() []int {
	devices, _ := l.node.withDeadClaim(anyClaim) // a record that cannot be read does not stop a step with no request
	if l.makesResets {
		devices = append(devices, l.node.Store.PendingDevices()...)
	}
	return slices.Compact(slices.Sorted(slices.Values(devices)))
}

// repair is for a step that claims no GPU. It puts back what earlier steps have left on the step's GPUs, and
// makes their pending resets. It returns an error for each device that stays stricter than it should be.
func (l *launch) repair(ctx context.Context) (tooStrict map[int]error) {
	n := l.node
	var attempts []attempt
	for _, device := range slices.DeleteFunc(l.toRepair(), func(device int) bool { return !l.isOwn(device) }) {
		// The GPU must not become stricter if a job from before the reset, or one that shares the GPU, may be using it.
		mayTighten := l.makesResets || !n.slurm.JobsCanShareGPUs() && n.Store.Pending(device) == nil
		occasion := reconcile.Occasion{Resets: l.resets(device), MayTighten: func() bool { return mayTighten }}
		attempts = append(attempts, attempt{device: device, Occasion: occasion})
	}
	withDaemon := n.daemons.LeftOn(func(gpu nvidia.GPU) bool { return l.Includes(gpu.Device, gpu.Index) })
	if attempts == nil && len(withDaemon) == 0 {
		return nil
	}

	limit := n.timeouts.end // but no more than what is left of the launch's own time
	limit.spent = max(limit.work-timed.Left(ctx), 0)
	ctx, stop := limit.start()
	defer stop()
	failures := n.daemons.Repair(withDaemon)
	attempts = n.putBack(ctx, attempts)
	for _, err := range append(failures, failuresOf(attempts)...) {
		n.log(fmt.Sprintf("before %s: %v", l.step, err))
	}
	tooStrict = map[int]error{}
	for _, a := range attempts {
		if a.err != nil && a.Found.StricterThan(a.Mode) {
			const advice = "use another node, and tell your administrator"
			tooStrict[a.device] = fmt.Errorf("an earlier step has left a GPU %s: %w: %s", a.Found, a.failure(), advice)
		}
	}
	return tooStrict
}

// markIfResetIsStillPending is for a job that starts on a GPU whose pending reset it could not make. The job then
// counts as one that was running at the reset: no epilog may make that GPU stricter while the job runs.
func (l *launch) markIfResetIsStillPending(results []Result, gpusAreUnknown bool) {
	runs := slices.ContainsFunc(results, func(r Result) bool { return r.Err == nil })
	mayBeOwn := func(device int) bool { return gpusAreUnknown || l.isOwn(device) }
	if l.makesResets && runs && !l.JobWide && slices.ContainsFunc(l.node.Store.PendingDevices(), mayBeOwn) {
		_ = l.node.Store.MarkRunningAtReset(l.step.Job) // a step with no request must not fail for a full /run
	}
}

// excuse lets a task run despite an error in two cases. Either its step has turned the job's GPUs down, as with
// --gres=none, or it only takes the job's mode, which another step of the job has set already.
func (l *launch) excuse(results []Result) {
	takesJobsMode := !l.JobWide && (l.Source == decide.FromJob || l.Source == decide.FromPartition)
	for i, r := range results {
		switch {
		case r.Err == nil:
		case l.Priority == decide.Optional:
			results[i] = Result{Ignored: r.Err}
		case takesJobsMode && !r.lacksDaemon && l.jobHolds(l.Tasks[i]):
			results[i] = Result{Ignored: r.Err, InForce: true, Got: l.Request}
		}
	}
}

// jobHolds reports whether another step of the job holds each of a task's GPUs in the requested mode.
// It needs no driver, so a user can still get a shell in a job that has lost a GPU.
func (l *launch) jobHolds(task decide.Task) bool {
	store := l.node.Store
	isJobs := func(c claims.Claim) bool { return c.Job == l.step.Job && c.ID != l.step.ID && c.Request() == l.Request }
	held := 0
	for _, device := range task.Usable {
		record, _ := store.Load(device)
		live, _ := store.Split(record)
		if slices.ContainsFunc(live, isJobs) && record.Confirmed == l.Mode && l.isOwn(device) {
			held++
		}
	}
	return held > 0 && held >= min(len(task.Usable), len(l.Numbers())) && store.Dir.Check() == nil
}
