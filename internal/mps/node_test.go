package mps

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// control stands in for NVIDIA's program. It notes who runs it, and obeys the files beside it.
const control = `#!/bin/sh
here=${0%/*}
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 1
if [ "$1" = -f ]; then
	echo "daemon $(id -u) $(id -G)" >>"$here/../calls"
	[ ! -e "$here/fail" ] || { sleep 60 & exit 1; }
	while [ -e "$here/hang" ]; do sleep 0.01; done
	echo $$ >control
	exec sleep 60
fi
read -r command _ && read -r daemon <control || exit 1
echo "$command $(id -u) $(id -G)" >>"$here/../calls"
while [ "$command" != quit ] && [ -e "$here/slow" ]; do kill -0 "$daemon" || exit 1; sleep 0.01; done
[ "$command" != quit ] || [ -e "$here/stay" ] || kill "$daemon"
`

var alice = User{UID: 54321, GID: 54321, Groups: []uint32{54322}}

// node has a Keeper with real processes and real directories in /dev/shm, but no Slurm.
type node struct {
	*Keeper
	t    *testing.T
	root string

	mu    sync.Mutex
	ended map[string]bool
	log   []string
}

func newNode(t *testing.T) *node {
	if os.Geteuid() != 0 {
		t.Skip("it needs root, to run programs as another user")
	}
	root := t.TempDir()
	n := &node{t: t, root: root, ended: map[string]bool{}}
	n.Keeper = &Keeper{Dir: rundir.Under(root), IsLive: n.isLive, StopLimit: 20 * time.Second, NvidiaPath: []string{root + "/bin"}, Log: n.note}
	n.shell("chmod 755 . ..; mkdir run bin; install -m 666 /dev/null calls; install /dev/null bin/nvidia-cuda-mps-server")
	require.NoError(t, os.WriteFile(root+"/bin/nvidia-cuda-mps-control", []byte(control), 0o755))
	require.NoError(t, n.Dir.Create())
	return n
}

func (n *node) isLive(step string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return !n.ended[step]
}

func (n *node) note(line string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.log = append(n.log, line)
}

// shell runs a script as root, and returns its output.
func (n *node) shell(script string) string {
	cmd := exec.Command("sh", "-ec", "umask 022; "+script)
	cmd.Dir = n.root
	out, err := cmd.CombinedOutput()
	require.NoError(n.t, err, "%s: %s", script, out)
	return strings.TrimSpace(string(out))
}

// order is that of a step such as "7.0.a", for these devices.
func (n *node) order(step string, devices ...int) Order {
	require.NoError(n.t, os.MkdirAll(n.Dir.Step(step), 0o700))
	var job uint32
	_, _ = fmt.Sscanf(step, "%d.", &job)
	d := New(n.Dir.Step(step), job, daemon("", devices...).GPUs, false)
	d.User = alice
	n.t.Cleanup(func() { _ = os.RemoveAll(d.Directory) })
	return Order{Daemon: d}
}

func (n *node) within(limit time.Duration) context.Context {
	ctx, stop := timed.Limit(limit, context.DeadlineExceeded)
	n.t.Cleanup(stop)
	return ctx
}

func (n *node) try(order Order) (Started, error) {
	started, err := n.Hold(n.within(time.Minute), order)
	n.t.Cleanup(func() {
		for _, process := range started.processes(nil) {
			_ = process.Kill()
		}
	})
	return started, err
}

func (n *node) hold(step string, devices ...int) Daemon {
	started, err := n.try(n.order(step, devices...))
	require.NoError(n.t, err)
	return started.Daemon
}

func (n *node) end(step string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ended[step] = true
}

func (n *node) release(step string) []error {
	n.end(step)
	deaths, failures := n.Release([]string{step})
	return append(deaths, failures...)
}

func (n *node) records() []string {
	paths, _ := filepath.Glob(n.Dir.Step("*/mps*"))
	return paths
}

func (n *node) until(what string, done func() bool) {
	require.Eventually(n.t, done, time.Minute, 5*time.Millisecond, what)
}

// bystander starts a process of a user, which lasts as long as the test.
func (n *node) bystander(user User, env ...string) int {
	cmd := programs{}.command(context.Background(), user, "/bin/sleep", "60")
	cmd.Env = env
	require.NoError(n.t, cmd.Start())
	n.t.Cleanup(func() { _ = cmd.Process.Kill(); _ = cmd.Wait() })
	return cmd.Process.Pid
}

func runs(pid int) bool { return status(pid, "State") != "" && status(pid, "State") != "(zombie)" }
