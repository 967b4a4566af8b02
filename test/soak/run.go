package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"gpu_cmode/test/internal/cluster"
)

// run is one site's cluster, on which the actions of a plan are done one by one. After each, every GPU is judged.
type run struct {
	*cluster.Cluster
	site    *site
	nodes   map[*node]*nodeState
	files   map[string]*os.File
	history []string // what has been done

	jobs    map[*job]*jobState
	arrays  map[string]string // the id of each
	steps   map[*step]map[*node][]outcome
	users   []*allocation // the jobs that have run during this action
	refused map[*job]bool
}

// jobState is a job that has been submitted.
type jobState struct {
	id, name string // as in "7" and "5_2"
	on       map[*node]*allocation
	isOver   bool
	heldAt   time.Time // of its requeue
}

func (r *run) note(format string, args ...any) {
	r.history = append(r.history, fmt.Sprintf(format, args...))
}

func (r *run) admin(host *cluster.Host, command string) {
	r.note("%s# %s", host.Name, command)
	if result := host.Root(command); result.Code != 0 {
		faultf("expected %q to work; got %s", command, result)
	}
}

// adminOfGPUs runs a command that must fail on a node that has lost a card, for that reason alone.
func (r *run) adminOfGPUs(n *nodeState, command string) {
	if !n.has(isGone) {
		r.admin(n.host, command)
		return
	}
	r.note("%s# %s", n.name, command)
	result := n.host.Root(command)
	if faults := faultsIn(result); result.Code != 1 || len(faults) != 1 || !strings.Contains(faults[0], "but the driver has") {
		faultf("expected %q to fail for the card that has gone; got %s", command, result)
	}
}

func (r *run) do(a action) {
	r.users = nil
	for _, n := range r.nodes {
		r.users = append(r.users, n.jobs...)
	}
	if state := r.jobs[a.job]; state != nil && state.isOver {
		return // it was refused
	}
	switch n := r.nodes[a.node]; a.verb {
	case startJob:
		r.startJob(a)
	case startSteps:
		r.startSteps(a)
	case endSteps:
		r.endSteps(a.steps)
	case requeueJob:
		r.requeue(a.job)
	case endJob:
		r.endJob(a.job)
	case breakDriver, repairDriver:
		n.broken, n.wasBroken = a.verb == breakDriver, true
		r.note("%s: the driver refuses changes: %v", n.name, n.broken)
		n.host.Faults(map[bool]string{true: "nvmlDeviceSetComputeMode -1 error 999"}[n.broken], n.slow)
	case resetNode:
		r.adminOfGPUs(n, "gpu-cmode reset")
		n.reset()
	case restartSlurmd:
		r.note("%s: slurmd restarts", n.name)
		must(n.host.RestartSlurmd())
	}
	r.compare(a.signal != "")
}

func (r *run) compare(wasHarmed bool) {
	for _, n := range r.site.nodes {
		r.nodes[n].compareStrictness(r.users)
		r.nodes[n].judged = r.nodes[n].compareChanges(r.users, wasHarmed)
		r.nodes[n].compareModes()
	}
}

// start runs a user's command in the background.
func (r *run) start(st *step, command string) {
	r.note("%s$ %s", st.job.user, command)
	command = fmt.Sprintf("%s 2>%[2]s.err; echo $? >%[2]s.status", command, st.name)
	if st != st.job.head && !st.terminal {
		r.order(st.job, command)
		return
	}
	go r.Login.StartWithin(time.Hour, st.job.user, r.profile()+command).Wait()
}

func (r *run) profile() string {
	return map[bool]string{true: "export CUDA_DEVICE_ORDER=PCI_BUS_ID; "}[r.site.busOrder]
}

func (r *run) hasReturned(st *step) bool { return r.lines(st.name+".status") != nil }

// hasBegun waits until a step stands at its gate on all its nodes. It returns false for one that was refused at submission.
func (r *run) hasBegun(st *step) bool {
	until(st.name+" to reach its nodes", forFile, func() bool {
		return len(r.lines(st.name+".witness")) >= len(st.nodes) || r.lines(st.name+".job") != nil || r.hasReturned(st)
	})
	return r.compareSubmission(st, r.hasReturned(st), r.read(st.name+".err"))
}

func (r *run) compareSubmission(st *step, failed bool, output string) (accepted bool) {
	mustFail := st.mode != "" && st.route <= directive && !slices.Contains(r.site.allow, st.mode)
	if failed != mustFail || failed && !strings.Contains(output, "gpu_cmode: this site does not allow mode") {
		faultf("expected %s to be refused at submission: %v; got %q", st.name, mustFail, output)
	}
	r.refused[st.job] = r.refused[st.job] || failed
	return !failed
}

