package mps

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/rundir"
)

// named starts a daemon that wants its job's name.
func (n *node) named(step string, device int) Daemon {
	order := n.order(step, device)
	order.Named = true
	started, err := n.try(order)
	require.NoError(n.t, err)
	return started.Daemon
}

// unusedJob returns a job's number and name, which nothing else on the machine has.
func unusedJob(n *node) (job, name string) {
	job = fmt.Sprint(4_000_000_000 + os.Getpid())
	n.t.Cleanup(func() { n.shell("rm -rf " + name + " " + name + ".*") })
	return job, folderPrefix + job
}

func TestFirstDaemonOfAJobHasItsNameAndTakesItAlong(t *testing.T) {
	n := newNode(t)
	job, name := unusedJob(n)
	n.shell("ln -s " + name + ".0123456789abcdef/pipes " + name) // an earlier run has left it
	first, second := n.named(job+".0.a", 0), n.named(job+".1.a", 1)
	assert.Equal(t, []string{name, name, second.Pipes()}, []string{first.TasksPipes(), n.hold(job+".2.a", 0).TasksPipes(), second.TasksPipes()})
	n.release(job + ".1.a")
	assert.Equal(t, first.Pipes(), rootsLink(name))
	n.release(job + ".0.a")
	n.release(job + ".2.a")
	assert.Empty(t, n.shell("find /dev/shm -name '*"+job+"*'"))
}

func TestWhatAUserHasPutAtTheNameIsOnlyRenamed(t *testing.T) {
	for _, squat := range []string{"mkdir $N; touch $N/control", "ln -s $PWD/bin $N", "mkfifo $N", "ln -s $P $N"} {
		n := newNode(t)
		job, name := unusedJob(n)
		n.shell("N=" + name + " P=" + n.hold(job+".9.a", 1).Pipes() + "; " + squat + "; chown -h 54399 $N")
		before := n.shell("stat -c '%i %u %a %h %s' " + name)
		d := n.named(job+".0.a", 0)
		assert.Equal(t, d.Pipes(), rootsLink(name), squat)
		n.release(job + ".0.a")
		assert.Equal(t, before, n.shell("stat -c '%i %u %a %h %s' "+name+".taken.*; rm -r "+name+".taken.*"), squat)
	}
}

func TestNameChangesOnlyUnderItsLock(t *testing.T) {
	n := newNode(t)
	job, name := unusedJob(n)
	d := n.order(job+".0.a", 0).Daemon
	for _, change := range []func(){func() { n.takeName(d) }, func() { _ = d.removeName("/dev/shm") }} {
		unlock, err := rundir.Lock(n.Dir.File("names"))
		require.NoError(t, err)
		before, done := rootsLink(name), make(chan struct{})
		go func() { change(); close(done) }()
		waiter := fmt.Sprintf(`grep -e '-> FLOCK .* %d .*:'$(stat -c %%i %s)' ' /proc/locks || true`, os.Getpid(), n.Dir.File("names.lock"))
		n.until("the change waits, or is made", func() bool { return n.shell(waiter) != "" || rootsLink(name) != before })
		assert.Equal(t, before, rootsLink(name))
		unlock()
		<-done
		assert.NotEqual(t, before, rootsLink(name))
	}
}

func TestNamesLockIsNotMadeInAFolderThatAUserControls(t *testing.T) {
	n := newNode(t)
	d := n.order("7.0.a", 0).Daemon
	n.shell("chown 54399 " + string(n.Dir))
	d.lockNames()()
	assert.NoFileExists(t, n.Dir.File("names.lock"))
}
