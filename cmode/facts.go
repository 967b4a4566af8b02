package cmode

import (
	"cmp"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/fence"
)

// gatherFacts asks Slurm's variables, its configuration and the kernel, but neither the controller nor the driver.
func (n *Node) gatherFacts(step Step, grant Grant, ask decide.Ask, tasks Tasks) decide.Facts {
	files, filesErr := fence.ListFiles(n.root)
	facts := decide.Facts{
		Ask:          ask,
		Grant:        grant.Grant,
		Slurm:        n.slurm,
		Cards:        files.Cards(n.root, n.slurm),
		Worker:       n.ownFence(files),
		WorkerInStep: step.depth() < numberedDepth || fence.IsCgroupV1(n.root),
		HasNVIDIA:    fence.HasNVIDIA(n.root, files),
		AwaitsRepair: !ask.Asks() && len(n.selectLeft(step.Job, fence.Fence{}, anyGPU)) > 0,
		Err:          cmp.Or(n.dir.Check(), filesErr),
	}
	if step.ID == externStep {
		facts.Ask.JobWide, facts.Ask.MPS = true, false // the job-wide mode is exclusive; the daemons come with the steps
	}
	for _, answer := range tasks.Probe(files.Paths()) {
		facts.Tasks = append(facts.Tasks, files.Read(answer))
	}
	return facts
}

// isSpare reports whether a card is not Slurm's. Ask after the driver has started, which may make its files.
func (n *Node) isSpare(device int) bool {
	files, _ := fence.ListFiles(n.root)
	return files.Cards(n.root, n.slurm).IsSpare(device)
}

func (n *Node) ownFence(files fence.Files) fence.Fence { return files.Read(n.probe(files.Paths())) }

func (n *Node) probe(paths []string) (answer fence.Answer) {
	for _, path := range paths {
		answer = append(answer, n.access(n.root+path, unix.R_OK|unix.W_OK))
	}
	return answer
}
