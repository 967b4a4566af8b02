// Package rig lends clusters to tests, and checks what each test leaves behind.
package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
)

// Rig is a cluster that one test has to itself.
type Rig struct {
	*cluster.Cluster
	t *testing.T
}

// Usual clusters wait here between tests: under emulation, starting one is slow.
var (
	poolLock sync.Mutex
	pool     []*cluster.Cluster
)

// Usual returns a cluster with the usual options. The test may change plugstack.conf, the
// users' files and the stand-in driver's state, and nothing else.
func Usual(t *testing.T) *Rig {
	t.Helper()
	begin(t)
	var c *cluster.Cluster
	poolLock.Lock()
	if len(pool) > 0 {
		c, pool = pool[0], pool[1:]
	}
	poolLock.Unlock()
	if c == nil {
		c = start(t, cluster.Options{Lookout: true})
	}
	return lend(t, c, true)
}

// Own returns a cluster that ends with the test.
func Own(t *testing.T, options cluster.Options) *Rig {
	t.Helper()
	begin(t)
	return lend(t, start(t, options), false)
}

// Alone is Own for a test that takes the whole machine. No other runs meanwhile.
func Alone(t *testing.T, options cluster.Options) *Rig {
	t.Helper()
	needCluster(t)
	return lend(t, start(t, options), false)
}

func needCluster(t *testing.T) {
	if err := cluster.Available(); err != nil {
		t.Skip(err)
	}
}

func begin(t *testing.T) {
	needCluster(t)
	t.Parallel()
}

func start(t *testing.T, options cluster.Options) *cluster.Cluster {
	c, err := cluster.Start(options)
	require.NoError(t, err)
	return c
}

func lend(t *testing.T, c *cluster.Cluster, reuse bool) *Rig {
	r := &Rig{c, t}
	t.Cleanup(func() {
		if !t.Failed() {
			r.checkNothingIsLeft()
		}
		if t.Failed() {
			t.Log(c.Logs())
		}
		if t.Failed() || !reuse {
			c.Close()
			return
		}
		c.Plugstack(c.Options.PluginLine())
		c.N1.ResetDriver()
		c.N2.ResetDriver()
		files, _ := filepath.Glob(c.Home("*"))
		for _, file := range files {
			assert.NoError(t, os.RemoveAll(file))
		}
		poolLock.Lock()
		defer poolLock.Unlock()
		pool = append(pool, c)
	})
	return r
}

// checkNothingIsLeft is part of every test: no job, no drained node, no changed GPU, no file.
func (r *Rig) checkNothingIsLeft() {
	if !cluster.Poll(r.Empty) {
		r.t.Errorf("jobs are left: %s", r.Login.Root("squeue").Out)
	}
	if !cluster.Poll(r.Idle) {
		r.t.Errorf("nodes are not idle: %s", r.Login.Root("sinfo -R").Out)
	}
	for _, node := range r.Nodes() {
		assert.Equal(r.t, strings.Repeat("E", len(node.Modes())), node.Modes(), "modes left on "+node.Name)
		assert.Empty(r.t, node.Leftovers())
		assert.Empty(r.t, node.Stragglers(), "from 25.05, Slurm would have waited for these and drained "+node.Name)
	}
}

// Until waits for a condition, or fails the test.
func (r *Rig) Until(what string, done func() bool) {
	r.t.Helper()
	require.True(r.t, cluster.Poll(done), "gave up waiting until "+what)
}

// AllEnded waits until every job is over, epilog included.
func (r *Rig) AllEnded() {
	r.t.Helper()
	r.Until("all jobs have ended", r.Empty)
}

// Ended waits until one job is over, epilog included.
func (r *Rig) Ended(job string) {
	r.t.Helper()
	r.Until("job "+job+" has ended", func() bool { return r.NoneQueued("-j " + job) })
}

// Settled waits until no job is in its epilog, so that the next one need not queue.
func (r *Rig) Settled() {
	r.t.Helper()
	r.Until("no job is completing", func() bool { return r.NoneQueued("-t CG") })
}

// Try runs a script as alice on the submit host.
func (r *Rig) Try(script string) cluster.Result {
	r.t.Helper()
	r.Settled()
	return r.Run(script)
}

// OK is Try for a script that must succeed without a word from the plugin. It returns the output.
func (r *Rig) OK(script string) string {
	r.t.Helper()
	result := r.Try(script)
	require.Zero(r.t, result.Code, "%s\n%s", script, result)
	require.NotContains(r.t, result.Err+result.Out, "gpu_cmode: ", script)
	return result.Out
}

// Prints is OK for a script that must print these lines.
func (r *Rig) Prints(script string, lines ...string) {
	r.t.Helper()
	require.Equal(r.t, strings.Join(lines, "\n"), r.OK(script), script)
}

// Refused runs a script that must fail without output, and returns the plugin's messages
// without their prefix.
func (r *Rig) Refused(script string) []string {
	r.t.Helper()
	result := r.Try(script)
	require.Positive(r.t, result.Code, "%s\n%s", script, result)
	require.Empty(r.t, result.Out, script)
	return Messages(result.Err)
}

// Messages returns the plugin's lines in a text, without their prefix.
func Messages(text string) (messages []string) {
	for line := range strings.Lines(text) {
		if _, message, ok := strings.Cut(line, "gpu_cmode: "); ok {
			messages = append(messages, strings.TrimSpace(message))
		}
	}
	return messages
}

// Admin runs a script that must succeed as root on a host, and returns its output.
func (r *Rig) Admin(host *cluster.Host, script string) string {
	r.t.Helper()
	result := host.Root(script)
	require.Zero(r.t, result.Code, "%s\n%s", script, result)
	return result.Out
}

// Write creates an executable file in the users' directory.
func (r *Rig) Write(name, text string) {
	r.t.Helper()
	require.NoError(r.t, os.WriteFile(r.Home(name), []byte(text), 0o755))
}

// Read returns a file in the users' directory, without its last newline.
func (r *Rig) Read(name string) string {
	r.t.Helper()
	text, err := os.ReadFile(r.Home(name))
	require.NoError(r.t, err)
	return strings.TrimSuffix(string(text), "\n")
}

// Batch runs a batch script to its end, and returns all that it printed.
func (r *Rig) Batch(command, script string) string {
	r.t.Helper()
	r.Write("job.sh", "#!/bin/bash\n"+script+"\n")
	id := r.OK(command + " --parsable -o out.%j job.sh")
	r.Ended(id)
	return r.Read("out." + id)
}

// Held is a script whose job is waiting in the cluster's command "hold NAME".
type Held struct {
	Job     string
	name    string
	rig     *Rig
	process *cluster.Process
}

// Hold starts a script as a user, and waits until its job has reached "hold NAME".
func (r *Rig) Hold(user, name, script string) *Held {
	r.t.Helper()
	r.Settled()
	process := r.Login.Start(user, script)
	return &Held{r.Reached(name), name, r, process}
}

// Reached waits until a job is in "hold NAME", and returns the job's id.
func (r *Rig) Reached(name string) string {
	r.t.Helper()
	r.Until(fmt.Sprintf("a job reaches hold %s", name), func() bool {
		_, err := os.Stat(r.Home(name + ".up"))
		return err == nil
	})
	return r.Read(name + ".up")
}

// Continue ends "hold NAME".
func (r *Rig) Continue(name string) { r.Write(name+".go", "") }

// Finish lets the job go on, and waits for the script.
func (h *Held) Finish() cluster.Result {
	h.rig.Continue(h.name)
	return h.process.Wait()
}
