package worker

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/timed"
)

// An MPS daemon must start in a task's mounts and its job's cgroups, where the step's worker is not.
// So the task starts a worker as its child, and lends it its own socket to the step's worker.

// childsOrder is what the step's worker sends.
type childsOrder struct {
	mps.Daemon
	// Within is what is left of the launch's time. A worker of release e4e811f sends none.
	Within time.Duration `json:"within"`
}

// childsAnswer is what the child sends before it exits. The task then sends "done".
type childsAnswer struct {
	mps.Started
	Error string `json:"error"`
}

// StartDaemon is the step's side of that.
func (t waitingTasks) StartDaemon(number int, daemon mps.Daemon, within time.Duration) (mps.Started, error) {
	task := t.sockets[number]
	order, err := json.Marshal(childsOrder{daemon, within})
	// If the child does not start, the task reads the order, and passes over it.
	if err := cmp.Or(err, task.send("child"), task.send(string(order))); err != nil {
		return mps.Started{}, fmt.Errorf("the task has ended: %w", err)
	}
	answer := childsAnswer{Error: "the worker that starts the MPS daemon died"}
	for line, _ := task.receive(); line != "" && line != "done"; line, _ = task.receive() {
		if text, ok := strings.CutPrefix(line, "log "); ok {
			t.log(strings.TrimSpace(text))
		}
		_ = json.Unmarshal([]byte(line), &answer) // what is not an answer leaves the error
	}
	if answer.Error != "" {
		return answer.Started, errors.New(answer.Error)
	}
	return answer.Started, nil
}

// startDaemon is the child's side.
func (w worker) startDaemon(step socket) {
	var answer childsAnswer
	order := childsOrder{Within: w.settings.Timeout}
	line, _ := step.receive()
	err := json.Unmarshal([]byte(line), &order)
	if err == nil {
		ctx, stop := timed.Limit(order.Within, fmt.Errorf("the MPS daemon did not answer within %gs", w.settings.Timeout.Seconds()))
		defer stop()
		answer.Started, err = order.Start(ctx, w.user, w.logs(), w.settings.NvidiaPath)
	}
	if err != nil {
		answer.Error = err.Error()
	}
	text, _ := json.Marshal(answer)
	_ = step.send(string(text)) // if the step's worker is dead, the release finds the daemon's record
}

// logs is for the child, whose parent is the task.
func (w worker) logs() mps.Logs {
	cwd, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", os.Getppid())) // without it, a relative path fails with a warning
	return mps.Logs{Asked: w.env[mps.LogsVar], Cwd: cwd, Name: fmt.Sprintf("mps.%d.%s.%s", w.step.Job, w.step.Name(), w.node)}
}
