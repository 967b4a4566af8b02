package worker

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/timed"
	"gpu_cmode/nvml/mock"
)

// next returns a socket's next message. A worker that stays silent fails the test.
func next(t *testing.T, from socket) (line string, with socket) {
	_, err := timed.Run(5*time.Second, errors.New("the worker says nothing"), func() (any, error) {
		line, with = from.receive()
		return nil, nil
	})
	require.NoError(t, err)
	return line, with
}

// heard returns a socket's next lines, up to one that starts with last or is a verdict.
func heard(t *testing.T, from socket, last string) (lines []string) {
	for {
		line, _ := next(t, from)
		lines = append(lines, strings.TrimSpace(line))
		if line == "" || strings.HasPrefix(line, last) || line == "ok\n" || line == "fail\n" {
			return lines
		}
	}
}

// These words and lines never change: a step that began before an upgrade still sends the former,
// and knows only the latter.
func TestProtocol2IsUnderstood(t *testing.T) {
	root, driver := newRoot(t), mock.New(0)
	const step = " hook=2 node=n1 env=SLURM_CONF=/dev/null job=7 step=0 tasks=1 uid=0 gid=0 client=slurmstepd group=0 " +
		"arg=timeout=5 env=SLURM_SPANK_GPU_CMODE=Shared env=SLURM_STEP_GPUS=0"
	assert.Equal(t, "deadline 33000\nok\n", serve(root, driver, strings.Fields("check hook=2 client=srun option=shared")))

	slurmstepd, channel := socketPair(t)
	defer slurmstepd.close()
	task, tasksEnd := socketPair(t)
	worker := timed.Start(func() (any, error) {
		hooks := os.NewFile(uintptr(channel), "hooks")
		Serve(strings.Fields("step"+step), hooks, root, func(config.Settings) nvidia.Driver { return driver })
		return nil, hooks.Close()
	})
	require.NoError(t, slurmstepd.send(fmt.Sprint("process 0 ", os.Getpid())))
	require.NoError(t, slurmstepd.send("placed"))
	require.NoError(t, slurmstepd.send("task 0", int(tasksEnd)))
	require.Equal(t, []string{"deadline 300000", "probe /dev/nvidia0"}, heard(t, task, "probe"))
	require.NoError(t, task.send("0 "))
	require.Equal(t, []string{
		"deadline 8000",
		"log job 7 step 0 (root): GPU-0 (/dev/nvidia0): exclusive -> shared",
		"log job 7 step 0 (root): request=shared result=shared gpus=/dev/nvidia0",
		"set SLURM_GPU_CMODE=shared",
		"unset SLURM_SPANK_GPU_CMODE",
		"set SLURM_STEP_GPU_CMODE=shared",
		"ok",
	}, heard(t, task, "ok"))
	line, lock := next(t, slurmstepd)
	defer lock.close()
	assert.Equal(t, "deadline 8000", line)

	hook, hooksEnd := socketPair(t)
	require.NoError(t, slurmstepd.send("release", int(hooksEnd)))
	require.Equal(t, []string{"deadline 8000", "log end of job 7 step 0 (root): GPU-0 (/dev/nvidia0): shared -> exclusive", "ok"}, heard(t, hook, "ok"))
	ctx, stop := timed.Limit(5*time.Second, errors.New("the worker has not ended"))
	defer stop()
	_, err := worker.Wait(ctx)
	require.NoError(t, err)
	for _, verb := range []string{"release", "prolog", "epilog"} {
		assert.Equal(t, "deadline 8000\nok\n", serve(root, driver, strings.Fields(verb+" hook=2 node=n1 job=7 step=0 arg=timeout=5 env=SLURM_CONF=/dev/null")), verb)
	}
}
