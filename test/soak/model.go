package main

import (
	"cmp"
	"fmt"
	"slices"

	"gpu_cmode/test/internal/cluster"
)

// This file and promises.go are the judge. They follow docs/promises.md, and share no code with the plugin.
// This one says which mode each GPU should have.

// nodeState is what the judge knows of a node.
type nodeState struct {
	*node
	site         *site
	host         *cluster.Host
	gpus         []*gpu // in NVML's order
	broken       bool
	wasBroken    bool
	missedEpilog bool          // of a job that keeps its modes
	jobs         []*allocation // those that run now
	judged       int           // how many entries of the driver's log
}

// allocation is one run of a job on one node, as the controller has described it.
type allocation struct {
	job     *job
	id      string
	on      *nodeState
	gpus    []*gpu // for a shard job, none
	daemons []*daemon
	script  mode // what its batch script got

	keepsModes   bool // it was running at a reset that is pending
	mayKeepModes bool // it has started on such a GPU while the driver was broken

	ranSince map[*gpu]int // how many entries the driver's log had when the job's first task ran on a GPU
}

type daemon struct {
	gpus    []*gpu
	holders []*step
}

type gpu struct {
	*card
	now                 mode   // the driver's, when the judge last looked
	rest                []mode // for when no step holds it. There are two if the judge cannot know whether a claim was made.
	claims              []*claim
	holder              *allocation // of the latest claim that has not failed
	pending, wasPending bool        // a reset is pending, and was when the judge last looked
	// awaitsRepair excuses a mode that has not changed. The driver was broken, and nothing has had to repair the GPU since.
	awaitsRepair bool
	passed       []mode // all that it should have had since the judge last looked
}

type claim struct {
	of     *allocation
	step   *step // nil for the job-wide mode
	mode   mode
	rank   rank
	failed bool
}

// rank orders the claims on a GPU. The highest decides, and among equals the first.
type rank int

const (
	givesWay rank = iota
	jobWide
	ofScript
	ofStep
)

func newNodeState(s *site, n *node, host *cluster.Host) *nodeState {
	state := &nodeState{node: n, site: s, host: host}
	for _, c := range n.cards {
		state.gpus = append(state.gpus, &gpu{card: c, now: s.firstMode, rest: []mode{s.firstMode}})
	}
	return state
}

func (g *gpu) String() string { return fmt.Sprint("nvidia", g.device) }

// at returns the GPUs at positions of Slurm's list. With no device cgroup, CUDA takes them for NVML's indices.
func (n *nodeState) at(positions []int) (gpus []*gpu) {
	for _, position := range positions {
		if n.site.deviceCgroup || n.site.notInForce && len(positions) == len(n.listed) {
			position = slices.Index(n.cards, n.listed[position])
		}
		gpus = append(gpus, n.gpus[position])
	}
	return gpus
}

// siteDefault is empty where a GPU returns to the mode that it had.
func (n *nodeState) siteDefault() mode {
	if n.site.shards && n.site.siteDefault != shared {
		return ""
	}
	return n.site.siteDefault
}

// wanted returns the modes that are right for the GPU now.
func (g *gpu) wanted() []mode {
	var winner *claim
	for _, c := range g.claims {
		if winner == nil || c.rank > winner.rank {
			winner = c
		}
	}
	if winner == nil {
		return g.rest
	}
	return []mode{winner.mode.ofGPU()}
}

func (g *gpu) mayRest(m mode) {
	if m != "" && !slices.Contains(g.rest, m) {
		g.rest = append(slices.Clone(g.rest), m)
	}
}

// settle says that the GPU must have its mode by now, if the driver works.
func (n *nodeState) settle(g *gpu) {
	g.awaitsRepair, g.passed = n.broken, append(g.passed, g.wanted()...)
}

// makesResets reports whether the job's steps make the pending resets of its GPUs.
func (a *allocation) makesResets() bool { return !a.keepsModes && !a.on.site.shards }

// use is the start of a step that claims no GPU. It repairs the GPU, and makes a pending reset.
func (a *allocation) use(g *gpu) {
	a.makeReset(g)
	mayTighten := !a.on.site.shards && (!g.pending || a.makesResets() && !a.mayKeepModes)
	if !g.hasFailedClaim() && (mayTighten || !g.isLessStrictThanWanted()) {
		a.on.settle(g)
	}
}

func (g *gpu) hasFailedClaim() bool {
	return slices.ContainsFunc(g.claims, func(c *claim) bool { return c.failed })
}

