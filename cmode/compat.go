package cmode

import (
	"os"
	"time"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/mps"
)

// This file has what earlier releases exported, as callers of StartTasks.

// Launch is a step whose tasks are in their cgroups, and wait to run.
type Launch struct {
	Step
	Grant   Grant
	Request Request
	Tasks   []*Task
	// Keep is Tasks.PassLock. If it is nil, Step.Folder must be locked already.
	Keep func(lock *os.File) error
	// Pipes is the CUDA_MPS_PIPE_DIRECTORY that the step has inherited.
	Pipes string
}

// Task is one task of a Launch.
type Task struct {
	// Access returns the result of access(2) for each path, in the task. If it is nil,
	// this process is the task.
	Access func(paths []string) ([]error, error)
	// Serve is Tasks.StartDaemon.
	Serve func(mps.Daemon) (mps.Daemon, error)

	// Node.Start sets the rest, as in a Result.
	Outcome
	Err    error
	Got    Request
	Paths  []string
	Client *mps.Client
}

// Start is StartTasks, with the results in the launch's tasks.
func (n *Node) Start(launch Launch) (opensOthers bool) {
	launch.Grant.pipes = launch.Pipes
	if launch.Keep != nil {
		launch.Folder = ""
	}
	results, opensOthers := n.StartTasks(launch.Step, launch.Grant, launch.Request, launchTasks{n, launch})
	for i, r := range results {
		t := launch.Tasks[i]
		t.Outcome, t.Err, t.Got, t.Paths, t.Client = r.Outcome, r.Err, r.Got, r.Paths, r.Client
	}
	return opensOthers
}

// Claim is Start for a step whose one task is the calling process.
func (n *Node) Claim(step Step, grant Grant, mode Mode) (Outcome, error) {
	t := &Task{}
	n.Start(Launch{Step: step, Grant: grant, Request: Request{Mode: mode}, Tasks: []*Task{t}})
	return t.Outcome, t.Err
}

// ClaimNoted is Claim for an extern step, with the request that Note recorded, if any.
func (n *Node) ClaimNoted(step Step) (Outcome, error) {
	grant, request, err := n.Noted(step)
	if err != nil || request.Mode == "" || request.Weak {
		return Outcome{}, err
	}
	return n.Claim(step, grant, request.Mode)
}

// Note is NoteRequest for a job's own mode.
func (n *Node) Note(job uint32, grant Grant, mode Mode) error {
	return n.NoteRequest(job, grant, Request{Mode: mode})
}

// NoteDefault is NoteRequest for a partition's default.
func (n *Node) NoteDefault(job uint32, grant Grant, mode Mode) error {
	return n.NoteRequest(job, grant, Request{Mode: mode, Weak: true})
}

// Permit returns the mode that a user's text asks for, if the site allows it.
func (s Settings) Permit(text string) (Mode, error) {
	request, err := s.Request(text)
	return request.Mode, err
}

// launchTasks is a Launch as Tasks.
type launchTasks struct {
	node   *Node
	launch Launch
}

func (l launchTasks) Probe(paths []string) []fence.Answer {
	answers := make([]fence.Answer, len(l.launch.Tasks))
	for i, task := range l.launch.Tasks {
		if task.Access == nil {
			answers[i] = l.node.probe(paths)
		} else if answer, err := task.Access(paths); err == nil {
			answers[i] = answer
		}
	}
	return answers
}

func (launchTasks) SetDeadline(time.Duration) {}

func (l launchTasks) PassLock(lock *os.File) error {
	if l.launch.Keep == nil {
		return l.node.noLock()
	}
	return l.launch.Keep(lock)
}

func (l launchTasks) StartDaemon(task int, daemon mps.Daemon, _ time.Duration) (mps.Started, error) {
	daemon, err := l.launch.Tasks[task].Serve(daemon)
	return mps.Started{Daemon: daemon}, err
}