// submit returns false if the job was refused.
func (r *run) submit(j *job, state *jobState) bool {
	switch {
	case !state.heldAt.IsZero():
		time.Sleep(time.Until(state.heldAt.Add(2 * time.Second))) // Slurm rejects a credential from the second of its revocation
		r.admin(r.Login, fmt.Sprintf("scontrol update job=%s StartTime=now && scontrol release %[1]s", state.name))
	case j.command != "sbatch":
		r.start(j.head, j.commandLine())
	case j.element <= 1:
		r.note("%s$ %s", j.user, j.commandLine())
		result := r.Login.Start(j.user, r.profile()+j.commandLine()).Wait()
		if !r.compareSubmission(j.head, result.Code != 0, result.Err) {
			return false
		}
		r.arrays[j.array] = result.Out
	case r.arrays[j.array] == "":
		r.refused[j] = true
		return false
	}
	if j.array != "" && state.heldAt.IsZero() {
		state.name = fmt.Sprint(r.arrays[j.array], "_", j.element)
		r.admin(r.Login, "scontrol release "+state.name)
	}
	return r.hasBegun(j.head)
}

func (r *run) startJob(a action) {
	j := a.job
	if r.jobs[j] == nil {
		r.jobs[j] = &jobState{}
	}
	state := r.jobs[j]
	r.prepare(j.head)
	if state.isOver = !r.submit(j, state); state.isOver {
		return
	}
	if rest, found := r.witnessed(j.name, "begin", j.nodes[0]); found {
		state.id = rest[0]
	} else {
		state.id = r.lines(j.name + ".job")[0][0]
	}
	if j.array == "" {
		state.name = state.id
	}

	var description string
	until("the prologs of "+j.name+" to end", forController, func() bool {
		description = r.Login.Root("scontrol -d show job " + state.name).Out
		return strings.Contains(description, "JobState=RUNNING") && !strings.Contains(description, "Reason=Prolog")
	})
	state.on = map[*node]*allocation{}
	for _, n := range j.nodes {
		on := r.nodes[n]
		its := &allocation{job: j, id: state.id, on: on, gpus: on.at(positionsOn(n, description))}
		r.note("    job %s has %v on %s", state.id, its.gpus, n.name)
		state.on[n], on.jobs, r.users = its, append(on.jobs, its), append(r.users, its)
		_, hadProlog := r.witnessed(state.id, "prolog", n)
		launch{allocation: its, hadProlog: hadProlog}.startJob()
	}
	r.compare(false)
	if j.command == "salloc" {
		return
	}
	r.launch(a, []*step{j.head})
	if a.signal == "" && len(r.steps[j.head]) == 0 {
		r.awaitEnd(j)
	}
}

func (r *run) startSteps(a action) {
	for _, st := range a.steps {
		r.prepare(st)
		r.start(st, st.commandLine(r.jobs[a.job].id))
	}
	r.launch(a, slices.DeleteFunc(slices.Clone(a.steps), func(st *step) bool { return !r.hasBegun(st) }))
}

// launch lets steps that stand at their gates go on, and judges them.
func (r *run) launch(a action, steps []*step) {
	state := r.jobs[a.job]
	for _, st := range steps {
		r.open(st, "launch")
	}
	if a.signal != "" {
		time.Sleep(a.delay)
		r.harm(a)
		return
	}
	if a.suspends {
		time.Sleep(a.delay)
		r.note("login# scontrol suspend %s; sleep 3; scontrol resume %[1]s", state.name)
		r.Login.Root(fmt.Sprintf("scontrol suspend %s && sleep 3 && scontrol resume %[1]s", state.name)) // a job that was refused is over
	}
	for _, st := range steps {
		for _, n := range st.nodes {
			until(fmt.Sprintf("each task of %s on %s to run or to be refused", st.name, n.name), forFile, func() bool {
				return len(r.nodes[n].reports(r.lines(st.name+".reports"), "up"))+len(r.refusals(st, n)) >= st.tasks
			})
			if len(r.refusals(st, n)) == st.tasks {
				r.awaitStep(st, n)
			}
		}
	}
	for _, st := range steps {
		r.judge(st)
	}
	for _, st := range steps {
		for _, n := range st.nodes {
			if r.steps[st][n] == nil {
				state.on[n].release(st)
			}
		}
	}
}

func (r *run) awaitStep(st *step, n *node) {
	until(st.name+" to end on "+n.name, forFile, func() bool { _, ended := r.witnessed(st.name, "end", n); return ended })
}

