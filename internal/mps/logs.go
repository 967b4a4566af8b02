package mps

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"gpu_cmode/internal/timed"
)

// A daemon's logs are where its user can write. So only processes of the user's touch them.

// LogsVar tells a daemon where to write control.log and server.log.
const LogsVar = "CUDA_MPS_LOG_DIRECTORY"

const (
	maxLogsPath = 1000 // less than what a hook passes on of a variable, so a path that it has cut is never used
	maxQuoted   = 300  // bytes of a log in a message
)

// Logs says where a step wants the logs of a daemon that it starts.
type Logs struct {
	Asked string // the step's LogsVar, if any
	Cwd   string // the step's working directory
	Name  string // for the job, the step and the node
}

// directoryFor names the directory of one daemon's logs.
func (l Logs) directoryFor(d Daemon) string {
	name := l.Name
	for _, device := range d.Devices() {
		name += fmt.Sprint(".nvidia", device)
	}
	if filepath.IsAbs(l.Asked) {
		return l.Asked + "/" + name
	}
	return l.Cwd + "/" + l.Asked + "/" + name
}

func (d Daemon) privateLogs() string { return d.Directory + "/" + logsName }

// makeLogs returns the directory for the daemon's logs, and a warning if it is not the one asked for.
func (d Daemon) makeLogs(ctx context.Context, p programs, logs Logs) (path, warning string) {
	if logs.Asked == "" {
		return d.privateLogs(), ""
	}
	path, cause := logs.directoryFor(d), "the path is too long"
	if len(logs.Asked) <= maxLogsPath {
		output, err := d.shell(ctx, p, timed.Left(ctx)/2, `mkdir -p -- "$1" && : >>"$1/control.log"`, path)
		if err == nil {
			return path, ""
		}
		cause = cmp.Or(strings.TrimSpace(output[strings.LastIndex(output, ":")+1:]), "no answer in time")
	}
	const format = "the MPS daemon's logs are not kept: cannot write to %s=%.200q: %.100s"
	return d.privateLogs(), fmt.Sprintf(format, LogsVar, logs.Asked, cause)
}

// lastWords returns the ends of the daemon's log and of its output, for an error.
func (d Daemon) lastWords(p programs, logs string, output *os.File) string {
	const tail = `exec tail -c "$2" -- "$1/control.log" 2>/dev/null`
	log, _ := d.shell(context.Background(), p, time.Second, tail, logs, fmt.Sprint(maxQuoted))
	printed := make([]byte, maxQuoted/2)
	if info, err := output.Stat(); err == nil {
		n, _ := output.ReadAt(printed, max(info.Size()-int64(len(printed)), 0))
		printed = printed[:n]
	}
	words := fmt.Sprintf("control.log ends with %q", strings.TrimSpace(log))
	if printed = bytes.TrimSpace(printed); len(printed) > 0 {
		words = fmt.Sprintf("it printed %q, and %s", printed, words)
	}
	return words
}

// shell runs one of our scripts as the user, and returns its output. The user's text is only an argument.
func (d Daemon) shell(
	ctx context.Context, p programs, limit time.Duration, script string, args ...string,
) (string, error) {
	ctx, stop := context.WithTimeout(ctx, limit)
	defer stop()
	return timed.Start(func() (string, error) {
		cmd := p.command(ctx, d.User, "/bin/sh", append([]string{"-c", script, "sh"}, args...)...)
		cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
		output, err := cmd.CombinedOutput()
		return string(output), err
	}).Wait(ctx)
}
