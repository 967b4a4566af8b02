package decide

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// may returns the device cgroup of a process that may use these of /dev/nvidia0 to 3.
func may(usable ...int) inventory.Access {
	return inventory.Access{Usable: usable, Denied: slices.DeleteFunc([]int{0, 1, 2, 3}, func(d int) bool { return slices.Contains(usable, d) })}
}

var all = may(0, 1, 2, 3)

func withKFD(f inventory.Access) inventory.Access {
	f.OtherVendor = true
	return f
}

// listed reads the driver's list: a device's number, with m for MIG or x for another model; or lost, or hidden.
func listed(text string) (gpus nvidia.GPUs) {
	for i, word := range strings.Fields(text) {
		gpu := nvidia.GPU{Index: i, Device: int(word[0] - '0'), UUID: "GPU-" + word, MIG: strings.HasSuffix(word, "m"), Model: fmt.Sprint(strings.HasSuffix(word, "x"))}
		if word == "hidden" {
			gpu.Device, gpu.Err = 0, nvidia.ErrDenied
		} else if len(word) > 2 {
			gpu.Device, gpu.Err = 0, errors.New(word)
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}

func tasks(cgroups ...inventory.Access) []inventory.Access { return cgroups }

// node is the facts of a step that has the option, on a node with nothing but whole GPUs.
type node struct {
	List                                string
	Visible                             []string
	SlurmKnows                          int
	BusOrder, Constrained, WorkerInStep bool
	Worker                              inventory.Access
	Tasks                               []inventory.Access
	GPUs                                nvidia.GPUs
	DriverErr                           error
}

func inventoryOf(slurm slurmconf.Node, own inventory.Access) inventory.Inventory {
	node := inventory.Inventory{Slurm: slurm, Own: own, Files: inventory.Files{Devices: slices.Concat(own.Usable, own.Denied), HasNVIDIA: true}}
	node.Gres.NVIDIA = node.Counted()
	return node
}

func (n node) facts() Facts {
	slurm := slurmconf.Node{Listed: n.SlurmKnows > 0, Gres: fmt.Sprint("gpu:", n.SlurmKnows), Constrained: n.Constrained}
	return Facts{
		Ask: Ask{Request: config.Request{Mode: nvidia.Shared}}, Grant: Grant{Assigned: n.List, Visible: n.Visible, BusOrder: n.BusOrder},
		Node: inventoryOf(slurm, n.Worker).WithDriver(n.GPUs, n.DriverErr), Tasks: n.Tasks, WorkerInStep: n.WorkerInStep,
	}
}

func (n node) decide() Decision {
	f := n.facts()
	if Decide(f).NeedsJob {
		f.Job = &Job{}
	}
	return Decide(f)
}

func TestWhichGPUsAreEachTasks(t *testing.T) {
	for name, c := range map[string]struct {
		node node
		want []string // each task's devices, or the start of its refusal
	}{
		"the device cgroup outranks Slurm's numbers": {
			node{List: "0", SlurmKnows: 4, Worker: may(2), Tasks: tasks(may(2)), GPUs: listed("2")}, []string{"[2]"}},
		"a GPU for each task": {
			node{List: "0,1", SlurmKnows: 4, Worker: may(1, 3), Tasks: tasks(may(3), may(1)), GPUs: listed("hidden 1 hidden 3")}, []string{"[3]", "[1]"}},
		"the worker has the whole job's device cgroup": {
			node{List: "0", Worker: may(1, 3), Tasks: tasks(may(3)), GPUs: listed("1 3")}, []string{"[3]"}},
		"the whole node": {
			node{List: "0,1,2,3", Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("3 2 1 0")}, []string{"[0 1 2 3]"}},

		"one GPU more than Gres= counts": {
			node{List: "0,1", SlurmKnows: 3, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0 3")}, []string{"unchanged: the node has 4 GPUs, but Slurm knows 3"}},
		"one more than Gres= counts, and it is lost": {
			node{List: "0", SlurmKnows: 3, Worker: may(0, 3), Tasks: tasks(may(0)), GPUs: listed("0 lost")}, []string{"unchanged: the node has 4 GPUs"}},
		"one GPU more than Slurm assigned": {
			node{List: "0", Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0 3")}, []string{"unchanged: the step can use /dev/nvidia0, /dev/nvidia3, but Slurm gave it 1"}},
		"one more, among all the tasks": {
			node{List: "0", Worker: may(0, 3), Tasks: tasks(may(0), may(3)), GPUs: listed("0 3")}, []string{"unchanged: the step can use", "unchanged: the step can use"}},
		"one more, which only the step's device cgroup shows": {
			node{List: "0,1", Worker: may(0, 1, 3), WorkerInStep: true, Tasks: tasks(may(0, 3)), GPUs: listed("0 1 3")}, []string{"unchanged: the step can use"}},
		"one more, beside two MIG instances": {
			node{List: "0,1", Visible: []string{"MIG-a", "MIG-b"}, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0m 3")}, []string{"unchanged: the step can use"}},
		"one more, where Slurm denies all that it knows": {
			node{List: "0", Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []string{"unchanged: the step can use"}},

		"no device cgroup: the driver's indices": {
			node{List: "3,0", Worker: all, Tasks: tasks(all), GPUs: listed("2 0 3 1")}, []string{"[1 2]"}},
		"no device cgroup, though Slurm was told to make one": {
			node{List: "0", SlurmKnows: 4, Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 3 1")}, []string{"unchanged: ConstrainDevices=yes is set"}},
		"no device cgroup, MIG, and the whole node": {
			node{List: "0,1,2,3", SlurmKnows: 4, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"[0 1 2 3]"}},
		"no device cgroup, and only MIG instances": {
			node{List: "0", Visible: []string{"MIG-a"}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"[3]"}},
		"no device cgroup, and two models": {
			node{List: "0", Visible: []string{"0"}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"unchanged: the node's GPUs are of different models"}},
		"two models, in the order of the bus": {
			node{List: "0", BusOrder: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"[0]"}},
		"two models, and the whole node": {
			node{List: "0,1,2,3", Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"[0 1 2 3]"}},
		"two models, and a device cgroup": {
			node{List: "0", Worker: may(0, 3), Tasks: tasks(may(3)), GPUs: listed("0 3x")}, []string{"[3]"}},
		"two models, and the step's own UUID": {
			node{List: "0", Visible: []string{"GPU-2"}, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 1 3x")}, []string{"[2]"}},
		"no device cgroup, and another GPU's UUID": {
			node{List: "0", Visible: []string{"GPU-0"}, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 1 3")}, []string{"unchanged: CUDA_VISIBLE_DEVICES names other"}},
		"no GPU": {
			node{Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []string{"unchanged: Slurm gave this step no GPU"}},
		"no GPU, and a lost GPU": {
			node{Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 lost")}, []string{"the GPUs: lost"}},
		"no device cgroup, and no such index": {
			node{List: "0,4", Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []string{"GPU 0,4: the driver lists only 4 GPUs"}},
		"no device cgroup, and that GPU is lost": {
			node{List: "0", Worker: all, Tasks: tasks(all), GPUs: listed("lost 1 2 3")}, []string{"GPU 0: lost"}},
		"no device cgroup, and MIG": {
			node{List: "0", Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"unchanged: the node has MIG"}},
		"no device cgroup, and two vendors": {
			node{List: "0", SlurmKnows: 6, Worker: withKFD(all), Tasks: tasks(withKFD(all)), GPUs: listed("0 1 2 3")}, []string{"unchanged: the node has GPUs of several vendors"}},

		"a card has gone, and the step has as many numbers as there are cards": {
			node{List: "1,2,3", SlurmKnows: 4, Worker: all, Tasks: tasks(all), GPUs: listed("0 2 3")}, []string{"GPU 1,2,3: the driver lists only 3 GPUs"}},
		"the same on a dynamic node": {
			node{List: "1,2,3", Worker: all, Tasks: tasks(all), GPUs: listed("0 2 3")}, []string{"GPU 1,2,3: the driver lists only 3 GPUs"}},
		"the same, where the cgroup is not in force": {
			node{List: "1,2,3", SlurmKnows: 4, Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 2 3")}, []string{"unchanged: ConstrainDevices=yes is set"}},
		"the same, and both": {
			node{List: "1,2,3", Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 2 3")}, []string{"unchanged: the step can use"}},
		"a card has gone, but the step's numbers exist": {
			node{List: "1,2", SlurmKnows: 4, Worker: all, Tasks: tasks(all), GPUs: listed("0 2 3")}, []string{"[2 3]"}},
		"the whole of a dynamic node, and a file with no card": {
			node{List: "0,1,2", Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2")}, []string{"[0 1 2]"}},
		"no GPU, and a file with no card": {
			node{SlurmKnows: 3, Constrained: true, Worker: may(3), Tasks: tasks(may(3))}, []string{""}},
		"a stray device file": {
			node{List: "0", SlurmKnows: 3, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0")}, []string{"[0]"}},
		"a GPU has gone": {
			node{List: "0,1", Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0")}, []string{"/dev/nvidia3: the driver lists no such GPU"}},
		"a lost GPU fails only its task": {
			node{List: "0,1", Worker: may(0, 1), Tasks: tasks(may(0), may(1)), GPUs: listed("0 lost")}, []string{"[0]", "/dev/nvidia1: lost"}},
		"a task that did not answer": {
			node{List: "0", Worker: all, Tasks: tasks(inventory.Access{Err: errors.New("ended")}, all), GPUs: listed("0 1 2 3")}, []string{"the GPUs: ended", "[0]"}},
		"the worker's own device cgroup is not known": {
			node{List: "0", Worker: inventory.Access{Err: errors.New("odd")}, Tasks: tasks(may(0)), GPUs: listed("0")}, []string{"the GPUs: odd"}},
		"the driver does not start": {
			node{List: "0", Worker: may(2), Tasks: tasks(may(2)), DriverErr: errors.New("no driver")}, []string{"/dev/nvidia2: no driver"}},
		"another vendor's GPU": {
			node{List: "0", Worker: may(), Tasks: tasks(withKFD(may()))}, []string{"[]"}},
		"a display, beside a broken driver": {
			node{List: "0", Tasks: tasks(inventory.Access{OtherVendor: true})}, []string{"the GPUs: the task can use no /dev/nvidiaN"}},
		"a list that repeats": {
			node{List: "0,0", Worker: all, Tasks: tasks(all)}, []string{`the GPUs: cannot read Slurm's list of GPUs, "0,0"`}},
		"two models, and a number beside the UUID": {
			node{List: "0,1", Visible: []string{"GPU-0", "1"}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"unchanged: the node's GPUs are of different models"}},
		"no device cgroup, and a whole GPU beside a MIG instance": {
			node{List: "0,3", Visible: []string{"0", "MIG-a"}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"unchanged: the node has MIG"}},
	} {
		d := c.node.decide()
		require.Len(t, d.Tasks, len(c.want), name)
		for i, task := range d.Tasks {
			got := map[Verdict]string{
				Claim: fmt.Sprint(task.GPUs.Devices()), LeaveUnchanged: fmt.Sprint("unchanged: ", d.Reason),
				Refuse: strings.NewReplacer("cannot set ", "", " to shared", "").Replace(fmt.Sprint(task.Err)),
			}[task.Verdict]
			assert.True(t, strings.HasPrefix(got, c.want[i]) && (got == "") == (c.want[i] == ""), "%s: task %d got %s", name, i, got)
		}
	}
}

func TestStepsGPUsAreNeverMoreThanSlurmGaveIt(t *testing.T) {
	for name, c := range map[string]struct {
		node node
		want []int
	}{
		"one that no task is bound to": {node{List: "0,1", Worker: may(1, 3), Tasks: tasks(may(3)), GPUs: listed("1 3")}, []int{1, 3}},
		"the worker has the job's device cgroup": {
			node{List: "0,1", SlurmKnows: 4, Worker: may(0, 1, 3), Tasks: tasks(may(3), may(0)), GPUs: listed("0 1 3")}, []int{0, 3}},
		"a MIG instance beside it": {node{List: "0,1", Worker: may(1, 3), Tasks: tasks(may(3)), GPUs: listed("1m 3")}, []int{3}},
		"no device cgroup":         {node{List: "2", Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []int{2}},
	} {
		assert.Equal(t, c.want, c.node.decide().OfStep().Devices(), name)
	}
}

func TestDriverIsLeftOpenOnlyWhereItHasJustTheJobsGPUs(t *testing.T) {
	gpus := listed("0 1 2 3")
	assert.False(t, node{List: "0", Worker: may(0), Tasks: tasks(may(0)), GPUs: gpus[:1]}.decide().OpensOthers)
	assert.False(t, node{List: "0,1,2,3", Worker: all, Tasks: tasks(all), GPUs: gpus}.decide().OpensOthers)
	assert.True(t, node{List: "0", Worker: all, Tasks: tasks(all), GPUs: gpus}.decide().OpensOthers)
	assert.True(t, node{List: "7", Worker: all, Tasks: tasks(all), GPUs: gpus}.decide().OpensOthers)
}

func TestStepLacksADeviceCgroupOnlyWhereSlurmMakesNone(t *testing.T) {
	whole := node{List: "0,1,2,3", Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}
	assert.True(t, whole.decide().NoDeviceCgroup)
	whole.Constrained = true
	assert.False(t, whole.decide().NoDeviceCgroup)
	assert.False(t, node{List: "0", Worker: may(0), Tasks: tasks(may(0)), GPUs: listed("0")}.decide().NoDeviceCgroup)
}

func TestRepairGuessesTheStepsGPUsWithoutTheDriver(t *testing.T) {
	inCgroup := node{List: "0", Worker: may(1, 2), Tasks: tasks(may(2))}.decide()
	assert.True(t, inCgroup.Includes(2, 1))
	assert.False(t, inCgroup.Includes(1, 0))

	noDeviceCgroup := node{List: "0", Worker: all, Tasks: tasks(all)}.decide()
	assert.True(t, noDeviceCgroup.Includes(2, 0))
	assert.False(t, noDeviceCgroup.Includes(0, 1))

	extern := node{SlurmKnows: 4, Constrained: true, Worker: all, Tasks: tasks(all)}.facts()
	extern.Ask, extern.Job = Ask{JobWide: true}, &Job{Assigned: "0,1,2,3"}
	assert.True(t, Decide(extern).Includes(0, 9), "a job with the whole node")
	extern.Job.Assigned = "2"
	assert.False(t, Decide(extern).Includes(0, 1), "ConstrainDevices=yes is not yet in force")

	byDevice := node{List: "0", Visible: []string{"GPU-0"}, Worker: all, Tasks: tasks(all)}.facts()
	byDevice.Node.Slurm.GresConf = slurmconf.GresConf{AutoDetect: "nvidia", EnvUUID: true}
	assert.True(t, Decide(byDevice).Includes(0, 1))
	assert.False(t, Decide(byDevice).Includes(2, 0))
}

func FuzzGPUList(f *testing.F) {
	for _, seed := range []string{"0", "3,1,2", "", "0,,1", "0-3", "-1", "1,01", "99999999999999999999", strings.Repeat("0", 1024)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		positions, err := parseList(text)
		if err != nil {
			require.Regexp(t, `^[ -~]{1,500}$`, err.Error())
			return
		}
		require.Regexp(t, `^(\d+(,\d+)*)?$`, text)
		require.Less(t, len(text), 1024, "the hook may have cut it")
		slices.Sort(positions)
		require.Len(t, slices.Compact(positions), min(strings.Count(text, ",")+1, len(text)))
	})
}
