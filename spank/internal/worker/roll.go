package worker

// roll is what a step's worker knows of the step's tasks on this node.
type roll struct {
	tasks   int
	placed  bool         // Slurm has put the last one into its cgroups
	heard   map[int]bool // those that have asked, or never will
	named   map[int]bool // those whose process is known
	running int          // how many of the named have not ended
}

func newRoll(tasks int) *roll {
	return &roll{tasks: tasks, heard: map[int]bool{}, named: map[int]bool{}}
}

// name returns false if the task's process is known already. Both it and slurmstepd name it.
func (r *roll) name(task int) bool {
	if r.named[task] {
		return false
	}
	r.named[task] = true
	r.running++
	return true
}

func (r *roll) processEnded(task int) {
	r.heard[task] = true
	r.running--
}

// complete reports whether the step can be judged.
func (r *roll) complete() bool { return r.placed && len(r.heard) >= r.tasks }

// deserted reports whether every task that we know of has gone. A hook of release e4e811f names none.
func (r *roll) deserted() bool { return len(r.named) > 0 && r.running == 0 }
