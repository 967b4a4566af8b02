package main

import (
	"cmp"
	"slices"
	"strings"

	"gpu_cmode/test/internal/cluster"
)

// This file has the tables of docs/promises.md: what becomes of a step on one node.

// request is what counts for a step.
type request struct {
	mode   mode
	source source
}

type source int

const (
	typed     source = iota // the option, on this command
	inherited               // a variable
	ofJob
	ofPartition
)

// outcome is what becomes of some of a step's tasks.
type outcome struct {
	tasks   int
	refusal string // a pattern for the reason, or empty if they run
	either  bool   // they may also run
	gpus    []*gpu // what CUDA gives the tasks, together; nil if that is not promised
	mode    mode   // of every GPU that CUDA gives them, if none is changed
	among   []*gpu // if not nil, mode is promised only for these
	served  bool   // by an MPS daemon
}

// launch is a step on one node.
type launch struct {
	*allocation
	step      *step
	list      []*gpu // Slurm's for the step
	hadProlog bool
}

// hasHeard reports whether the node knows the mode that sbatch or salloc gave the job.
func (l launch) hasHeard() bool {
	j := l.job
	return j.mode != "" && j.command != "srun" && l.hadProlog && (l.on.site.prologFlags != "" || j.command == "sbatch" && j.nodes[0] == l.on.node)
}

func (l launch) partitionDefault() mode {
	if l.job.viz && !l.hasHeard() && (l.hadProlog || l.step != nil && !l.step.terminal) {
		return l.on.site.partitionDefault
	}
	return ""
}

func (l launch) request() request {
	st := l.step
	switch {
	case st != nil && st.mode != "" && st.route <= directive:
		return request{st.mode, typed}
	case st != nil && st.mode != "":
		return request{st.mode, inherited}
	case st != nil && !st.terminal && l.job.mode != "":
		return request{l.job.mode, inherited}
	case l.hasHeard():
		return request{l.job.mode, ofJob}
	}
	return request{l.partitionDefault(), ofPartition}
}

// jobsMode is the mode that the job has anyway, as far as the step can know it.
func (l launch) jobsMode(script mode) mode {
	if l.hasHeard() {
		return l.job.mode
	}
	if l.step.terminal {
		script = ""
	}
	return cmp.Or(script, l.partitionDefault())
}

// canOpen returns the GPUs that tasks with these of Slurm's can open. With a device cgroup, a display card does not count.
func (n *nodeState) canOpen(own []*gpu) []*gpu {
	return slices.DeleteFunc(slices.Clone(n.gpus), func(g *gpu) bool { return n.site.deviceCgroup && !slices.Contains(own, g) })
}

// check is a row of the table that says "checked".
type check struct {
	reason string
	ofAll  bool // it is about every GPU that the task can open, and not only its own
}

// checkFor sums up those rows for a step that has these GPUs, or returns nil.
func (l launch) checkFor(own []*gpu) *check {
	n, s := l.on, l.on.site
	var reasons []string
	ofAll, hasPart := false, !s.deviceCgroup && len(own) < len(n.listed)
	byNumbers := !s.deviceCgroup && !s.notInForce
	// If each number that CUDA has is the step's, their order does not matter.
	lacksACard := slices.ContainsFunc(n.gpus, func(g *gpu) bool { return !g.gone && !slices.Contains(own, g) })
	modelsDiffer := n.has(func(c *card) bool { return !c.gone && c.fast != n.cards[0].fast })
	for _, row := range []struct {
		applies bool
		check
	}{
		{l.job.shape == shard, check{"other jobs may share", false}},
		{len(own) == 0, check{"Slurm gave this step no GPU", true}},
		{s.shards && len(l.list) == 0, check{"other jobs may share", false}},
		{s.shards && !s.typed && cluster.Slurm() <= 2311, check{"Type= or Cores=", false}},
		{s.notInForce && hasPart && lacksACard, check{"ConstrainDevices=yes is set", true}},
		{byNumbers && n.has(func(c *card) bool { return c.leftOut }), check{"a card that is not Slurm's", true}},
		{byNumbers && hasPart && n.has(func(c *card) bool { return c.mig }), check{"the node has MIG", true}},
		{byNumbers && hasPart && lacksACard && modelsDiffer && (!s.busOrder || l.step == nil), check{"of different models", true}},
	} {
		if row.applies {
			reasons, ofAll = append(reasons, row.reason), ofAll || row.ofAll
		}
	}
	if reasons == nil {
		return nil
	}
	return &check{strings.Join(reasons, "|"), ofAll}
}

