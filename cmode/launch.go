package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// Launch is a step whose tasks are in their cgroups, and wait to run.
type Launch struct {
	Step
	Grant   Grant
	Request Request
	Tasks   []*Task
	// Keep gets the step's lock before the first claim, and must pass it to slurmstepd. If
	// it is nil, Step.Folder must be locked already.
	Keep func(lock *os.File) error
	// Pipes is the CUDA_MPS_PIPE_DIRECTORY that the step has inherited.
	Pipes string
}

// Task is one task of a Launch.
type Task struct {
	// Access returns the result of access(2) for each path, in the task. If it is nil,
	// this process is the task.
	Access func(paths []string) ([]error, error)
	// Serve has the task start an MPS daemon, or see that one which has Started answers.
	Serve func(mps.Daemon) (mps.Daemon, error)

	// Node.Start sets the rest.
	Outcome
	Err    error       // the task must not run
	Got    Request     // with InForce
	Paths  []string    // of its GPUs
	Client *mps.Client // if it is to use a daemon
}

// Outcome is the result of a claim that lets the task run.
type Outcome struct {
	InForce bool   // the task has a GPU in the mode
	Warning string // for the user, if some GPU of the task has no mode
}

// launching is one call of Start.
type launching struct {
	*Node
	Launch
	tasks      []*task
	own, union fence // this process's, and what any task may use
	gpus       listing
	subject    string // of an error of choose; empty for each task's first GPU
	unfenced   bool
	seesOthers bool // the driver has other jobs' GPUs open for us
}

type task struct {
	*Task
	fence
	gpus listing
}

const theGPUs = "the GPUs"

func (t *task) firstGPU() string {
	if len(t.usable) == 0 {
		return theGPUs
	}
	return devicePath(t.usable[0])
}

// Claim is Start for a step whose one task is the calling process.
func (n *Node) Claim(step Step, grant Grant, mode Mode) (Outcome, error) {
	t := &Task{}
	n.Start(Launch{Step: step, Grant: grant, Request: Request{Mode: mode}, Tasks: []*Task{t}})
	return t.Outcome, t.Err
}

// Start puts each task's GPUs into the requested mode for as long as the step lives.
// Without a request, it only mends them. Release puts back what has changed, also after an
// error. Start reports whether the driver now has GPUs open that are not the job's.
func (n *Node) Start(launch Launch) (seesOthers bool) {
	l := &launching{Node: n, Launch: launch, subject: theGPUs}
	err := l.probeAll()
	shared := l.Grant.sharedBy(n.settings.slurm)
	if err == nil && (l.Request.Mode == "" || shared != "") {
		l.mendOwn()
	}
	if l.Request.Mode == "" {
		l.joinInherited()
		return false
	}
	if l.Request.Weak && shared != "" {
		return false
	}

	timeout := n.settings.Timeout
	if l.ID == externStep {
		timeout = n.endTimeout() // slurmstepd itself waits, and no cancel can end that
	}
	ctx, stop := limit(timeout)
	defer stop()
	if err == nil {
		err = cmp.Or(n.state.check(), l.checkLock())
	}
	if err == nil {
		err = l.choose(ctx)
	}
	if err != nil {
		for _, t := range l.tasks {
			l.fail(t, cmp.Or(l.subject, t.firstGPU()), err)
		}
		return l.unfenced
	}
	if ctx.Err() != nil { // some GPU hangs, and the others have waited for it
		ctx, stop = timed.Limit(min(timeout/10, 2*time.Second), lateError(timeout))
		defer stop()
	}
	groups := l.groups()
	l.claimAll(ctx, groups, shared)
	if l.Request.MPS {
		l.serveAll(groups)
	} else if l.Request.Weak {
		l.joinInherited()
	}
	return l.seesOthers
}

// probeAll learns the fences. It leaves out of l.tasks a task that cannot answer.
func (l *launching) probeAll() error {
	files, devErr := l.gpuFiles()
	var err error
	l.own, err = l.probe(files, nil)
	for _, asker := range l.Tasks {
		t := &task{Task: asker}
		var unanswered error
		if t.fence, unanswered = l.probe(files, t.Access); devErr != nil || unanswered != nil {
			l.fail(t, theGPUs, cmp.Or(devErr, unanswered))
			continue
		}
		l.tasks = append(l.tasks, t)
		l.union.usable = append(l.union.usable, t.usable...)
		l.union.denied = append(l.union.denied, t.denied...)
		l.union.otherVendor = l.union.otherVendor || t.otherVendor
	}
	slices.Sort(l.union.usable)
	l.union.usable = slices.Compact(l.union.usable)
	return cmp.Or(devErr, err)
}

func (l *launching) checkLock() error {
	if l.Keep == nil && (!isStepFolder(l.Folder) || !l.state.alive(l.Folder)) {
		return errors.New("the step holds no lock under " + l.state.dir + ": slurmd's log says why")
	}
	return nil
}

// fail keeps a task from running, unless the error only says that there is no mode to set.
func (l *launching) fail(t *task, subject string, err error) {
	t.gpus, t.Outcome = nil, Outcome{}
	var harmless noMode
	switch {
	case l.Request.Mode == "":
	case !errors.As(err, &harmless) || l.Request.MPS && harmless != errOtherVendor:
		t.Err = fmt.Errorf("cannot set %s to %s: %w", subject, l.Request, err)
	case !l.Request.Weak:
		t.Warning = fmt.Sprintf("mode %s is not set: %v", l.Request, err)
	}
}

// group is the tasks that have the same GPUs.
type group struct {
	tasks      []*task
	whole, mig []int  // in device order
	owner      string // the folder of the step, this one or an outer, whose daemon is to serve them
}

func (l *launching) groups() (groups []*group) {
	for _, t := range l.tasks {
		g := &group{}
		for _, gpu := range t.gpus {
			if gpu.MIG {
				g.mig = append(g.mig, gpu.Device)
			} else {
				g.whole = append(g.whole, gpu.Device)
			}
		}
		// Every process takes its locks in this order, so none can wait for another in a circle.
		slices.Sort(g.whole)
		slices.Sort(g.mig)
		same := func(other *group) bool { return slices.Equal(g.whole, other.whole) && slices.Equal(g.mig, other.mig) }
		if i := slices.IndexFunc(groups, same); i >= 0 {
			g = groups[i]
		} else if len(t.gpus) > 0 {
			groups = append(groups, g)
		}
		g.tasks = append(g.tasks, t)
	}
	return groups
}
