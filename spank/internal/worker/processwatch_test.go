package worker

import (
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOnlySomeErrorsMeanThatAProcessIsGone(t *testing.T) {
	for err, gone := range map[error]bool{
		unix.ESRCH: true, unix.EINVAL: true, unix.ENOENT: true,
		nil: false, unix.ENOSYS: false, unix.EMFILE: false, unix.EPERM: false,
	} {
		assert.Equal(t, gone, isGone(err), err)
	}
}

func TestWatchReportsATaskWhoseProcessGroupLivesOn(t *testing.T) {
	start := func(group int) *exec.Cmd {
		task := exec.Command("sleep", "60")
		task.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: group}
		require.NoError(t, task.Start())
		t.Cleanup(func() { _ = task.Process.Kill() })
		return task
	}
	first := start(0)
	tasks := []*exec.Cmd{first, start(first.Process.Pid)}
	watch := newProcessWatch()
	for number, task := range tasks {
		require.NoError(t, task.Process.Kill())
		require.Error(t, task.Wait())
		watch.add(number, task.Process.Pid)
		select {
		case ended := <-watch.ended:
			assert.Equal(t, number, ended)
		case <-time.After(time.Minute):
			require.Fail(t, "the end was not reported", "task %d", number)
		}
	}
}