// judge returns what must become of the step's tasks, and makes their claims. script is what the job's script got.
func (l launch) judge(script mode) (outcomes []outcome) {
	n, req := l.on, l.request()
	own, hasList := l.list, len(l.list) > 0
	if !hasList && !n.site.deviceCgroup {
		own = l.gpus
	}
	// The step has turned its job's GPUs down.
	isOptional := !hasList && req.source != typed && len(own) > 0 && len(own) < len(n.listed)
	rank := ofStep
	switch {
	case req.source >= ofJob, isOptional, !hasList && req.source == inherited && req.mode == l.jobsMode(script):
		rank = givesWay
	case l.step.isScript():
		rank = ofScript
	}
	groups := [][]*gpu{own}
	isBound := l.job.shape == perTask && n.site.deviceCgroup && l.step.tasks > 1 // each task has one GPU
	if isBound && (!l.getsOneDaemon(req, script) || slices.ContainsFunc(own, func(g *gpu) bool { return g.mig || g.gone })) {
		groups = slices.Collect(slices.Chunk(own, 1))
	}

	check := l.checkFor(own)
	for _, gpus := range groups {
		var o outcome
		switch {
		case req.mode == "", len(n.canOpen(gpus)) == 0, len(own) == 0 && req.source != typed, check != nil && req.source == ofPartition:
			o = l.withoutRequest(gpus)
		case !slices.Contains(n.site.allow, req.mode):
			l.mayUseAll(gpus)
			o.refusal = "does not allow mode"
		case hasGone(gpus) && (check == nil || !check.ofAll):
			l.mayUseAll(gpus)
			o.refusal = "the driver lists (no such GPU|only)"
		case check != nil && req.source == ofJob && l.holdsAll(gpus, req.mode):
			o = l.withoutRequest(gpus)
		case check != nil:
			o = l.checked(gpus, req, *check)
		default:
			o = l.claim(gpus, req, rank)
		}
		if isOptional {
			o = outcome{}
		}
		if l.job.shape == shard && len(own) == 0 && len(n.listed) == 1 && req.mode != "" && o.refusal == "" {
			o = outcome{refusal: "other jobs may share|does not allow mode", either: true} // its job may seem to have the whole node
		}
		if !hasList {
			o.gpus = nil // CUDA gives it all that it can open
		}
		o.tasks = l.step.tasks / len(groups)
		outcomes = append(outcomes, o)
	}
	return outcomes
}

func hasGone(gpus []*gpu) bool { return slices.ContainsFunc(gpus, func(g *gpu) bool { return g.gone }) }

// holdsAll reports whether the job has claimed each of the GPUs in a mode, and each has that mode.
func (a *allocation) holdsAll(gpus []*gpu, m mode) bool {
	isOurs := func(c *claim) bool { return c.of == a && c.mode == m && !c.failed }
	lacks := func(g *gpu) bool { return !slices.ContainsFunc(g.claims, isOurs) || g.wanted()[0] != m.ofGPU() }
	return len(gpus) > 0 && !slices.ContainsFunc(gpus, lacks)
}

func (l launch) mayUseAll(gpus []*gpu) {
	for _, g := range gpus {
		l.mayUse(g, false)
	}
}

// getsOneDaemon reports whether all tasks share one, whichever GPUs they have.
func (l launch) getsOneDaemon(req request, script mode) bool {
	if req.mode != mps || req.source != ofJob && (script != mps || l.step.terminal) {
		return false
	}
	all, some := l.daemonOn(l.list)
	return all != nil || !some
}

// daemonOn returns the job's daemon that has all of the GPUs, and whether any has one of them.
func (a *allocation) daemonOn(gpus []*gpu) (all *daemon, some bool) {
	for _, d := range a.daemons {
		has := func(g *gpu) bool { return slices.Contains(d.gpus, g) }
		some = some || slices.ContainsFunc(gpus, has)
		if !slices.ContainsFunc(gpus, func(g *gpu) bool { return !has(g) }) {
			all = d
		}
	}
	return all, some
}

