package main

import (
	"fmt"
	"slices"

	"gpu_cmode/test/internal/cluster"
)

// This file and promises.go are the judge. They follow docs/promises.md, and share no code with the plugin.
// This one says which mode each GPU should have.

// nodeState is what the judge knows of a node.
type nodeState struct {
	*node
	site    *site
	host    *cluster.Host
	gpus    []*gpu // in NVML's order
	broken  bool
	keepers []*allocation // the jobs that were running at a reset that was postponed
	jobs    []*allocation // those that run now
	judged  int           // how many entries of the driver's log
}

// allocation is one run of a job on one node, as the controller has described it.
type allocation struct {
	job     *job
	id      string
	on      *nodeState
	gpus    []*gpu // for a shard job, none
	daemons []*daemon
	script  mode // what its batch script got

	ranSince map[*gpu]int // how many entries the driver's log had when the job's first task ran on a GPU
}

type daemon struct {
	gpus    []*gpu
	holders []*step
}

type gpu struct {
	*card
	now    mode   // the driver's, when the judge last looked
	rest   []mode // for when no step holds it. There are two if the judge cannot know whether a claim was made.
	claims []*claim
	holder *allocation // of the latest claim
	due    mode        // a reset has postponed this
	repair mode        // and this repair waits with it
	// owed excuses a mode that has not changed. The driver was broken, and nothing has had to repair the GPU since.
	owed   bool
	passed []mode // all that it should have had since the judge last looked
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
	yielding rank = iota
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

// at returns the GPUs at positions of Slurm's list. With no fence, CUDA takes them for NVML's indices.
func (n *nodeState) at(positions []int) (gpus []*gpu) {
	for _, position := range positions {
		if n.site.fence || n.site.notInForce && len(positions) == len(n.listed) {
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
	g.owed, g.passed = n.broken, append(g.passed, g.wanted()...)
}

func (a *allocation) isKept() bool { return slices.Contains(a.on.keepers, a) }

// use is the start of a step on a GPU: it waits for a repair, and for a change that is due.
func (a *allocation) use(g *gpu) {
	if g.due != "" && !a.isKept() {
		a.on.makeDueChange(g)
	}
	if !slices.ContainsFunc(g.claims, func(c *claim) bool { return c.failed }) {
		a.on.settle(g)
	}
}

func (n *nodeState) makeDueChange(g *gpu) {
	if n.broken {
		g.mayRest(g.due) // the change is still due
		return
	}
	if g.owed {
		g.passed = append(g.passed, g.wanted()...) // the repair may come first
	}
	g.rest, g.due = []mode{g.due}, ""
}

// mayUse is for where the judge cannot know how far a launch has got.
func (a *allocation) mayUse(g *gpu, claims bool) {
	if !a.isKept() {
		g.mayRest(g.due)
	}
	if claims && g.due == "" {
		g.mayRest(a.on.siteDefault())
	}
}

func (a *allocation) hold(g *gpu, c claim) {
	switch {
	case c.failed:
		a.mayUse(g, true)
	case len(g.claims) == 0 && a.on.siteDefault() != "" && (g.due == "" || !a.isKept()):
		g.rest = []mode{a.on.siteDefault()}
	}
	if g.due != "" {
		g.mayRest(g.repair)
	}
	g.claims, g.holder = append(g.claims, &c), a
	if g.due != "" && !a.isKept() {
		a.on.makeDueChange(g)
	}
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

// end is the job's end on this node. Its epilog repairs every GPU.
func (a *allocation) end(hadEpilog bool) {
	n, isOurs := a.on, func(other *allocation) bool { return other == a }
	for _, g := range n.gpus {
		for _, c := range slices.Backward(slices.Clone(g.claims)) {
			a.release(c.step)
		}
	}
	n.jobs, n.keepers = slices.DeleteFunc(n.jobs, isOurs), slices.DeleteFunc(n.keepers, isOurs)
	for _, g := range n.gpus {
		if g.due != "" && g.holder == a && n.broken {
			g.mayRest(g.now) // from now on, the repair may wait with the reset
		}
		if g.due != "" && len(n.keepers) == 0 && hadEpilog {
			n.makeDueChange(g)
		}
		if hadEpilog && !slices.ContainsFunc(g.claims, func(c *claim) bool { return c.failed }) {
			n.settle(g)
		}
	}
}

// reset gives each GPU the default. It postpones that where it would make a GPU stricter while jobs run.
func (n *nodeState) reset() {
	for _, g := range n.gpus {
		if g.mig || g.leftOut || g.gone {
			continue
		}
		before, due, staysOwed := g.rest, g.due, false
		g.rest, g.due = nil, ""
		if due == "" {
			g.repair = ""
		}
		for _, kept := range before {
			target := kept
			if n.siteDefault() != "" {
				target = n.siteDefault()
			} else if due != "" {
				target = due
			}
			restore := kept
			if len(g.claims) == 0 && kept.stricterThan(g.now) {
				g.repair, kept = kept, g.now // a restore has failed
			}
			if target.stricterThan(kept) && len(n.jobs) > 0 {
				g.due, n.keepers = target, slices.Clone(n.jobs)
				target = kept
			}
			if g.due != "" && restore != kept && slices.Contains(n.jobs, g.holder) {
				target, staysOwed = restore, true // a running job's own repair does not wait with the reset
			}
			g.mayRest(target)
		}
		if !staysOwed {
			n.settle(g)
		}
	}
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
