package worker

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// An MPS daemon must start in a task's mounts and its job's cgroups, where the step's worker is not.
// So the task starts a helper, a worker with the verb "child", and lends it its own socket to the step's worker.

// childsOrder is what the step's worker sends.
type childsOrder struct {
	mps.Daemon
	Within time.Duration `json:"within"` // what is left of the launch's time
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

// holdDaemon is the helper's side.
func (w worker) holdDaemon(step socket) {
	var answer childsAnswer
	var order childsOrder
	line, _ := step.receive()
	err := json.Unmarshal([]byte(line), &order)
	if err = cmp.Or(err, dieWithTask(step)); err == nil {
		ctx, stop := timed.Limit(order.Within, fmt.Errorf("the MPS daemon did not answer within %gs", w.settings.Timeout.Seconds()))
		defer stop()
		dir := rundir.Under(w.root)
		keeper := mps.Keeper{Dir: dir, IsLive: dir.IsLive, NvidiaPath: w.settings.NvidiaPath, Log: (&reply{out: step}).log}
		order.User = w.user
		answer.Started, err = keeper.Hold(ctx, mps.Order{Daemon: order.Daemon, Logs: w.logs(), CPUs: w.cpus})
	}
	if err != nil {
		answer.Error = err.Error()
	}
	text, _ := json.Marshal(answer)
	_ = step.send(string(text)) // if the step's worker is dead, the release finds the daemon's record
}

// dieWithTask gives the release the last word. It comes after the task's end, and by then
// nothing is left that could start a daemon or write a record.
func dieWithTask(step socket) error {
	task, err := unix.GetsockoptUcred(int(step), unix.SOL_SOCKET, unix.SO_PEERCRED) // the task has made the socket
	if err = cmp.Or(err, unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)); err == nil && int(task.Pid) != os.Getppid() {
		return errors.New("the task has ended")
	}
	return err
}

func (w worker) logs() mps.Logs {
	return mps.Logs{Asked: w.env[mps.LogsVar], Cwd: w.cwd, Name: fmt.Sprintf("mps.%d.%s.%s", w.step.Job, w.step.Name(), w.node)}
}
