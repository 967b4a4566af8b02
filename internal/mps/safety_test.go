package mps

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/cgroup"
	"gpu_cmode/internal/timed"
)

func TestEveryProgramRunsAsTheUserAndOutsideTheJobWithAGroupThatTheUserLacks(t *testing.T) {
	n := newNode(t)
	t.Setenv("CUDA_MPS_OTHER", "1")
	order := n.order("7.0.a", 0)
	order.Groups = append(order.Groups, 65534)
	n.shell("mkdir -m 777 logs")
	order.Logs = Logs{Asked: "logs", Cwd: n.root, Name: "x"}
	d, err := n.try(order)
	require.NoError(t, err)
	assert.Equal(t, "54321 54321", n.shell("stat -c %u logs/x.nvidia0 logs/x.nvidia0/control.log | xargs"))
	assert.NotContains(t, environmentOf(d.PID), "CUDA_MPS_OTHER=1")
	assert.Equal(t, "0:711 54321:700 0:644 54321:700", n.shell("cd "+d.Directory+"; chmod 644 output; stat -c %u:%a . logs output pipes | xargs"))
	n.Status(0, time.Minute)
	n.release("7.0.a")
	assert.Equal(t, "daemon 54321 54321 54322 65534\nget_server_list 54321 54321 54322 65534\nget_server_list 54321 65533\nquit 54321 65533", n.shell("cat calls"))
	assert.Equal(t, uint32(65533), Daemon{User: User{GID: 65534}}.untraceable().GID)
}

func TestRootGetsNoDaemonAndNobodyOneFromAUsersDirectory(t *testing.T) {
	n := newNode(t)
	order := n.order("7.0.a", 0)
	order.UID = 0
	_, err := n.try(order)
	assert.ErrorContains(t, err, "a daemon of root's")

	n.shell("install -o 54321 /dev/null bin/libcuda.so.1")
	_, err = n.try(n.order("7.1.a", 0))
	assert.ErrorContains(t, err, "libcuda.so.1 must be owned by root")
	assert.Empty(t, n.shell("cat calls"))
}

func TestDaemonHasNoneOfTheWorkersBlockedSignals(t *testing.T) {
	n := newNode(t)
	runtime.LockOSThread() // the thread ends with the test
	require.NoError(t, unix.PthreadSigmask(unix.SIG_BLOCK, &unix.Sigset_t{Val: [16]uint64{1 << (unix.SIGUSR1 - 1)}}, nil))
	cmd := programs{}.command(t.Context(), alice, "/bin/sleep", "60")
	require.NoError(t, startUnblocked(cmd))
	n.t.Cleanup(func() { _ = cmd.Wait() })
	assert.Equal(t, "0000000000000000", status(cmd.Process.Pid, "SigBlk"))
}

func TestUsersFilesAreReadAndRemovedWithTheUsersRights(t *testing.T) {
	require.NoError(t, withRootsGroup(t))
	for name, litter := range map[string]string{
		"another user's": "install -do 54399 pipes/x",
		"root's group's": "install -dm 770 -o 54399 -g 0 pipes/x",
	} {
		n := newNode(t)
		d := n.hold("7.0.a", 0)
		n.shell("cd " + d.Directory + "; " + litter + "; touch pipes/x/file")
		assert.Empty(t, n.release("7.0.a"))
		assert.FileExists(t, d.Pipes()+"/x/file", name)
		assert.Contains(t, strings.Join(n.log, ""), "for the administrator to remove", name)
	}

	n := newNode(t)
	n.shell("mkdir logs logs/x.nvidia0; echo secret >logs/x.nvidia0/control.log; chmod 600 logs/x.nvidia0/control.log")
	assert.NotContains(t, n.order("7.0.a", 0).lastWords(programs{}, n.root+"/logs/x.nvidia0", nil), "secret")
}

// withRootsGroup gives the test root's group as a further one, as slurmd may have it.
func withRootsGroup(t *testing.T) error {
	newNode(t)
	before, _ := os.Getgroups()
	t.Cleanup(func() { _ = syscall.Setgroups(before) })
	return syscall.Setgroups([]int{0})
}

