package worker

// taskProgress is what a step's worker knows of the step's tasks on this node.
type taskProgress struct {
	tasks   int
	placed  bool         // Slurm has put the last one into its cgroups
	heard   map[int]bool // the tasks that have asked to run, or have ended
	named   map[int]bool // the tasks whose process id is known
	running int          // how many of the named have not ended
}

func newTaskProgress(tasks int) *taskProgress {
	return &taskProgress{tasks: tasks, heard: map[int]bool{}, named: map[int]bool{}}
}

// name counts a task's process as running. It returns false the second time: both the task and slurmstepd name it.
func (p *taskProgress) name(task int) bool {
	if p.named[task] {
		return false
	}
	p.named[task] = true
	p.running++
	return true
}

func (p *taskProgress) processEnded(task int) {
	p.heard[task] = true
	p.running--
}

// complete reports whether every task is in its cgroups, and has asked to run or has ended.
func (p *taskProgress) complete() bool { return p.placed && len(p.heard) >= p.tasks }

// allGone reports whether every task that we know of has gone.
func (p *taskProgress) allGone() bool { return len(p.named) > 0 && p.running == 0 }
