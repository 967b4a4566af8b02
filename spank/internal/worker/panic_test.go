package worker

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/nvml/mock"
)

func panicDeepDown(depth int) error {
	if depth == 0 {
		panic("lost\n" + strings.Repeat("x", 5000))
	}
	return panicDeepDown(depth - 1)
}

// serveAndPanic is the process that the test starts. Its driver panics on the second GPU.
func serveAndPanic(root string) {
	driver := mock.New(0, 1)
	driver.Fault = func(method string, device int) error {
		if method == "SetMode" && device == 1 {
			return panicDeepDown(100)
		}
		return nil
	}
	words := "step hook=2 env=SLURM_CONF=/dev/null job=7 step=0 tasks=1 env=SLURM_CONF=/dev/null env=SLURM_STEP_GPUS=0,1 option=shared"
	Serve(strings.Fields(words), os.NewFile(3, "hooks"), root, func(config.Settings) nvidia.Driver { return driver })
}

func socketPair(t *testing.T) (socket, socket) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	return socket(ends[0]), socket(ends[1])
}

func TestPanicIsLoggedAfterTheLinesThatWereNotSent(t *testing.T) {
	if root := os.Getenv("TEST_PANIC_UNDER"); root != "" {
		serveAndPanic(root)
	}
	root := newRoot(t)
	require.NoError(t, os.WriteFile(root+"/dev/nvidia1", nil, 0o666))
	slurmstepd, channel := socketPair(t)
	task, tasksEnd := socketPair(t)
	require.NoError(t, slurmstepd.send("placed"))
	require.NoError(t, slurmstepd.send("task 0", int(tasksEnd)))
	require.NoError(t, task.send("0 0"))

	process := exec.Command(os.Args[0], "-test.timeout=30s", "-test.run="+t.Name())
	process.Env = []string{"TEST_PANIC_UNDER=" + root}
	process.ExtraFiles = []*os.File{os.NewFile(uintptr(channel), "")}
	require.EqualError(t, process.Run(), "exit status 2")
	require.NoError(t, process.ExtraFiles[0].Close())

	var said string
	for line, _ := slurmstepd.receive(); line != ""; line, _ = slurmstepd.receive() {
		said += line
	}
	assert.Regexp(t, `log job 7 step 0 .*: exclusive -> shared
log panic: lost x{195}
(log panic: in \S+panicDeepDown, panic_test.go:\d+
){12}$`, said)
}
