package main

import (
	"slices"
)

// This file has the one rule that needs no model of the plugin: once a job has run a task on a GPU,
// that GPU becomes no stricter until the job ends, unless the job's own steps make it so.

// noteTasks notes the GPUs that CUDA has given to a step's tasks. Without a device cgroup, a step
// to which Slurm assigned no GPU sees all, so only its job's count.
func (l launch) noteTasks(reports []report) {
	if l.ranSince == nil {
		l.ranSince = map[*gpu]int{}
	}
	for _, r := range reports {
		for g := range r.modes {
			if _, noted := l.ranSince[g]; !noted && (slices.Contains(l.gpus, g) || slices.Contains(l.list, g)) {
				l.ranSince[g] = len(l.on.host.Changes())
			}
		}
	}
}

// compareStrictness judges the new entries of the driver's log. users has the jobs that have run meanwhile.
func (n *nodeState) compareStrictness(users []*allocation) {
	changes := n.host.Changes()
	for _, g := range n.gpus {
		before := n.site.firstMode
		for i, change := range changes {
			if change.Device != g.device {
				continue
			}
			now := byInitial[change.Mode]
			for _, a := range users {
				since, hasRun := a.ranSince[g]
				if hasRun && i >= max(since, n.judged) && now.stricterThan(before) && !a.mayMakeStricter(g, now, change.By) {
					faultf("%s: job %s has run a task on %s, which was %s; %.200s made it %s", n.name, a.id, g, before, change.By, now)
				}
			}
			before = now
		}
	}
}

func (a *allocation) mayMakeStricter(g *gpu, now mode, caller string) bool {
	if match := callersJob.FindStringSubmatch(caller); match != nil {
		return match[1] == a.id
	}
	// gpu-cmode reset gives a GPU the mode that a running step has asked for.
	return slices.ContainsFunc(g.claims, func(c *claim) bool { return c.of == a && c.mode.ofGPU() == now })
}
