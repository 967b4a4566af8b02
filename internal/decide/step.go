package decide

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/slurmconf"
)

// step is Facts, with what follows from them directly.
type step struct {
	Facts
	slurm slurmconf.Node
	tasks inventory.Access // what any task can open

	hasOwnGPUs bool   // Slurm has assigned GPUs to the step itself
	numbers    []int  // Slurm's numbers for those GPUs, or else for its job's
	numberList string // the same numbers, as Slurm has written them
}

func newStep(f Facts) step {
	s := step{Facts: f, slurm: f.Node.Slurm, tasks: inventory.Union(f.Tasks)}
	// Where File= names plain files, Slurm sets no variable, and the step has whatever its user has exported.
	s.hasOwnGPUs = f.Assigned != "" && !s.slurm.GresConf.NoDevices
	switch {
	case s.reasonInNode() != nil && f.Ask.Asks():
	case s.hasOwnGPUs:
		s.numberList = f.Assigned
	case f.Job != nil:
		s.numberList = f.Job.Assigned
	}
	var listErr error
	s.numbers, listErr = parseList(s.numberList)
	s.Err = cmp.Or(f.Err, f.Node.Files.Err, listErr, f.Node.Own.Err)
	return s
}

// isRestricted reports whether a device cgroup denies some GPU to the worker or to a task.
func (s step) isRestricted() bool { return s.Node.Own.IsRestricted() || s.tasks.IsRestricted() }

// hasDeviceCgroup is also true for a step that has the whole node, to which nothing is denied.
func (s step) hasDeviceCgroup() bool { return s.slurm.Constrained || s.isRestricted() }

// instances returns how many of the step's GPUs are MIG instances. A user can forge
// such names, but that never makes us change more GPUs.
func (s step) instances() int { return len(s.visibleWith("MIG-")) }

func (s step) visibleWith(prefix string) []string {
	lacksPrefix := func(name string) bool { return !strings.HasPrefix(name, prefix) }
	return slices.DeleteFunc(slices.Clone(s.Visible), lacksPrefix)
}

// maxList is less than the 1024 bytes that a hook passes on of a variable. So a list
// that the hook has cut is never taken for a whole one.
const maxList = 1000

// parseList reads Slurm's list of GPUs, such as "0,2,3".
func parseList(text string) ([]int, error) {
	if text == "" {
		return nil, nil
	}
	var positions []int
	for field := range strings.SplitSeq(text, ",") {
		n, err := strconv.ParseUint(field, 10, 16)
		if err != nil || len(text) > maxList || slices.Contains(positions, int(n)) {
			return nil, fmt.Errorf("cannot read Slurm's list of GPUs, %s", config.Quote(text))
		}
		positions = append(positions, int(n))
	}
	return positions, nil
}