func TestLinkInTheUsersDirectoryIsNotFollowed(t *testing.T) {
	n := newNode(t)
	n.shell("install -do 54321 home; touch home/file")
	d := n.hold("7.0.a", 0)
	n.shell("cd " + d.Directory + "; ln -s " + n.root + "/home pipes/link; rmdir logs; ln -s " + n.root + "/home logs")
	n.release("7.0.a")
	assert.FileExists(t, n.root+"/home/file")
}

func TestOnlyTheDirectoryThatWeMadeIsUsedOrRemoved(t *testing.T) {
	for name, swap := range map[string]string{
		"another of root's": "mv $D $D.x; mkdir $D; mv $D.x/* $D",
		"a link":            "mv $D $D.x; ln -s $D.x $D",
		"a user's":          "chown 54321 $D",
	} {
		n := newNode(t)
		d := n.hold("7.0.a", 0)
		t.Cleanup(func() { _ = os.RemoveAll(d.Directory + ".x") })
		n.shell("D=" + d.Directory + "; " + swap)
		assert.Empty(t, n.release("7.0.a"), name)
		assert.False(t, runs(d.PID), name)
		assert.FileExists(t, d.Pipes()+"/control", name)
		assert.NotContains(t, n.shell("cat calls"), "quit", name)
	}

	n := newNode(t)
	order := n.order("7.0.a", 0)
	n.shell("install -do 54399 " + order.Directory)
	_, err := n.try(order)
	assert.ErrorIs(t, err, os.ErrExist)
	assert.Empty(t, n.shell("ls -A "+order.Directory))
}

func TestOnlyTheDaemonsProcessesAreKilled(t *testing.T) {
	n := newNode(t)
	n.StopLimit = 4 * time.Second
	d := n.hold("7.0.a", 0)
	n.shell("rm " + d.Pipes() + "/control") // so it is not asked to quit
	client := n.bystander(alice, PipesVar+"="+d.Pipes())
	assert.Empty(t, n.release("7.0.a"))
	assert.False(t, runs(d.PID))
	assert.True(t, runs(client))

	// The daemon's id has been used again.
	for _, pid := range []int{n.bystander(alice), n.bystander(User{UID: 54399, GID: 54399}, PipesVar+"="+d.Pipes())} {
		d.PID = pid
		assert.True(t, d.HasDied())
		require.NoError(t, d.Stop(time.Minute, n.NvidiaPath, n.Log))
		assert.True(t, runs(pid))
	}
}

// fakeCgroups puts this process into a task's cgroup in a plain directory, and returns the job's.
// A process is in the leaf once the test has added its id to inLeaf.
func fakeCgroups(n *node, inLeaf map[int]string) (job string) {
	oldMounts, oldCgroups := mounts, cgroupsOf
	n.t.Cleanup(func() { mounts, cgroupsOf = oldMounts, oldCgroups })
	mounts = func() cgroup.Mounts { return cgroup.Mounts("1 0 0:1 / " + n.root + "/cg rw - cgroup2 none rw") }
	cgroupsOf = func(pid int) string {
		if !runs(pid) {
			return ""
		}
		return "0::/job_7/" + cmp.Or(inLeaf[pid], "step_0/user/task_0") + "\n"
	}
	n.shell("mkdir -p cg/job_7/step_0")
	return n.root + "/cg/job_7"
}

func TestAllInTheDaemonsLeafIsKilledAndNothingElseOfTheJob(t *testing.T) {
	n, inLeaf := newNode(t), map[int]string{}
	job := fakeCgroups(n, inLeaf)
	d := n.hold("7.0.a", 0)
	procs := job + "/" + d.leafName() + "/cgroup.procs"
	assert.Equal(t, strconv.Itoa(d.PID), n.shell("cat "+procs))
	assert.NoFileExists(t, job+"/cgroup.procs")

	stray, task, reused := n.bystander(alice), n.bystander(alice), n.bystander(alice)
	inLeaf[stray], inLeaf[reused] = d.leafName(), d.leafName()+"2"
	n.shell(fmt.Sprint("echo ", task, " >", job, "/cgroup.procs; echo ' ", stray, reused, "' >>", procs))
	assert.Empty(t, n.release("7.0.a"))
	assert.Equal(t, []bool{false, false, true, true}, []bool{runs(d.PID), runs(stray), runs(task), runs(reused)})
}

