package main

import (
	"fmt"
	"slices"
	"time"
)

// action is one thing that a user or an administrator does. The soak waits for its end before the next begins.
type action struct {
	verb  verb
	job   *job
	steps []*step // several start, or end, at the same moment
	node  *node

	// For startJob and startSteps: what happens to the job this long after the launch has begun.
	signal   string // the options of scancel; after it, the job is over
	suspends bool
	delay    time.Duration
}

type verb int

const (
	startJob verb = iota
	startSteps
	endSteps
	requeueJob // startJob releases it again
	endJob
	breakDriver // it refuses every change of a mode
	repairDriver
	resetNode
	restartSlurmd
)

const (
	jobsOnASite = 16
	jobsAtOnce  = 4
)

// drawPlan mixes the lives of several jobs with events on the nodes. No job has to queue.
func (s *site) drawPlan(d dice) (plan []action) {
	var waiting []*job
	for len(waiting) < jobsOnASite {
		waiting = append(waiting, s.drawJobs(d, fmt.Sprint("j", len(waiting)+1))...)
	}
	var running []*job
	lives, broken := map[*job][]action{}, map[*node]bool{}
	isReset := map[*node]bool{}
	eventful := d.percent(50)
	for len(waiting)+len(running) > 0 {
		if eventful && d.percent(14) {
			plan = append(plan, s.drawEvent(d, broken))
			continue
		}
		// The reset comes early: once a job with a request has used a GPU, that GPU has the default anyway.
		if n := pick(d, s.nodes[:]...); s.switches && !isReset[n] && !broken[n] && slices.ContainsFunc(running, func(j *job) bool { return slices.Contains(j.nodes, n) }) {
			plan, isReset[n] = append(plan, action{verb: resetNode, node: n}), true
			continue
		}
		var j *job
		if len(waiting) > 0 && len(running) < jobsAtOnce && fit(append(running, waiting[0])) && (len(running) == 0 || d.percent(50)) {
			j, waiting, running = waiting[0], waiting[1:], append(running, waiting[0])
			lives[j] = s.drawLife(d, j)
		} else if j = pick(d, running...); len(lives[j]) == 1 && len(j.nodes) == 1 && d.percent(90) {
			continue // it stays as a neighbour, so that the next jobs have different GPUs on different nodes
		}
		plan, lives[j] = append(plan, lives[j][0]), lives[j][1:]
		if len(lives[j]) == 0 {
			running = slices.DeleteFunc(running, func(other *job) bool { return other == j })
		}
	}
	for _, n := range s.nodes {
		if broken[n] {
			plan = append(plan, action{verb: repairDriver, node: n})
		}
	}
	return plan
}

// fit reports whether the jobs can run at once, whichever GPUs Slurm gives to those that name no type.
func fit(jobs []*job) bool {
	for _, n := range jobs[len(jobs)-1].nodes {
		here := slices.DeleteFunc(slices.Clone(jobs), func(j *job) bool { return !slices.Contains(j.nodes, n) })
		if len(here) > 1 && slices.ContainsFunc(here, func(j *job) bool { return j.shape == wholeNode }) {
			return false
		}
		needs := map[string]int{}
		for _, j := range here {
			for kind, count := range j.needs() {
				needs[kind] += count
			}
		}
		for _, kind := range []string{"a", "b"} {
			if needs[kind] > 0 && needs[kind]+needs[""] > n.count(kind) {
				return false
			}
		}
		if needs[""]+needs["a"]+needs["b"] > n.count("") {
			return false
		}
	}
	return true
}

func (s *site) drawEvent(d dice, broken map[*node]bool) action {
	n := pick(d, s.nodes[:]...)
	what := pick(d, breakDriver, breakDriver, resetNode, resetNode, restartSlurmd)
	if what == restartSlurmd && s.notInForce { // a restart would put it in force
		what = resetNode
	}
	if broken[n] {
		what = repairDriver
	}
	broken[n] = what == breakDriver
	return action{verb: what, node: n}
}

// drawLife returns all that a job does.
func (s *site) drawLife(d dice, j *job) []action {
	life := []action{{verb: startJob, job: j}}
	number := 0
	drawSteps := func(overlap bool) (steps []*step) {
		first := s.drawStep(d, j, "")
		copies := pick(d, 1, 1, 1, 1, 1, 1, 2, 3)
		first.overlap = first.overlap || overlap || copies > 1
		for range copies {
			number++
			same := *first
			same.name = fmt.Sprint(j.name, ".", number)
			steps = append(steps, &same)
		}
		return steps
	}
	stages := pick(d, 1, 1, 2, 2, 3)
	if j.command == "srun" {
		stages = pick(d, 0, 0, 1)
	}
	for range stages {
		if j.command == "sbatch" && d.percent(8) {
			life = append(life, action{verb: requeueJob, job: j}, action{verb: startJob, job: j})
		}
		sideBySide := d.percent(30)
		groups := [][]*step{drawSteps(sideBySide)}
		if sideBySide {
			groups = append(groups, drawSteps(true))
		}
		for _, steps := range groups {
			life = append(life, action{verb: startSteps, job: j, steps: steps})
		}
		d.Shuffle(len(groups), func(a, b int) { groups[a], groups[b] = groups[b], groups[a] })
		for _, steps := range groups {
			life = append(life, action{verb: endSteps, job: j, steps: steps})
		}
	}
	life = append(life, action{verb: endJob, job: j})

	at := d.IntN(len(life))
	if harmed := &life[at]; harmed.verb == startSteps || harmed.verb == startJob && j.command != "salloc" {
		harmed.delay = time.Duration(d.IntN(250)) * time.Millisecond
		harmed.suspends = d.percent(6)
		if !harmed.suspends && d.percent(30) {
			harmed.signal = pick(d, "--quiet", "--quiet", "--full -s KILL", "-s INT", "--full -s USR1")
			return life[:at+1]
		}
	}
	return life
}
