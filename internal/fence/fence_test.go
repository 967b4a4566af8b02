package fence

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"gpu_cmode/internal/nvidia"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestOnlyAWholeAndClearAnswerIsBelieved(t *testing.T) {
	files := Files{Devices: []int{0, 5}, Others: []string{"/dev/kfd"}}
	ended := Fence{Err: errors.New("the task has ended")}
	for name, c := range map[string]struct {
		answer Answer
		want   Fence
	}{
		"one of two":       {Answer{unix.EPERM, nil, unix.EPERM}, Fence{Usable: []int{5}, Denied: []int{0}}},
		"another vendor's": {Answer{unix.EPERM, unix.EPERM, nil}, Fence{Denied: []int{0, 5}, OtherVendor: true}},
		"a file has gone":  {Answer{nil, unix.ENOENT, nil}, Fence{Err: fmt.Errorf("/dev/nvidia5: %w", unix.ENOENT)}},
		"not the fence":    {Answer{unix.EACCES, nil, nil}, Fence{Err: fmt.Errorf("/dev/nvidia0: %w", unix.EACCES)}},
		"no answer":        {nil, ended},
		"too short":        {Answer{nil, nil}, ended},
		"too long":         {Answer{nil, nil, nil, nil}, ended},
	} {
		assert.Equal(t, c.want, files.Read(c.answer), name)
	}
}

// may returns the fence of a process that may use these of /dev/nvidia0 to 3.
func may(usable ...int) Fence {
	return Fence{Usable: usable, Denied: slices.DeleteFunc([]int{0, 1, 2, 3}, func(d int) bool { return slices.Contains(usable, d) })}
}

var all = may(0, 1, 2, 3)

func withKFD(f Fence) Fence {
	f.OtherVendor = true
	return f
}

// listed reads the driver's list: a device's number, with m for MIG or x for another model; or lost, or hidden.
func listed(text string) (gpus nvidia.GPUs) {
	for i, word := range strings.Fields(text) {
		gpu := nvidia.GPU{Index: i, Device: int(word[0] - '0'), UUID: "GPU-" + word, MIG: strings.HasSuffix(word, "m"), Model: fmt.Sprint(strings.HasSuffix(word, "x"))}
		if word == "hidden" {
			gpu.Device, gpu.Err = 0, nvidia.ErrFenced
		} else if len(word) > 2 {
			gpu.Device, gpu.Err = 0, errors.New(word)
		}
		gpus = append(gpus, gpu)
	}
	return gpus
}

func tasks(fences ...Fence) []Fence { return fences }

