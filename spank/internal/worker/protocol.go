package worker

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode"

	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
)

const oldestProtocol = 2

// request is a hook's command line: a verb, then key=value words.
//
// An upgrade replaces the plugin under running steps, so the hook may be of an earlier
// version. Verbs and keys keep their meaning, a new key needs a default, and a
// new kind of reply line may go only to a hook whose "hook" number knows it.
type request struct {
	verb  string
	step  claims.Step
	tasks uint32 // on this node
	user  mps.User
	node  string
	array string            // as in "4211_5", for an element of one
	args  []string          // from plugstack.conf
	env   map[string]string // the few variables that matter

	slurm    string // its version
	variable string // SBATCH_GPU_CMODE or SALLOC_GPU_CMODE, if the request has come from there
	script   string // the path of a batch script that may have the option

	cwd, cpus string // the task's working directory and the job's CPUs, for an MPS daemon

	option  *string // the option's value, if it was given
	earlier *string // the request of a heterogeneous job's previous component
}

func parse(words []string) (request, error) {
	if len(words) == 0 {
		return request{}, errors.New("no verb")
	}
	r := request{verb: words[0], env: map[string]string{}}
	var protocol uint32
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		var err error
		switch key {
		case "job":
			r.step.Job, err = parseID(value)
		case "step":
			r.step.ID, err = parseID(value)
		case "hook":
			protocol, err = parseID(value)
		case "tasks":
			r.tasks, err = parseID(value)
		case "uid":
			r.user.UID, err = parseID(value)
		case "gid":
			r.user.GID, err = parseID(value)
		case "group":
			var group uint32
			group, err = parseID(value)
			r.user.Groups = append(r.user.Groups, group)
		case "node":
			r.node = value
		case "array":
			r.array = value
		case "cwd":
			r.cwd = value
		case "cpus":
			r.cpus = value
		case "slurm":
			r.slurm = value
		case "variable":
			r.variable = value
		case "script":
			r.script = value
		case "arg":
			r.args = append(r.args, value)
		case "env":
			name, text, _ := strings.Cut(value, "=")
			r.env[name] = text
		case "option":
			r.option = &value
		case "earlier":
			r.earlier = &value
		}
		if err != nil {
			return request{}, fmt.Errorf("bad %s", key)
		}
	}
	if protocol < oldestProtocol {
		const advice = "start the step again"
		return request{}, fmt.Errorf("it speaks protocol %d, which this version no longer does: %s", protocol, advice)
	}
	return r, nil
}

func parseID(text string) (uint32, error) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err
}

// The messages that a step's worker gets from slurmstepd and from the tasks.
const (
	processMessage = "process" // with a task and its process id
	taskMessage    = "task"    // the task asks to run, and brings a socket for the reply
	exitedMessage  = "exited"
	placedMessage  = "placed"  // all tasks are in their cgroups
	releaseMessage = "release" // it brings a socket for the reply
	deadMessage    = ""        // slurmstepd has closed the channel
)

type message struct {
	kind string
	task int
	pid  int
	from socket
}

func parseMessage(line string, from socket) message {
	m := message{from: from}
	_, _ = fmt.Sscan(line, &m.kind, &m.task, &m.pid) // most lines have fewer words
	return m
}

func probeLine(paths []string) string { return "probe " + strings.Join(paths, " ") }

// parseAnswer reads one errno for each file. Only "0" says that the task may use it.
func parseAnswer(line string) (answer inventory.Answer) {
	for _, word := range strings.Fields(line) {
		var err error
		if word != "0" {
			errno, _ := strconv.Atoi(word)
			err = syscall.Errno(errno)
		}
		answer = append(answer, err)
	}
	return answer
}

// To start an MPS daemon, a step's worker sends a task helperVerb, and then a helperRequest. The task starts a helper,
// which sends lines for the log and a helperAnswer. Then the task sends helperDone.
const (
	helperVerb = "child"
	helperDone = "done"
)

type helperRequest struct {
	mps.Daemon
	Within time.Duration `json:"within"` // what is left of the launch's time
}

type helperAnswer struct {
	mps.Started
	Error string `json:"error"`
}

func cutLogLine(line string) (text string, ok bool) {
	return strings.CutPrefix(strings.TrimSpace(line), "log ")
}

// maxLine is well below the size of every hook's line buffer.
const maxLine = 900

// reply writes the lines that spank/reply.c carries out.
type reply struct {
	mu   sync.Mutex
	out  io.Writer
	host string // starts each message
}

// printable makes any text one short line.
func printable(text string) string {
	text = strings.Map(func(c rune) rune {
		if unicode.IsPrint(c) {
			return c
		}
		return ' '
	}, text)
	if len(text) > maxLine {
		text = strings.ToValidUTF8(text[:maxLine], "") + "..."
	}
	return text
}

// line writes one line, and returns false if the hook has gone. The work is still worth
// finishing then.
func (r *reply) line(kind, text string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := io.WriteString(r.out, strings.TrimSpace(kind+" "+printable(text))+"\n")
	return err == nil
}

func (r *reply) log(text string) { r.line("log", text) }

func (r *reply) warn(text string) { r.tell("warn", text) }

func (r *reply) set(name, value string) { r.line("set", name+"="+value) }

func (r *reply) unset(name string) { r.line("unset", name) }

// nameGPUs writes its line itself, since the line can be longer than maxLine.
func (r *reply) nameGPUs(visible string, renames []string) {
	_, _ = fmt.Fprintln(r.out, strings.Join(append([]string{"gpus", visible}, renames...), " "))
}

func (r *reply) deadline(d time.Duration) { r.line(deadlineLine(d), "") }

func deadlineLine(d time.Duration) string { return fmt.Sprint("deadline ", d.Milliseconds()) }

func (r *reply) tell(kind, text string) {
	if r.host != "" {
		text = r.host + ": " + text
	}
	r.line(kind, text)
}

// report gives each error a line, and returns whether there was none.
func (r *reply) report(errs ...error) (ok bool) {
	ok = true
	for _, err := range errs {
		if err != nil {
			r.tell("error", err.Error())
			ok = false
		}
	}
	return ok
}

func (r *reply) verdict(ok bool) {
	if ok {
		r.line("ok", "")
	} else {
		r.line("fail", "")
	}
}
