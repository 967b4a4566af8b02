package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gpu_cmode/test/internal/cluster"
)

// This file compares what the judge expects with what has come. It ends the run at the first fault.

// fault is a panic that runSite recovers.
type fault string

func faultf(format string, args ...any) { panic(fault(fmt.Sprintf(format, args...))) }

var callersJob = regexp.MustCompile(` job=(\d+)`)

// compareChanges judges the new entries of the driver's log. users has the jobs that have run meanwhile.
// With onlyOwners, any change of a job's own GPU passes.
func (n *nodeState) compareChanges(users []*allocation, onlyOwners bool) (judged int) {
	changes := n.host.Changes()
	for _, change := range changes[n.judged:] {
		g := n.gpus[slices.IndexFunc(n.gpus, func(g *gpu) bool { return g.device == change.Device })]
		now := byInitial[change.Mode]
		isRight := now == g.now && n.wasBroken || slices.Contains(g.passed, now) || slices.Contains(g.wanted(), now)
		by, isOwn, mayRepair := "gpu-cmode", false, true
		if match := callersJob.FindStringSubmatch(change.By); match != nil {
			by, mayRepair = "job "+match[1], strings.Contains(change.By, " epilog ") && g.wasPending
			for _, a := range users {
				isOwn = isOwn || a.id == match[1] && slices.Contains(a.gpus, g)
				mayRepair = mayRepair || a.id == match[1] && a.job.shape == shard
			}
		}
		switch {
		case g.leftOut, g.gone, !isOwn && (!mayRepair || !isRight):
			faultf("%s: expected no change of %s for %s, which does not have it alone; it was made %s", n.name, g, by, now)
		case !isRight && !onlyOwners:
			faultf("%s: expected %s to stay %v; for a moment, %s made it %s", n.name, g, g.wanted(), by, now)
		}
	}
	return len(changes)
}

// compareModes judges every GPU of the node, and learns from those that could have had one of two modes.
func (n *nodeState) compareModes() {
	modes := n.look()
	for _, g := range n.gpus {
		now, wanted := modes[g], g.wanted()
		if !slices.Contains(wanted, now) && (!g.awaitsRepair || now != g.now) {
			faultf("%s: expected %s to be %v; it is %s", n.name, g, wanted, now)
		}
		g.now, g.passed = now, nil
		g.awaitsRepair = n.broken || g.awaitsRepair && (len(wanted) > 1 || wanted[0] != now)
		if !g.awaitsRepair && len(g.claims) == 0 {
			g.rest = []mode{now}
		}
		if !g.awaitsRepair && len(g.claims) == 0 && now == n.siteDefault() && !n.wasBroken {
			g.pending = false
		}
		g.wasPending = g.pending
	}
}

// report is what a task has seen through CUDA.
type report struct {
	served bool
	modes  map[*gpu]mode
}

// reports reads the lines of puppet.sh for one moment, "up" or "down".
func (n *nodeState) reports(lines [][]string, moment string) (reports []report) {
	for _, words := range lines {
		if words[0] != moment || words[1] != n.name {
			continue
		}
		r := report{slices.Contains(words, "server"), map[*gpu]mode{}}
		for _, g := range n.gpus {
			for _, word := range words {
				if seen, ok := strings.CutPrefix(word, cluster.UUID(n.name, g.device)+"="); ok {
					r.modes[g] = mode(seen)
				}
			}
		}
		reports = append(reports, r)
	}
	return reports
}

// compareRefusals judges the plugin's errors for a step on this node, one for each task that has not run.
func (n *nodeState) compareRefusals(st *step, outcomes []outcome, refusals []string) {
	least, most := 0, 0
	var reasons []string
	for _, o := range outcomes {
		if o.refusal != "" {
			most, reasons = most+o.tasks, append(reasons, o.refusal)
		}
		if o.refusal != "" && !o.either {
			least += o.tasks
		}
	}
	listed := regexp.MustCompile(strings.Join(reasons, "|"))
	if len(refusals) < least || len(refusals) > most || slices.ContainsFunc(refusals, func(text string) bool { return !listed.MatchString(text) }) {
		faultf("%s: expected %d of the %d tasks of %s to be refused %q; %d were: %q", n.name, least, st.tasks, st.name, reasons, len(refusals), refusals)
	}
}

// compareReports judges what the tasks that ran have seen.
func (n *nodeState) compareReports(st *step, outcomes []outcome, reports []report) {
	for _, o := range outcomes {
		var seen []*gpu
		for _, r := range reports {
			isItsTask := len(outcomes) == 1 || slices.ContainsFunc(o.gpus, func(g *gpu) bool { return r.modes[g] != "" })
			if o.served && !r.served && isItsTask {
				faultf("%s: expected a task of %s to be a client of an MPS daemon; it is not", n.name, st.name)
			}
			for g, now := range r.modes {
				isOwn := slices.Contains(o.gpus, g)
				switch {
				case o.mode != "" && len(outcomes) == 1 && now != o.mode && (o.among == nil || slices.Contains(o.among, g)):
					faultf("%s: expected each GPU of %s to be %s; %s was %s", n.name, st.name, o.mode, g, now)
				case o.gpus != nil && isItsTask && !isOwn:
					faultf("%s: expected CUDA to give %s only %v; it gave %s", n.name, st.name, o.gpus, g)
				case isOwn && !g.mig && !slices.Contains(g.wanted(), now) && !g.awaitsRepair:
					faultf("%s: expected %s to find %s %v; it was %s", n.name, st.name, g, g.wanted(), now)
				case isOwn && !slices.Contains(seen, g):
					seen = append(seen, g)
				}
			}
		}
		if len(seen) < len(o.gpus) {
			faultf("%s: expected CUDA to give %s %v; it gave %v", n.name, st.name, o.gpus, seen)
		}
	}
}

var alarm = regexp.MustCompile(`.*gpu_cmode: .*(cannot stop|has died|leaving|panic|the worker).*`)

// mayNeedReset reports whether something may be left for a GPU's next job, or for the administrator.
func (n *nodeState) mayNeedReset() bool {
	return n.wasBroken || n.missedEpilog || slices.ContainsFunc(n.gpus, func(g *gpu) bool { return g.pending })
}

// compareEnd is for a node on which every job has ended, and whose driver works.
func (n *nodeState) compareEnd() {
	for _, g := range n.gpus {
		g.awaitsRepair = false
	}
	n.compareModes()
	if left := n.host.Leftovers(); left != nil {
		faultf("expected nothing to be left; found %v", left)
	}
	if found := alarm.FindString(n.host.Log()) + n.host.Stragglers(); found != "" {
		faultf("%s: expected no alarm; found %s", n.name, found)
	}
}
