package worker

import (
	"os"
	"time"

	"gpu_cmode/internal/inventory"
)

// waitingTasks implements cmode.Tasks, with a socket to each task.
type waitingTasks struct {
	sockets  []socket
	passLock func(lock *os.File) error
	log      func(text string)
}

func (t waitingTasks) PassLock(lock *os.File) error { return t.passLock(lock) }

func (t waitingTasks) SetDeadline(d time.Duration) {
	for _, task := range t.sockets {
		_ = task.send(deadlineLine(d)) // a task that has ended needs none
	}
}

// Probe sends its question to all the tasks before it reads any answer, since there may be thousands.
func (t waitingTasks) Probe(paths []string) []inventory.Answer {
	answers := make([]inventory.Answer, len(t.sockets))
	if len(paths) == 0 {
		return answers
	}
	question := probeLine(paths)
	for _, task := range t.sockets {
		_ = task.send(question) // if this fails, the answer is empty
	}
	for i, task := range t.sockets {
		line, _ := task.receive()
		answers[i] = parseAnswer(line)
	}
	return answers
}