// withoutRequest is promise 5, and the row about a repair that fails.
func (l launch) withoutRequest(gpus []*gpu) (o outcome) {
	for _, g := range gpus {
		l.use(g)
		lessStrict := slices.DeleteFunc(slices.Clone(g.wanted()), func(m mode) bool { return !g.now.stricterThan(m) })
		if l.on.broken && len(lessStrict) > 0 {
			isSure := len(lessStrict) == len(g.wanted()) && !slices.ContainsFunc(g.claims, func(c *claim) bool { return c.failed })
			o.either = !isSure && (o.refusal == "" || o.either)
			o.refusal = "an earlier step has left a GPU"
		}
	}
	return o
}

func (l launch) checked(gpus []*gpu, req request, c check) outcome {
	if req.mode == mps {
		return outcome{refusal: c.reason}
	}
	for _, g := range gpus {
		l.use(g)
	}
	if c.ofAll {
		gpus = slices.DeleteFunc(l.on.canOpen(gpus), func(g *gpu) bool { return g.gone })
	}
	modes := l.on.look() // after the repair
	lacks := func(g *gpu) bool { return g.mig && req.mode != shared || !g.mig && modes[g] != req.mode }
	if slices.ContainsFunc(gpus, lacks) {
		return outcome{refusal: c.reason}
	}
	if len(l.list) == 0 {
		return outcome{mode: req.mode, among: gpus} // CUDA gives it all that it can open
	}
	return outcome{mode: req.mode}
}

// claim is for GPUs that are the job's alone.
func (l launch) claim(gpus []*gpu, req request, rank rank) outcome {
	whole := slices.DeleteFunc(slices.Clone(gpus), func(g *gpu) bool { return g.mig })
	if len(whole) < len(gpus) && req.mode != shared && req.source != ofPartition {
		l.mayUseAll(whole)
		return outcome{refusal: "MIG"}
	}
	conflict := l.conflict(whole, req.mode, rank)
	if conflict != "" && rank != givesWay {
		return outcome{refusal: conflict}
	}

	ours := claim{of: l.allocation, step: l.step, mode: req.mode, rank: rank}
	for _, g := range whole {
		with := gpu{claims: append(slices.Clone(g.claims), &ours)}
		ours.failed = ours.failed || l.on.broken && with.wanted()[0] != g.now
	}
	served := req.mode == mps && conflict == "" && l.step != nil
	for _, g := range whole {
		l.hold(g, ours)
		served = served && g.wanted()[0] == exclusive
	}
	if ours.failed {
		return outcome{refusal: "nvmlDeviceSetComputeMode"}
	}
	if d, _ := l.daemonOn(gpus); served && d != nil {
		d.holders = append(d.holders, l.step)
	} else if served {
		l.daemons = append(l.daemons, &daemon{gpus, []*step{l.step}})
	}
	return outcome{gpus: gpus, served: served}
}

// conflict is promise 2, and the rows about MPS daemons.
func (l launch) conflict(gpus []*gpu, wanted mode, rank rank) (refusal string) {
	const pattern = "holds it in mode|daemon serves it|daemon has only some"
	if all, some := l.daemonOn(gpus); some && (all == nil || wanted != mps) {
		return pattern
	}
	for _, g := range gpus {
		for _, other := range g.claims {
			if other.rank == ofStep && other.mode != wanted && rank != ofScript {
				return pattern
			}
		}
	}
	return ""
}

// startJob gives the job its job-wide mode, where that is promised.
func (l launch) startJob() {
	n, req := l.on, l.request()
	if n.site.prologFlags != "contain" {
		return
	}
	l.mayUseAll(l.gpus)
	if len(l.gpus) == 0 || hasGone(l.gpus) || n.site.shards || !slices.Contains(n.site.allow, req.mode) || l.checkFor(l.gpus) != nil {
		return
	}
	rank := jobWide
	if req.source == ofPartition {
		rank = givesWay
	}
	if l.claim(l.gpus, req, rank).refusal != "" {
		l.release(nil)
	}
}
