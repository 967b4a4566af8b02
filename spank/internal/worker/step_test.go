package worker

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
	"gpu_cmode/nvml/mock"
)

// From 25.05 Slurm waits for the worker before the extern step's only other hook, and then drains the node.
func TestExternStepsWorkerEndsAfterItsClaim(t *testing.T) {
	root, driver := newRoot(t), mock.New(0)
	require.NoError(t, rundir.Under(root).Create())
	require.NoError(t, os.WriteFile(root+"/run/gpu_cmode/job7", []byte(`{"version":1,"mode":"shared","gpus":"0"}`), 0o600))
	require.NoError(t, os.WriteFile(root+"/slurm.conf", []byte("SelectType=select/cons_tres\nPrologFlags=contain\nNodeName=n1 Gres=gpu"), 0o644))
	slurmstepd, channel := socketPair(t)
	defer slurmstepd.close()
	task, tasksEnd := socketPair(t)
	require.NoError(t, slurmstepd.send("placed"))
	require.NoError(t, slurmstepd.send("task 0", int(tasksEnd)))
	require.NoError(t, task.send("0"))

	ended := make(chan struct{})
	go func() {
		words := strings.Fields("step hook=2 node=n1 job=7 step=4294967292 env=SLURM_CONF=" + root + "/slurm.conf")
		Serve(words, os.NewFile(uintptr(channel), "hooks"), root, func(config.Settings) nvidia.Driver { return driver })
		close(ended)
	}()
	select {
	case <-ended:
		assert.Equal(t, nvidia.Shared, driver.Peek(0), "the claim outlasts the worker")
	case <-time.After(30 * time.Second):
		assert.Fail(t, "the worker has stayed")
	}
}

// A call that hangs keeps its GPU's lock until the worker exits. With no verdict, the hook starts another worker.
func TestWorkerWithACallThatHangsLeavesTheReleaseToAnother(t *testing.T) {
	for _, releaseComesFirst := range []bool{false, true} {
		root, driver, inDriver := newRoot(t), mock.New(0), make(chan bool, 1)
		driver.Fault = func(method string, _ int) error {
			if method == "SetMode" {
				inDriver <- true
				time.Sleep(time.Hour)
			}
			return nil
		}
		slurmstepd, channel := socketPair(t)
		task, tasksEnd := socketPair(t)
		hook, hooksEnd := socketPair(t)
		worker := timed.Start(func() (any, error) {
			hooks := os.NewFile(uintptr(channel), "hooks")
			Serve(strings.Fields("step hook=2 job=7 step=0 tasks=1 arg=timeout=1 env=SLURM_CONF=/dev/null env=SLURM_STEP_GPUS=0 option=shared"),
				hooks, root, func(config.Settings) nvidia.Driver { return driver })
			return hooks, nil
		})
		require.NoError(t, slurmstepd.send("placed"))
		require.NoError(t, slurmstepd.send("task 0", int(tasksEnd)))
		require.NoError(t, task.send("0"))
		<-inDriver
		if !releaseComesFirst {
			assert.Contains(t, heard(t, task, "fail"), "error cannot set /dev/nvidia0 to shared: the driver did not answer within 1s")
		}
		require.NoError(t, slurmstepd.send("release", int(hooksEnd)))
		_, _ = worker.Wait(t.Context())
		require.NoError(t, hooksEnd.send("exited"))
		assert.NotContains(t, heard(t, hook, "exited"), "ok")
	}
}
