package mps

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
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
	return job, directoryPrefix + job
}

func TestFirstDaemonOfAJobHasItsNameAndTakesItAlong(t *testing.T) {
	n := newNode(t)
	job, name := unusedJob(n)
	n.shell("ln -s " + name + ".0123456789abcdef/pipes " + name) // an earlier run has left it
	first, second := n.named(job+".0.a", 0), n.named(job+".1.a", 1)
	assert.Equal(t, []string{name, name, second.Pipes()}, []string{first.TasksPipes(), n.hold(job+".2.a", 0).TasksPipes(), second.TasksPipes()})
	n.release(job + ".1.a")
	assert.Equal(t, first.Pipes(), rootsLink(unix.AT_FDCWD, name))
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
		assert.Equal(t, d.Pipes(), rootsLink(unix.AT_FDCWD, name), squat)
		n.release(job + ".0.a")
		assert.Equal(t, before, n.shell("stat -c '%i %u %a %h %s' "+name+".taken.*; rm -r "+name+".taken.*"), squat)
	}
}

func TestNameChangesOnlyUnderItsLock(t *testing.T) {
	n := newNode(t)
	job, name := unusedJob(n)
	d := n.order(job+".0.a", 0).Daemon
	shm := openShm(t)
	for _, change := range []func(){func() { n.takeName(d, shm) }, func() { _ = d.removeName(shm) }} {
		unlock, err := rundir.LockForJob(n.Dir.File("names"), d.Job())
		require.NoError(t, err)
		before, done := rootsLink(unix.AT_FDCWD, name), make(chan struct{})
		go func() { change(); close(done) }()
		waiter := fmt.Sprintf(`grep -e '-> OFDLCK .*:'$(stat -c %%i %s)' ' /proc/locks || true`, n.Dir.File("names.lock"))
		n.until("the change waits, or is made", func() bool { return n.shell(waiter) != "" || rootsLink(unix.AT_FDCWD, name) != before })
		assert.Equal(t, before, rootsLink(unix.AT_FDCWD, name))
		unlock()
		<-done
		assert.NotEqual(t, before, rootsLink(unix.AT_FDCWD, name))
	}
}

func TestNamesLockIsNotMadeInADirectoryThatAUserControls(t *testing.T) {
	n := newNode(t)
	d := n.order("7.0.a", 0).Daemon
	n.shell("chown 54399 " + string(n.Dir))
	d.lockName()()
	assert.NoFileExists(t, n.Dir.File("names.lock"))
}

func openShm(t *testing.T) int {
	shm, err := os.Open("/dev/shm")
	require.NoError(t, err)
	t.Cleanup(func() { _ = shm.Close() })
	return int(shm.Fd())
}

func TestStoppedHelperOfOneJobHoldsUpNoOtherJobsDaemon(t *testing.T) {
	n := newNode(t)
	job, name := unusedJob(n)
	unlock := n.order("7.0.a", 1).lockName()
	defer unlock()
	named, err := timed.Start(func() (Daemon, error) { return n.named(job+".0.a", 0), nil }).Wait(n.within(20 * time.Second))
	require.NoError(t, err)
	assert.Equal(t, name, named.TasksPipes())
	assert.Empty(t, n.release(job+".0.a"))
	assert.Empty(t, n.log)
}

func TestJobGetsNoNameThatItsUserCouldNotFollow(t *testing.T) {
	assert.True(t, userCanFollowRootsLink(0, 0o1777))
	assert.True(t, userCanFollowRootsLink(1004, 0o700))
	assert.True(t, userCanFollowRootsLink(1004, 0o1770))
	assert.False(t, userCanFollowRootsLink(1004, 0o1777))
}