func (g *gpu) isLessStrictThanWanted() bool {
	return len(g.claims) == 0 && slices.ContainsFunc(g.rest, func(m mode) bool { return m.stricterThan(g.now) })
}

func (a *allocation) makeReset(g *gpu) {
	if g.pending && a.makesResets() {
		a.mayKeepModes = a.mayKeepModes || a.on.broken
		a.on.makeReset(g, !a.mayKeepModes)
	}
}

func (n *nodeState) makeReset(g *gpu, isSure bool) {
	if !isSure {
		g.mayRest(n.siteDefault())
		return
	}
	if n.siteDefault() != "" {
		g.rest = []mode{n.siteDefault()}
	}
	g.pending = false
	n.settle(g)
}

// mayUse is for where the judge cannot know how far a launch has got.
func (a *allocation) mayUse(g *gpu, claims bool) {
	if g.pending && a.makesResets() || !g.pending && claims {
		g.mayRest(a.on.siteDefault())
	}
}

func (a *allocation) hold(g *gpu, c claim) {
	switch {
	case c.failed:
		a.mayUse(g, true)
	case len(g.claims) == 0 && a.on.siteDefault() != "" && !g.pending:
		g.rest = []mode{a.on.siteDefault()}
	}
	g.claims = append(g.claims, &c)
	if !c.failed { // a claim that fails may not have reached this GPU, and then the job's epilog leaves it alone
		g.holder = a
	}
	a.makeReset(g)
	a.on.settle(g)
}

// release ends a step's claims, or with nil the job-wide mode.
func (a *allocation) release(st *step) {
	for _, g := range a.on.gpus {
		before := len(g.claims)
		g.claims = slices.DeleteFunc(g.claims, func(c *claim) bool { return c.of == a && c.step == st })
		if len(g.claims) < before {
			a.on.settle(g)
		}
	}
	a.daemons = slices.DeleteFunc(a.daemons, func(d *daemon) bool {
		d.holders = slices.DeleteFunc(d.holders, func(holder *step) bool { return holder == st })
		return len(d.holders) == 0
	})
}

// end is the job's end on this node. Its epilog repairs the GPUs that it has claimed.
// If it is the last job that keeps its modes, the epilog also makes the pending resets.
func (a *allocation) end(hadEpilog bool) {
	n := a.on
	for _, g := range n.gpus {
		for _, c := range slices.Backward(slices.Clone(g.claims)) {
			if c.of == a {
				a.release(c.step)
			}
		}
	}
	n.jobs = slices.DeleteFunc(n.jobs, func(other *allocation) bool { return other == a })
	othersKeep := slices.ContainsFunc(n.jobs, func(other *allocation) bool { return other.keepsModes })
	othersMayKeep := slices.ContainsFunc(n.jobs, func(other *allocation) bool { return other.mayKeepModes })
	n.missedEpilog = n.missedEpilog || a.keepsModes && !hadEpilog
	for _, g := range n.gpus {
		if hadEpilog && g.holder == a {
			n.settle(g)
		}
		if hadEpilog && g.pending && (a.keepsModes || a.mayKeepModes) && !othersKeep && !n.site.shards {
			n.makeReset(g, a.keepsModes && !othersMayKeep && !n.broken && !n.missedEpilog)
		}
	}
}

// reset gives each GPU the default. While jobs run, it makes none stricter, and leaves that reset pending.
func (n *nodeState) reset() {
	for _, g := range n.gpus {
		if g.mig || g.leftOut || g.gone {
			continue
		}
		before := g.rest
		g.rest, g.pending = nil, false
		for _, restore := range before {
			goal := cmp.Or(n.siteDefault(), restore)
			if len(n.jobs) == 0 || !goal.stricterThan(restore) {
				restore = goal
			}
			g.mayRest(restore)
			g.pending = g.pending || restore != goal
		}
		if len(n.jobs) > 0 && g.isLessStrictThanWanted() {
			g.pending = true // a restore has failed
		} else {
			n.settle(g)
		}
	}
	isPending := slices.ContainsFunc(n.gpus, func(g *gpu) bool { return g.pending })
	for _, a := range n.jobs {
		a.keepsModes, a.mayKeepModes = isPending, false
	}
	n.missedEpilog = n.missedEpilog && isPending
}

// look reads the modes from the driver.
func (n *nodeState) look() map[*gpu]mode {
	inOrder := slices.SortedFunc(slices.Values(n.gpus), func(a, b *gpu) int { return a.device - b.device })
	modes := map[*gpu]mode{}
	for i, initial := range []byte(n.host.Modes()) {
		modes[inOrder[i]] = byInitial[initial]
	}
	return modes
}
