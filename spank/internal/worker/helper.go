package worker

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// An MPS daemon must start in a task's mounts and its job's cgroups, where the step's worker is not. So the task starts
// another worker, the helper. The helper talks to the step's worker over the task's own socket.

// StartDaemon runs in the step's worker.
func (t waitingTasks) StartDaemon(number int, daemon mps.Daemon, within time.Duration) (mps.Started, error) {
	task := t.sockets[number]
	order, err := json.Marshal(helperRequest{daemon, within})
	if err != nil {
		return mps.Started{}, err
	}
	// The first line is for the task, and the second for the helper. If the helper does
	// not start, the task ignores the second line.
	for _, line := range []string{helperVerb, string(order)} {
		if err := task.send(line); err != nil {
			return mps.Started{}, fmt.Errorf("the task has ended: %w", err)
		}
	}
	answer := helperAnswer{Error: "the worker that starts the MPS daemon died"}
	for line, _ := task.receive(); line != "" && line != helperDone; line, _ = task.receive() {
		if text, ok := cutLogLine(line); ok {
			t.log(text)
		}
		_ = json.Unmarshal([]byte(line), &answer) // what is not an answer leaves the error
	}
	if answer.Error != "" {
		return answer.Started, errors.New(answer.Error)
	}
	return answer.Started, nil
}

// holdDaemon runs in the helper.
func (w worker) holdDaemon(step socket) {
	var answer helperAnswer
	var order helperRequest
	line, _ := step.receive()
	err := json.Unmarshal([]byte(line), &order)
	if err == nil {
		err = dieWithTask(step)
	}
	if err == nil {
		late := fmt.Errorf("the MPS daemon did not answer within %gs", w.settings.Timeout.Seconds())
		ctx, stop := timed.Limit(order.Within, late)
		defer stop()
		dir := rundir.Under(w.root)
		toStep := &reply{out: step}
		keeper := mps.Keeper{Dir: dir, IsLive: dir.IsLive, NvidiaPath: w.settings.NvidiaPath, Log: toStep.log}
		order.User = w.user
		answer.Started, err = keeper.Hold(ctx, mps.Order{Daemon: order.Daemon, Logs: w.logs(), CPUs: w.cpus})
	}
	if err != nil {
		answer.Error = err.Error()
	}
	text, _ := json.Marshal(answer)
	_ = step.send(string(text)) // if the step's worker is dead, the release finds the daemon's record
}

// dieWithTask has the kernel kill this helper when its task ends. The step's release comes later, so
// no helper can start a daemon or write a record after the release.
func dieWithTask(step socket) error {
	task, err := unix.GetsockoptUcred(int(step), unix.SOL_SOCKET, unix.SO_PEERCRED) // the task has made the socket
	if err != nil {
		return err
	}
	if err := unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0); err != nil {
		return err
	}
	if int(task.Pid) != os.Getppid() {
		return errors.New("the task has ended")
	}
	return nil
}

func (w worker) logs() mps.Logs {
	name := fmt.Sprintf("mps.%d.%s.%s", w.step.Job, w.step.Name(), w.node)
	return mps.Logs{Asked: w.env[mps.LogsVar], Cwd: w.cwd, Name: name}
}
