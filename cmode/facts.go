package cmode

import (
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/inventory"
)

// gatherFacts asks Slurm's variables, its configuration and the kernel, but neither the controller nor the driver.
func (n *Node) gatherFacts(step Step, grant Grant, ask decide.Ask, tasks Tasks) decide.Facts {
	node := n.cards()
	facts := decide.Facts{
		Ask:          ask,
		Grant:        grant.Grant,
		Node:         node,
		WorkerInStep: step.depth() < numberedDepth || inventory.IsCgroupV1(n.root),
		AwaitsRepair: !ask.Asks() && len(n.selectLeft(step.Job, inventory.Access{}, anyGPU)) > 0,
		Err:          n.dir.Check(),
	}
	if step.ID == externStep {
		facts.Ask.JobWide, facts.Ask.MPS = true, false // the job-wide mode is exclusive; the daemons come with the steps
	}
	for _, answer := range tasks.Probe(node.Files.Paths()) {
		facts.Tasks = append(facts.Tasks, node.Files.Access(answer))
	}
	return facts
}

// cards returns the node's inventory, without the driver's list. Only the first call reads it.
func (n *Node) cards() inventory.Inventory {
	n.readCards.Do(func() { n.inventory = inventory.Read(n.root, n.slurm, n.probe) })
	return n.inventory
}

// Inventory starts the driver first, since that may make the device files.
func (n *Node) Inventory() inventory.Inventory {
	ctx, stop := n.limits.full.start()
	defer stop()
	gpus, err := n.lookup.List(ctx)
	return n.cards().WithDriver(gpus, err)
}
