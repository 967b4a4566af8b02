package mps

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

func TestDaemonStaysUntilItsLastHolderIsReleased(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.batch.a", 0, 1)
	assert.Equal(t, d.PID, n.hold("7.0.a", 1).PID)
	_, err := n.try(n.order("7.1.a", 1, 2))
	assert.Equal(t, ErrPartly, err)

	assert.Empty(t, n.release("7.batch.a"))
	assert.Equal(t, []string{n.Dir.Step("7.0.a/mps0")}, n.records())
	assert.True(t, runs(d.PID))
	assert.Empty(t, n.release("7.0.a"))
	assert.False(t, runs(d.PID))
	assert.Empty(t, n.records())
	assert.NoDirExists(t, d.Directory)
}

func TestStepTouchesNoDaemonOfAnotherJobOrGPU(t *testing.T) {
	n := newNode(t)
	others := []Daemon{n.hold("70.0.a", 0), n.hold("7.0.a", 1)}
	own := n.hold("7.1.a", 0)
	assert.Empty(t, n.release("7.1.a"))
	for _, other := range others {
		assert.NotEqual(t, other.PID, own.PID)
		assert.True(t, runs(other.PID))
	}
}

func TestReleaseStopsEachOfAStepsDaemons(t *testing.T) {
	n := newNode(t)
	first, second := n.hold("7.0.a", 0), n.hold("7.0.a", 1)
	assert.Empty(t, n.release("7.0.a"))
	assert.False(t, runs(first.PID) || runs(second.PID))
}

func TestStepsThatComeAndGoNeverHaveTwoDaemonsOrLoseTheirs(t *testing.T) {
	n := newNode(t)
	var steps []*timed.Call[bool]
	for i := range 40 {
		order := n.order(fmt.Sprintf("7.%d.a", i), 0)
		steps = append(steps, timed.Start(func() (bool, error) {
			time.Sleep(time.Duration(i) * 3 * time.Millisecond)
			started, err := n.try(order)
			ran := runs(started.PID)
			return ran, errors.Join(append(n.release(order.step()), err)...)
		}))
	}
	for _, step := range steps {
		ran, err := step.Wait(t.Context())
		assert.NoError(t, err)
		assert.True(t, ran)
	}
	assert.Empty(t, n.records())
}

func TestStepWaitsForADaemonThatIsStartingWithTheRecordsUnlocked(t *testing.T) {
	n := newNode(t)
	n.shell("touch bin/hang")
	order := n.order("7.0.a", 0)
	first := timed.Start(func() (Started, error) { return n.try(order) })
	n.until("the daemon runs", func() bool { return n.shell("cat calls") != "" })
	unlock, err := rundir.TryLock(n.Dir.File("mps0"))
	require.NoError(t, err)
	unlock()
	_, err = n.Hold(n.within(50*time.Millisecond), n.order("7.1.a", 0))
	assert.ErrorContains(t, err, "another step is still starting")

	n.shell("rm bin/hang")
	second := n.hold("7.2.a", 0)
	started, err := first.Wait(t.Context())
	require.NoError(t, err)
	assert.Equal(t, started.PID, second.PID)
}

func TestNoStepJoinsOrLeavesWhileTheRecordsAreLocked(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.0.a", 0, 1)
	unlock, err := rundir.Lock(n.Dir.File("mps0"))
	require.NoError(t, err)
	_, err = n.Hold(n.within(50*time.Millisecond), n.order("7.1.a", 1))
	assert.ErrorContains(t, err, "cannot lock")

	n.end("7.0.a")
	release := timed.Start(func() (any, error) { return n.releaseDaemon([]Daemon{d}) })
	_, err = release.Wait(n.within(200 * time.Millisecond))
	assert.Error(t, err)
	assert.True(t, runs(d.PID))
	unlock()
	_, err = release.Wait(t.Context())
	assert.NoError(t, err)
}

func TestDaemonThatIsBeingStoppedIsNotJoinedButReplaced(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.0.a", 0)
	n.end("7.0.a")
	_, err := n.endHolds([]Daemon{d})
	require.NoError(t, err)
	n.ended = map[string]bool{} // for other processes, a step is live until its release is over
	assert.NotEqual(t, d.PID, n.hold("7.1.a", 0).PID)
	assert.False(t, runs(d.PID))
}

