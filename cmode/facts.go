package cmode

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/fence"
)

// gatherFacts asks Slurm's variables, its configuration and the kernel, but not the driver.
func (n *Node) gatherFacts(step Step, grant Grant, tasks Tasks) (fence.Facts, error) {
	files, filesErr := fence.ListFiles(n.root)
	facts := fence.Facts{
		Visible:      grant.visible,
		BusOrder:     grant.busOrder,
		Constrained:  n.slurm.Constrained,
		Worker:       n.ownFence(files),
		WorkerInStep: step.depth() < numberedDepth || fence.IsCgroupV1(n.root),
		HasNVIDIA:    fence.HasNVIDIA(n.root, files),
	}
	if n.slurm.Listed {
		facts.SlurmKnows = n.slurm.Count("gpu")
	}
	for _, answer := range tasks.Probe(files.Paths()) {
		facts.Tasks = append(facts.Tasks, files.Read(answer))
	}
	return facts, filesErr
}

func (n *Node) ownFence(files fence.Files) fence.Fence { return files.Read(n.probe(files.Paths())) }

func (n *Node) probe(paths []string) (answer fence.Answer) {
	for _, path := range paths {
		answer = append(answer, n.access(n.root+path, unix.R_OK|unix.W_OK))
	}
	return answer
}

// maxList is less than what the hook passes on of a variable, so that a list which it
// had to cut is never taken for a whole one.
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