func (r *run) judge(st *step) {
	state := r.jobs[st.job]
	r.steps[st] = map[*node][]outcome{}
	for _, n := range st.nodes {
		on := r.nodes[n]
		rest, _ := r.witnessed(st.name, "begin", n)
		l := launch{allocation: state.on[n], step: st, list: on.at(numbers(strings.Join(rest[1:], "")))}
		_, l.hadProlog = r.witnessed(state.id, "prolog", n)
		r.note("    %s has %v on %s", st.name, l.list, n.name)
		outcomes, refusals := l.judge(state.on[st.job.nodes[0]].script), r.refusals(st, n)
		on.compareChanges(r.users, true) // first, since it is the worst fault
		on.compareRefusals(st, outcomes, refusals)
		reports := on.reports(r.lines(st.name+".reports"), "up")
		on.compareReports(st, outcomes, reports)
		l.noteTasks(reports)
		if st.isScript() && (outcomes[0].gpus != nil || outcomes[0].mode != "") {
			l.script = l.request().mode
		}
		outcomes[0].mode = "" // from now on, the other jobs on such GPUs may change them
		r.refused[st.job] = r.refused[st.job] || len(refusals) > 0
		if len(refusals) < st.tasks {
			r.steps[st][n] = outcomes
		}
	}
}

// endSteps judges what the tasks see last. When srun returns, the GPUs must be back.
func (r *run) endSteps(steps []*step) {
	steps = slices.DeleteFunc(slices.Clone(steps), func(st *step) bool { return r.steps[st] == nil })
	for _, st := range steps {
		r.note("%s ends", st.name)
		r.open(st, "end")
		if st.isScript() {
			r.order(st.job, "exit")
		}
	}
	for _, st := range steps {
		if st.isScript() {
			r.awaitStep(st, st.nodes[0])
		} else {
			until("the srun of "+st.name+" to return", forFile, func() bool { return r.hasReturned(st) })
		}
		for n, outcomes := range r.steps[st] {
			reports := r.nodes[n].reports(r.lines(st.name+".reports"), "down")
			if ran := st.tasks - len(r.refusals(st, n)); len(reports) != ran {
				faultf("%s: expected %d tasks of %s to reach their end; %d did: %s", n.name, ran, st.name, len(reports), r.read(st.name+".err"))
			}
			r.nodes[n].compareReports(st, outcomes, reports)
		}
	}
	for _, st := range steps {
		for n := range r.steps[st] {
			r.jobs[st.job].on[n].release(st)
		}
	}
}

func (r *run) endJob(j *job) {
	if j.command == "salloc" {
		r.note("%s ends", j.name)
		r.order(j, "exit")
	} else {
		r.endSteps([]*step{j.head})
	}
	r.awaitEnd(j)
}

// harm sends a job a signal, and then lets whatever is left of it end. The judge cannot know which claims were made.
func (r *run) harm(a action) {
	j, state := a.job, r.jobs[a.job]
	r.note("login# scancel %s %s, %s after the launch began", a.signal, state.name, a.delay)
	r.Login.Root("scancel " + a.signal + " " + state.name) // a job that was refused is over
	for _, its := range state.on {
		for _, g := range its.on.gpus {
			if slices.Contains(its.gpus, g) || j.shape == shard {
				its.mayUse(g, true)
			}
		}
	}
	for st := range r.steps {
		if st.job == j {
			r.open(st, "end")
		}
	}
	for _, st := range append(slices.Clone(a.steps), j.head) {
		r.open(st, "end")
	}
	r.order(j, "exit")
	r.awaitEnd(j)
}

func (r *run) awaitEnd(j *job) {
	r.awaitState(j, "")
	r.jobs[j].isOver = true
}

// awaitState waits until a job's run is over, epilogs included, and squeue says this of it.
func (r *run) awaitState(j *job, wanted string) {
	state := r.jobs[j]
	until(j.name+" to end", forController, func() bool {
		result := r.Login.Root("squeue -ho %t -j " + state.name)
		return result.Code == 0 && result.Out == wanted
	})
	for n, its := range state.on {
		_, hadEpilog := r.witnessed(state.id, "epilog", n)
		its.end(hadEpilog)
	}
	must(os.RemoveAll(r.Home(state.id + ".witness")))
}

func (r *run) requeue(j *job) {
	r.admin(r.Login, "scontrol requeuehold "+r.jobs[j].name)
	r.awaitState(j, "PD")
	r.jobs[j].heldAt = time.Now()
}