func TestDaemonThatOutlivesSIGKILLKeepsItsRecordAndItsDirectory(t *testing.T) {
	n := newNode(t)
	fakeCgroups(n, nil)
	d := n.hold("7.0.a", 0)
	cgroupsOf = func(int) string { return "0::/job_7/" + d.leafName() + "\n" } // even once it has ended
	assert.EqualError(t, n.stop(50*time.Millisecond, d, []Daemon{d}), "it outlives SIGKILL")
	assert.Len(t, n.records(), 1)
	assert.DirExists(t, d.Pipes())
}

func TestDaemonDoesNotRunOutsideTheJobsCgroup(t *testing.T) {
	n := newNode(t)
	n.shell("rm -r " + fakeCgroups(n, nil))
	known := mounts()
	mounts = func() cgroup.Mounts { time.Sleep(100 * time.Millisecond); return known } // time for a daemon that is not held back
	_, err := n.try(n.order("7.0.a", 0))
	assert.ErrorContains(t, err, "cannot move the MPS daemon into the job's cgroup: no mount shows :/job_7")
	assert.Empty(t, n.shell("cat calls"))
}

func TestJobsCgroupIsRemovedOnlyUnderSlurmsLock(t *testing.T) {
	n := newNode(t)
	job, d := fakeCgroups(n, nil), daemon("", 0)
	d.Cgroups = []Cgroup{{"", "/job_7"}}
	slurms, err := os.Open(n.root + "/cg")
	require.NoError(t, err)
	require.NoError(t, unix.Flock(int(slurms.Fd()), unix.LOCK_EX))
	n.shell("mkdir " + job + "/" + d.leafName())
	_, err = timed.Start(func() (any, error) { return nil, d.removeCgroups() }).Wait(n.within(time.Minute / 4))
	require.NoError(t, err, "with a step left, there is nothing to wait for")
	assert.Equal(t, "step_0", n.shell("ls "+job+"; rmdir "+job+"/step_0"))

	removal := timed.Start(func() (any, error) { return nil, d.removeCgroups() })
	_, _ = removal.Wait(n.within(100 * time.Millisecond))
	assert.DirExists(t, job)
	require.NoError(t, slurms.Close())
	_, _ = removal.Wait(t.Context())
	assert.NoDirExists(t, job)
}

func TestDaemonIsOnRecordBeforeItRuns(t *testing.T) {
	n := newNode(t)
	n.shell("touch bin/hang")
	order := n.order("7.0.a", 0)
	start := timed.Start(func() (Started, error) { return n.try(order) })
	n.until("the daemon runs", func() bool { return n.shell("cat calls") != "" })
	assert.Empty(t, n.release("7.0.a"), "as after the helper was killed")
	failed, err := start.Wait(t.Context())
	assert.ErrorContains(t, err, "did not start")
	assert.False(t, failed.hasProcesses())
}

func TestRecordOfAnotherDaemonIsNotRemoved(t *testing.T) {
	dir := t.TempDir()
	first, second := daemon(dir, 0), daemon(dir, 0)
	require.NoError(t, second.Save())
	require.NoError(t, first.RemoveRecord())
	// A copy is that of the step whose directory has it, whatever it says.
	require.NoError(t, os.Rename(dir, dir+".moved"))
	moved, err := List(dir + ".moved")
	require.NoError(t, err)
	assert.Equal(t, dir+".moved", moved[0].StepDir)
	require.NoError(t, os.Rename(dir+".moved", dir))
	assert.FileExists(t, dir+"/mps0")
}