func TestHoldThatCannotBeReadKeepsTheDaemon(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.0.a", 0)
	n.hold("7.1.a", 0)
	require.NoError(t, os.Truncate(n.Dir.Step("7.1.a/mps0"), 9))
	assert.ErrorContains(t, errors.Join(n.release("7.0.a")...), "7.1.a/mps0: it is damaged")
	_, err := n.try(n.order("7.2.a", 0))
	assert.ErrorContains(t, err, "it is damaged")
	assert.True(t, runs(d.PID))
	assert.True(t, n.HasRecords("7.1.a"))

	n.end("7.1.a")
	assert.Empty(t, n.release("7.0.a"))
	assert.False(t, runs(d.PID))
	assert.Equal(t, []string{n.Dir.Step("7.1.a/mps0")}, n.records())
}

func TestRecordsInADirectoryThatOthersCanWriteStopNothing(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.0.a", 0)
	n.shell("chmod 777 run/gpu_cmode")
	n.release("7.0.a")
	assert.True(t, runs(d.PID))
	n.Remember(d)
	n.release("7.0.a")
	assert.False(t, runs(d.PID))
}

func TestOnlyItsOwnJobAndGPUWaitForADaemonThatIsLeft(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.0.a", 0)
	on := func(device int) []string { return n.LeftOn(func(gpu nvidia.GPU) bool { return gpu.Device == device }) }
	assert.Empty(t, append(on(0), n.LeftAfter(7)...))
	assert.Equal(t, Status{Held: &Held{Daemon: d}}, n.Status(0, time.Minute))

	n.end("7.0.a")
	left := []string{"7.0.a"}
	assert.Equal(t, [][]string{left, left}, [][]string{on(0), n.LeftAfter(7)})
	assert.Empty(t, append(on(1), n.LeftAfter(8)...))
	assert.ErrorContains(t, n.Status(0, time.Minute).Err, "has outlived its steps")
	assert.NoError(t, n.Status(1, time.Minute).Err)

	require.NoError(t, unix.Kill(d.PID, unix.SIGKILL))
	n.until("it has gone", func() bool { return !runs(d.PID) })
	assert.Equal(t, left, n.LeftAfter(8))
	assert.NoError(t, n.Status(0, time.Minute).Err)
}

func TestJobSeesThatItsDaemonHasDiedAndWhoHoldsIt(t *testing.T) {
	n := newNode(t)
	d := n.hold("7.batch.a", 0)
	require.NoError(t, os.Remove(d.Pipes()+"/control"))
	assert.True(t, n.Status(0, time.Minute).Silent)
	require.NoError(t, unix.Kill(d.PID, unix.SIGKILL))
	n.until("it has gone", func() bool { return !runs(d.PID) })
	held, err := n.Of(7, []int{0})
	require.NoError(t, err)
	assert.Equal(t, Holds{{Daemon: d, Died: true, ByScript: true}}, held)
}

func TestDaemonsThatKeepFailingToStartLeaveNothingAndGetAWarning(t *testing.T) {
	n := newNode(t)
	n.shell("touch bin/fail")
	for job, warning := range []string{"^$", "the last 2 MPS daemons did not start, the latest for job 1"} {
		failed, err := n.try(n.order(fmt.Sprint(job, ".0.a"), 0))
		assert.ErrorContains(t, err, "the MPS daemon did not start: exit status 1")
		assert.False(t, failed.hasProcesses())
		assert.NoDirExists(t, failed.Directory)
		assert.Empty(t, n.records())
		assert.Regexp(t, warning, n.Status(0, time.Minute).Warning)
	}
	n.shell("rm bin/fail")
	n.hold("2.0.a", 0)
	assert.Empty(t, n.Status(0, time.Minute).Warning)
}

func TestDaemonGetsTheCPUsOfItsOrder(t *testing.T) {
	n := newNode(t)
	order := n.order("7.0.a", 0)
	order.CPUs, _, _ = strings.Cut(strings.ReplaceAll(status(os.Getpid(), "Cpus_allowed_list"), "-", ","), ",")
	started, err := n.try(order)
	require.NoError(t, err)
	assert.Equal(t, order.CPUs, status(started.PID, "Cpus_allowed_list"))
	assert.Equal(t, unix.CPUSet{0b1_0000_1110}, *parseCPUs("1-3,8"))
	assert.Zero(t, parseCPUs("").Count())
}

func TestDaemonThatIsStoppedWhileStatusAsksItIsNotCalledSilent(t *testing.T) {
	n := newNode(t)
	n.hold("7.0.a", 0)
	n.shell("touch bin/slow; : >calls")
	status := timed.Start(func() (Status, error) { return n.Status(0, time.Minute), nil })
	n.until("status has asked", func() bool { return n.shell("cat calls") != "" })
	require.Empty(t, n.release("7.0.a"))
	got, _ := status.Wait(t.Context())
	assert.Equal(t, Status{}, got)
}
