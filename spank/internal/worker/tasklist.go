package worker

// taskList is what a step's worker knows of the step's tasks on this node.
type taskList struct {
	tasks   int
	placed  bool         // Slurm has put the last one into its cgroups
	heard   map[int]bool // those that have asked, or never will
	named   map[int]bool // those whose process is known
	running int          // how many of the named have not ended
}

func newTaskList(tasks int) *taskList {
	return &taskList{tasks: tasks, heard: map[int]bool{}, named: map[int]bool{}}
}

// name returns false if the task's process is known already. Both it and slurmstepd name it.
func (l *taskList) name(task int) bool {
	if l.named[task] {
		return false
	}
	l.named[task] = true
	l.running++
	return true
}

func (l *taskList) processEnded(task int) {
	l.heard[task] = true
	l.running--
}

// complete reports whether the step can be judged.
func (l *taskList) complete() bool { return l.placed && len(l.heard) >= l.tasks }

// allGone reports whether every task that we know of has gone.
func (l *taskList) allGone() bool { return len(l.named) > 0 && l.running == 0 }