func TestWhichGPUsAreEachTasks(t *testing.T) {
	one, two := []int{0}, []int{0, 1}
	for name, c := range map[string]struct {
		facts Facts
		want  []string // each task's devices, or the start of its refusal
	}{
		"the fence outranks the list": {
			Facts{Granted: one, SlurmKnows: 4, Worker: may(2), Tasks: tasks(may(2)), GPUs: listed("2")}, []string{"[2]"}},
		"a GPU for each task": {
			Facts{Granted: two, SlurmKnows: 4, Worker: may(1, 3), Tasks: tasks(may(3), may(1)), GPUs: listed("hidden 1 hidden 3")}, []string{"[3]", "[1]"}},
		"the worker has the whole job's fence": {
			Facts{Granted: one, Worker: may(1, 3), Tasks: tasks(may(3)), GPUs: listed("1 3")}, []string{"[3]"}},
		"the whole node": {
			Facts{Granted: []int{0, 1, 2, 3}, Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("3 2 1 0")}, []string{"[0 1 2 3]"}},

		"one GPU more than Gres= counts": {
			Facts{Granted: two, SlurmKnows: 3, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0 3")}, []string{"doubt: the node has 4 GPUs, but Slurm knows 3"}},
		"one more than Gres= counts, and it is lost": {
			Facts{Granted: one, SlurmKnows: 3, Worker: may(0, 3), Tasks: tasks(may(0)), GPUs: listed("0 lost")}, []string{"doubt: the node has 4 GPUs"}},
		"one GPU more than the list holds": {
			Facts{Granted: one, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0 3")}, []string{"doubt: the step can use /dev/nvidia0, /dev/nvidia3, but Slurm gave it 1"}},
		"one more, among all the tasks": {
			Facts{Granted: one, Worker: may(0, 3), Tasks: tasks(may(0), may(3)), GPUs: listed("0 3")}, []string{"doubt: the step can use", "doubt: the step can use"}},
		"one more, which only the step's fence shows": {
			Facts{Granted: two, Worker: may(0, 1, 3), WorkerInStep: true, Tasks: tasks(may(0, 3)), GPUs: listed("0 1 3")}, []string{"doubt: the step can use"}},
		"one more, beside two MIG instances": {
			Facts{Granted: two, Visible: []string{"MIG-a", "MIG-b"}, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0m 3")}, []string{"doubt: the step can use"}},
		"one more, where Slurm fences all that it knows": {
			Facts{Granted: one, Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []string{"doubt: the step can use"}},

		"no fence: the driver's indices": {
			Facts{Granted: []int{3, 0}, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 3 1")}, []string{"[1 2]"}},
		"no fence, though Slurm was told to make one": {
			Facts{Granted: one, SlurmKnows: 4, Constrained: true, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 3 1")}, []string{"doubt: Slurm is told to fence"}},
		"no fence, MIG, and the whole node": {
			Facts{Granted: []int{0, 1, 2, 3}, SlurmKnows: 4, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"[0 1 2 3]"}},
		"no fence, and only MIG instances": {
			Facts{Granted: one, Visible: []string{"MIG-a"}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"[3]"}},
		"no fence, and two models": {
			Facts{Granted: one, Visible: []string{"0"}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"doubt: the node's GPUs are of different models"}},
		"two models, in the order of the bus": {
			Facts{Granted: one, BusOrder: true, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"[0]"}},
		"two models, and the whole node": {
			Facts{Granted: []int{0, 1, 2, 3}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}, []string{"[0 1 2 3]"}},
		"two models, and a fence": {
			Facts{Granted: one, Worker: may(0, 3), Tasks: tasks(may(3)), GPUs: listed("0 3x")}, []string{"[3]"}},
		"two models, and the list's own UUID": {
			Facts{Granted: one, Visible: []string{"GPU-2"}, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 1 3x")}, []string{"[2]"}},
		"no fence, and another GPU's UUID": {
			Facts{Granted: one, Visible: []string{"GPU-0"}, Worker: all, Tasks: tasks(all), GPUs: listed("2 0 1 3")}, []string{"doubt: CUDA_VISIBLE_DEVICES names other"}},
		"no list": {
			Facts{Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []string{"[0 1 2 3]"}},
		"no list, and a lost GPU": {
			Facts{Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 lost")}, []string{"the GPUs: lost"}},
		"no fence, and no such index": {
			Facts{Granted: []int{0, 4}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []string{"GPU 0,4: the driver lists only 4 GPUs"}},
		"no fence, and that GPU is lost": {
			Facts{Granted: one, Worker: all, Tasks: tasks(all), GPUs: listed("lost 1 2 3")}, []string{"GPU 0: lost"}},
		"no fence, and MIG": {
			Facts{Granted: one, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3m")}, []string{"doubt: the node has MIG"}},
		"no fence, and two vendors": {
			Facts{Granted: one, SlurmKnows: 6, Worker: withKFD(all), Tasks: tasks(withKFD(all)), GPUs: listed("0 1 2 3")}, []string{"doubt: the node has GPUs of several vendors"}},

		"a spare device file": {
			Facts{Granted: one, SlurmKnows: 3, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0")}, []string{"[0]"}},
		"a GPU has gone": {
			Facts{Granted: two, Worker: may(0, 3), Tasks: tasks(may(0, 3)), GPUs: listed("0")}, []string{"/dev/nvidia3: the driver lists no such GPU"}},
		"a lost GPU fails only its task": {
			Facts{Granted: two, Worker: may(0, 1), Tasks: tasks(may(0), may(1)), GPUs: listed("0 lost")}, []string{"[0]", "/dev/nvidia1: lost"}},
		"a task that did not answer": {
			Facts{Granted: one, Worker: all, Tasks: tasks(Fence{Err: errors.New("ended")}, all), GPUs: listed("0 1 2 3")}, []string{"the GPUs: ended", "[0]"}},
		"the worker's own fence is not known": {
			Facts{Granted: one, Worker: Fence{Err: errors.New("odd")}, Tasks: tasks(may(0)), GPUs: listed("0")}, []string{"the GPUs: odd"}},
		"the driver does not start": {
			Facts{Granted: one, Worker: may(2), Tasks: tasks(may(2)), DriverErr: errors.New("no driver")}, []string{"/dev/nvidia2: no driver"}},
		"another vendor's GPU": {
			Facts{Granted: one, HasNVIDIA: true, Tasks: tasks(withKFD(may()))}, []string{"the GPUs: they are not NVIDIA's"}},
		"a display, beside a broken driver": {
			Facts{Granted: one, HasNVIDIA: true, Tasks: tasks(Fence{OtherVendor: true})}, []string{"the GPUs: the task can use no /dev/nvidiaN"}},
	} {
		choice := Choose(c.facts)
		assert.Len(t, choice.Tasks, len(c.want), name)
		for i, task := range choice.Tasks {
			got := fmt.Sprint(task.GPUs.Devices())
			if choice.Doubt != nil {
				got = "doubt: " + choice.Doubt.Cause
			}
			if task.Err != nil {
				got = fmt.Sprint(task.Subject, ": ", task.Err)
				assert.Empty(t, task.GPUs, name)
			}
			assert.True(t, strings.HasPrefix(got, c.want[i]), "%s: task %d got %s", name, i, got)
		}
	}
}

func TestStepsGPUsAreNeverMoreThanSlurmGaveIt(t *testing.T) {
	for name, c := range map[string]struct {
		facts Facts
		want  []int
	}{
		"one that no task is bound to": {Facts{Granted: []int{0, 1}, Worker: may(1, 3), Tasks: tasks(may(3)), GPUs: listed("1 3")}, []int{1, 3}},
		"the worker has the job's fence": {
			Facts{Granted: []int{0, 1}, SlurmKnows: 4, Worker: may(0, 1, 3), Tasks: tasks(may(3), may(0)), GPUs: listed("0 1 3")}, []int{0, 3}},
		"no fence": {Facts{Granted: []int{2}, Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3")}, []int{2}},
	} {
		assert.Equal(t, c.want, c.facts.OfStep(Choose(c.facts)).Devices(), name)
	}
}

func TestDriverIsLeftOpenOnlyWhereItHasJustTheJobsGPUs(t *testing.T) {
	gpus := listed("0 1 2 3")
	assert.False(t, Choose(Facts{Granted: []int{0}, Worker: may(0), Tasks: tasks(may(0)), GPUs: gpus[:1]}).OpensOthers)
	assert.False(t, Choose(Facts{Granted: []int{0, 1, 2, 3}, Worker: all, Tasks: tasks(all), GPUs: gpus}).OpensOthers)
	assert.True(t, Choose(Facts{Granted: []int{0}, Worker: all, Tasks: tasks(all), GPUs: gpus}).OpensOthers)
	assert.True(t, Choose(Facts{Granted: []int{7}, Worker: all, Tasks: tasks(all), GPUs: gpus}).OpensOthers)
}

func TestRepairGuessesTheStepsGPUsWithoutTheDriver(t *testing.T) {
	fenced := Facts{Granted: []int{0}, Worker: may(1, 2), Tasks: tasks(may(2))}
	assert.True(t, fenced.Includes(2, 1, false))
	assert.False(t, fenced.Includes(1, 0, false))

	unfenced := Facts{Granted: []int{0}, Worker: all, Tasks: tasks(all)}
	assert.True(t, unfenced.Includes(2, 0, false))
	assert.False(t, unfenced.Includes(0, 1, false))
	assert.True(t, Facts{Constrained: true, Worker: all, Tasks: tasks(all)}.Includes(0, 1, true), "a job with the whole node")
}
