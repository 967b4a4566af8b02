package worker

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// An MPS daemon must start in a task's cgroups and mounts, where the step's worker is not.
// So the task starts a worker as its child, and lends it its own socket to the step's worker.

// childsAnswer is what the child sends before it exits. The task then sends "done".
type childsAnswer struct {
	Daemon mps.Daemon `json:"daemon"`
	Error  string     `json:"error"`
}

// serveThrough returns the step's side of that, for one task of all.
func (s *stepWorker) serveThrough(task socket, all []socket) func(mps.Daemon) (mps.Daemon, error) {
	return func(daemon mps.Daemon) (mps.Daemon, error) {
		start, _, _ := s.gpus.Deadlines()
		s.moreTime.Do(func() {
			for _, to := range all {
				s.replyTo(to).deadline(start)
			}
		})
		order, err := json.Marshal(daemon)
		// If the child does not start, the task reads the order, and passes over it.
		if err := cmp.Or(err, task.send("child"), task.send(string(order))); err != nil {
			return daemon, fmt.Errorf("the task has ended: %w", err)
		}
		answer := childsAnswer{Error: "the worker that starts the MPS daemon died"}
		for line, _ := task.receive(); line != "" && line != "done"; line, _ = task.receive() {
			_ = json.Unmarshal([]byte(line), &answer) // what is not an answer leaves the error
		}
		if answer.Error != "" {
			return daemon, errors.New(answer.Error)
		}
		return answer.Daemon, nil
	}
}

func (w *worker) serveChild(step socket) {
	var answer childsAnswer
	line, _ := step.receive()
	err := json.Unmarshal([]byte(line), &answer.Daemon)
	if err == nil {
		ctx, stop := timed.Limit(w.settings.Timeout, fmt.Errorf("the MPS daemon did not answer within %gs", w.settings.Timeout.Seconds()))
		defer stop()
		answer.Daemon, err = answer.Daemon.Start(ctx, w.user, w.settings.NvidiaPath)
	}
	if err != nil {
		answer.Error = err.Error()
	}
	text, _ := json.Marshal(answer)
	_ = step.send(string(text)) // if the step's worker is dead, the release finds the daemon's record
}
