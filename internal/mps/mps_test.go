package mps

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func daemon(dir string, devices ...int) Daemon {
	var gpus []nvidia.GPU
	for _, device := range devices {
		gpus = append(gpus, nvidia.GPU{Device: device, Index: device, UUID: "GPU-" + string(rune('a'+device))})
	}
	d := New(dir, 7, gpus, false)
	d.UID, d.PID = 1004, 4242
	return d
}

func TestProcessIsTheDaemonsOnlyWithItsUserSessionAndDirectory(t *testing.T) {
	d := daemon("", 0)
	with := func(entries ...string) func() []string { return func() []string { return entries } }
	ours := with("PATH=/bin", PipesVar+"="+d.Pipes())
	for name, c := range map[string]struct {
		process
		owned bool
	}{
		"the daemon":                    {process{1004, "4242", false, ours}, true},
		"one that has left its session": {process{1004, "4243", true, with()}, true},
		"a client":                      {process{1004, "4243", false, ours}, false},
		"another user's":                {process{1005, "4242", false, ours}, false},
		"the id has been used again":    {process{1004, "4242", false, with("PATH=/bin")}, false},
		"and by another daemon":         {process{1004, "4242", false, with(PipesVar + "=" + daemon("", 0).Pipes())}, false},
		"a directory that starts alike": {process{1004, "4242", false, with(PipesVar + "=" + d.Pipes() + "2")}, false},
	} {
		assert.Equal(t, c.owned, d.owns(c.process), name)
	}
	d.PID = 0
	assert.False(t, d.owns(process{1004, "0", false, ours}), "a daemon that never started")
}

func TestRecordMayNameOnlyADirectoryThatWeMake(t *testing.T) {
	for directory, valid := range map[string]bool{
		"/dev/shm/gpu_cmode.7.0123456789abcdef":               true,
		"/dev/shm/gpu_cmode.7.0000000000000001":               true,
		"/dev/shm/gpu_cmode.7.0123456789abcdef/pipes":         false,
		"/dev/shm/gpu_cmode.7.0123456789abcdef/../../../home": false,
		"/dev/shm/gpu_cmode.link/x":                           false,
		"/home/alice":                                         false,
		"":                                                    false,
	} {
		d := daemon("", 0)
		d.Directory = directory
		assert.Equal(t, valid, d.Valid(), directory)
	}
	roots, empty := daemon("", 0), daemon("")
	roots.UID = 0
	assert.False(t, roots.Valid())
	assert.False(t, empty.Valid())
}

func TestRecordThatCannotBeReadIsKeptAndReported(t *testing.T) {
	dir := t.TempDir()
	good, bad := daemon(dir, 0), daemon(dir, 1)
	require.NoError(t, good.Save())
	bad.Version = 99
	require.NoError(t, bad.Save())
	for _, cause := range []string{"it was written by a newer gpu_cmode", "it is damaged"} {
		daemons, err := List(dir)
		assert.Equal(t, []Daemon{good}, daemons)
		assert.ErrorContains(t, err, dir+"/mps1: "+cause)
		require.NoError(t, bad.RemoveRecord())
		require.NoError(t, os.Truncate(dir+"/mps1", 40))
	}
}

func TestJobsCgroupsAreTheTasksCutAtTheStep(t *testing.T) {
	for tasks, want := range map[string][]Cgroup{
		"0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_1\n": {{"", "/system.slice/slurmstepd.scope/job_7"}},
		"0::/step_node.scope/s8F3K2/step_batch/user/task_0\n":          {{"", "/step_node.scope/s8F3K2"}},
		"5:cpu,cpuacct:/slurm/uid_1/job_7/step_0/task_0\n4:freezer:/slurm/uid_1/job_7/step_0\n1:name=systemd:/slurmd.service\n0::/\n": {
			{"cpu", "/slurm/uid_1/job_7"}, {"freezer", "/slurm/uid_1/job_7"},
		},
		"0::/system.slice/slurmd.service\n": nil,
		"":                                  nil,
	} {
		assert.Equal(t, want, jobCgroups(tasks), tasks)
	}
}

func TestTaskSeesUUIDsOnlyIfItHasPartOfItsDaemonsGPUs(t *testing.T) {
	d := daemon("", 2, 3)
	assert.Empty(t, d.Client(d.GPUs).Visible, "Slurm's own numbers are right")
	assert.Equal(t, "GPU-d", d.Client(d.GPUs[1:]).Visible)
	d.NoDeviceCgroup = true
	assert.Equal(t, "0,1", d.Client(d.GPUs).Visible)
	assert.Equal(t, "GPU-d", d.Client(d.GPUs[1:]).Visible)
}

func TestTaskThatMayOutliveItsDaemonSeesUUIDsWhereNumbersWouldThenNameOtherGPUs(t *testing.T) {
	d := Daemon{NoDeviceCgroup: true, GPUs: []nvidia.GPU{{Index: 0, UUID: "GPU-a"}, {Index: 1, UUID: "GPU-b"}}}
	assert.Equal(t, "0,1", d.guest(d.GPUs).Visible)
	d.GPUs[1].Index = 2
	assert.Equal(t, "GPU-a,GPU-b", d.guest(d.GPUs).Visible)
}

func TestFilesOfTheLastVersionOpenWhole(t *testing.T) {
	const samples = "../../cmode/testdata/format1-full/"
	contents := map[string]rundir.Content{samples + "failed2": &failedStarts{}}
	records, _ := filepath.Glob(samples + "steps/*/mps*")
	require.Len(t, records, 3)
	for _, path := range records {
		contents[path] = &Daemon{}
	}
	for path, content := range contents {
		stored, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, rundir.Decode(stored, content), path)
		written, err := json.Marshal(content)
		require.NoError(t, err)
		assert.JSONEq(t, string(stored), string(written), path)
	}
}

func TestTaskWithoutARequestGetsADaemonOrAWarning(t *testing.T) {
	daemon := func(devices ...int) *Held {
		var gpus []nvidia.GPU
		for _, device := range devices {
			gpus = append(gpus, nvidia.GPU{Device: device, Index: device})
		}
		return &Held{Daemon: New("", 7, gpus, false)}
	}
	first, second, both, dead := daemon(0), daemon(1), daemon(0, 1), daemon(0, 1)
	first.Named, dead.Died = true, true
	for name, c := range map[string]struct {
		daemons                   Holds
		usable                    []int
		inherited, pipes, warning string
	}{
		"one has all":           {Holds{both}, []int{0, 1}, "", both.Pipes(), "^$"},
		"the second is its own": {Holds{first, second}, []int{1}, "", second.Pipes(), "^$"},
		"none is on its GPU":    {Holds{first}, []int{1}, "", "", "^$"},
		"each has some":         {Holds{first, second}, []int{0, 1}, "", "", "--gres=gpu:1"},
		"it has inherited one":  {Holds{second, first}, []int{0, 1}, "/dev/shm/gpu_cmode.7", first.Pipes(), "^$"},
		"never the job's name":  {Holds{first}, []int{0}, "", first.Pipes(), "^$"},
		"it has died":           {Holds{dead}, []int{0}, "", "", "has died"},
	} {
		client, warning := c.daemons.Pick(c.usable, len(c.usable), nil, c.inherited)
		assert.Equal(t, c.pipes, cmp.Or(client, &Client{}).Pipes, name)
		assert.Regexp(t, c.warning, warning, name)
	}
}
