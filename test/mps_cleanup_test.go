package test

import (
	"encoding/json"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseNoDaemonOutlivesItsJob(t *testing.T) {
	forEach(t, "linuxproc cgroup job_container", func(t *testing.T, r *rig.Rig) {
		withMPS(r)
		for name, harm := range map[string]func(job string){
			"cancel":    func(job string) { r.OK("scancel " + job) },
			"sigkill":   func(job string) { r.OK("scancel -f -s KILL " + job) },
			"stubborn":  func(string) { r.N1.MPSFault("stay"); r.Continue("stubborn") },
			"stopped":   func(string) { r.Admin(r.N1, "kill -STOP "+r.N1.Daemons()[0]); r.Continue("stopped") },
			"orphaning": func(string) { kill(r, r.N1.Daemons()...); r.Continue("orphaning") },
			"stepd": func(job string) {
				kill(r, append(r.N1.Workers("step=4294967291"), stepd(r, job+".batch"))...)
				r.OK("scancel " + job)
				r.Continue("stepd")
			},
		} {
			job := r.OK("sbatch --parsable --no-requeue -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'cuda-app hold " + name + "'")
			r.Reached(name)
			require.Len(t, r.N1.Daemons(), 1)
			harm(job)
			r.AllEnded()
			assert.Empty(t, r.N1.Traces(), name)
			r.N1.MPSFault("")
			agree(t, r, healthy)
		}
	})
}

// With a debugger, a user can make the daemon start any program, outside every step.
func TestPromiseNothingThatTheDaemonStartsOutlivesIt(t *testing.T) {
	r := withMPS(rig.Own(t, cluster.Options{}))
	r.Admin(r.N1, `mv /usr/sbin/nvidia-cuda-mps-server /opt; printf '%s\n' '#!/bin/sh' 'env -i setsid -f /cluster/bin/hold stray >/dev/null' \
		'exec /opt/nvidia-cuda-mps-server' | install /dev/stdin /usr/sbin/nvidia-cuda-mps-server`)
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app hold a")
	r.Reached("stray")
	job.Finish()
	assert.Equal(t, cluster.Result{Code: 1}, r.N1.Root("pgrep -f 'hold [s]tray'"))
}

// Slurm removes a job's cgroup after its last step, unless the daemon is still in it then.
func TestPromiseDaemonThatOutlivesTheLastStepLeavesNoCgroup(t *testing.T) {
	forEach(t, "no_contain", func(t *testing.T, r *rig.Rig) {
		job := withMPS(r).Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps hold a")
		leaf := r.N1.Cgroups("gpu_cmode.")
		require.Len(t, leaf, 1)
		// The release finds no record that it can read, and so leaves the daemon to reset.
		kill(r, r.N1.Workers()...)
		r.Admin(r.N1, "cd /run/gpu_cmode/steps/*; cp mps0 /root/; echo >mps0")
		job.Finish()
		r.AllEnded()
		require.Len(t, r.N1.Daemons(), 1)
		r.Admin(r.N1, "cp /root/mps0 /run/gpu_cmode/steps/*/ && gpu-cmode reset")
		assert.Empty(t, r.N1.Traces())
		assert.Empty(t, r.N1.Cgroups(path.Base(path.Dir(leaf[0]))))
	})
}

func TestDaemonIsAskedToQuitByAProcessOutOfTheUsersReach(t *testing.T) {
	r := withMPS(rig.Usual(t))
	r.N1.MPSFault("stay")
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps hold a")
	// Reading a process's environment takes the same right as attaching to it.
	look := r.N1.Start("alice", `touch a.go; for _ in $(seq 600); do
		pid=$(pgrep -u alice -f 'mps-control$') && exec cat /proc/$pid/environ; sleep 0.05; done`).Wait()
	assert.Contains(t, look.Err, "Permission denied")
	job.Finish()
}

func TestClientThatOutlivesItsScriptDoesNotKeepTheDaemon(t *testing.T) {
	r := withMPS(rig.Usual(t))
	assertServed(t, r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=mps", "cuda-app hold a & until [ -e a.up ]; do sleep 0.1; done"), "n1-0", 1)
	assert.Empty(t, r.N1.Traces())
	r.Continue("a")
	r.Until("the client has ended", func() bool { return r.N1.Root("pgrep hold").Code == 1 })
}

func TestDaemonGoesWithoutItsRecord(t *testing.T) {
	r := withMPS(rig.Own(t, cluster.Options{}))
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app hold a")
	r.Admin(r.N1, "rm -r /run/gpu_cmode")
	job.Finish()
	assert.Empty(t, r.N1.Traces())
}

func TestPromiseDaemonIsTheUsersAndInsideTheJob(t *testing.T) {
	forEach(t, "memory", func(t *testing.T, r *rig.Rig) {
		withMPS(r).Write("nvidia-cuda-mps-control", "#!/bin/sh\ntouch forged")
		job := r.Hold("alice", "a", "PATH=$PWD:$PATH CUDA_MPS_LOG_DIRECTORY=/etc CUDA_MPS_PIPE_DIRECTORY=/etc CUDA_MPS_OTHER=1 "+
			"srun -w n1 --gres gpu:1 --gpu_cmode=mps bash -c 'echo $$ >task; echo $CUDA_MPS_PIPE_DIRECTORY >pipes; cuda-app hold a'")
		pid, pipes := r.N1.Daemons()[0], r.Read("pipes")
		look := func(pid string) string {
			return r.Admin(r.N1, "cd /proc/"+pid+"; grep -E '^(Uid|Gid|Groups|CapEff)' status; sed -E 's,/(step_|gpu_cmode).*,,' cgroup")
		}
		assert.Equal(t, look(r.Read("task")), look(pid))
		assert.NotContains(t, r.Admin(r.N1, "cat /proc/"+pid+"/cgroup"), "step_")
		assert.Regexp(t, `Groups:\s5001 6000`, look(pid))
		assert.Equal(t, "SigBlk:\t0000000000000000", r.Admin(r.N1, "grep SigBlk /proc/"+pid+"/status"))
		assert.Equal(t, "CUDA_MPS_LOG_DIRECTORY CUDA_MPS_PIPE_DIRECTORY CUDA_VISIBLE_DEVICES PATH PWD",
			r.Admin(r.N1, "cut -zd= -f1 /proc/"+pid+"/environ | sort -z | xargs -0"))
		assert.Equal(t, "3", r.Admin(r.N1, "readlink /proc/"+pid+"/fd/* | grep -cvE '^/dev/(null|shm/gpu_cmode)'"),
			"its own two sockets, and its client's")
		assert.NoFileExists(t, r.Home("forged"))
		const ask = " nvidia-cuda-mps-control </dev/null"
		assert.Zero(t, r.N1.Start("alice", "CUDA_MPS_PIPE_DIRECTORY="+pipes+ask).Wait().Code)
		assert.Equal(t, 1, r.N1.Start("bob", "CUDA_MPS_PIPE_DIRECTORY="+pipes+ask).Wait().Code)

		assert.Contains(t, r.Admin(r.N1, "gpu-cmode status"), "exclusive, mps (pid "+pid+")  job "+job.Job+" step 0 (alice)")
		var status struct {
			GPUs []struct{ MPS json.RawMessage }
		}
		require.NoError(t, json.Unmarshal([]byte(r.Admin(r.N1, "gpu-cmode status --json")), &status))
		assert.JSONEq(t, `{"pid": `+pid+`, "pipe_directory": "`+pipes+`", "ok": true}`, string(status.GPUs[0].MPS))
		assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check && gpu-cmode reset"))
		assertServed(t, job.Finish().Out, "n1-0", 1)
	})
}

func TestPromiseUsersFilesDecideNothingThatRootRemovesOrKills(t *testing.T) {
	r := withMPS(rig.Own(t, cluster.Options{}))
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps bash -c 'echo $CUDA_MPS_PIPE_DIRECTORY >pipes; cuda-app hold a'")
	// A process of the same user that only looks like the daemon's, and files that are not the daemon's.
	r.Admin(r.N1, "mkdir -m 755 /precious; touch /precious/file")
	setUp := r.N1.Start("alice", `set -e; export CUDA_MPS_PIPE_DIRECTORY=$(cat pipes); cd -P $CUDA_MPS_PIPE_DIRECTORY
		setsid hold bystander &>/dev/null & echo $! >nvidia-cuda-mps-control.pid
		ln -s /precious link; rm control; ln -s /precious/file control
		mkdir -p a/b; touch a/b/c; chmod 0 a/b a .
		! mv ../logs ../other && ! mv $(dirname $PWD) /dev/shm/other`).Wait()
	require.Zero(t, setUp.Code, setUp)
	r.Reached("bystander")
	assert.Empty(t, rig.Messages(job.Finish().Err))
	assert.Empty(t, r.N1.Traces())
	assert.Equal(t, "755", r.Admin(r.N1, "test -e /precious/file && stat -c %a /precious"))
	assert.Len(t, strings.Fields(r.Admin(r.N1, "pgrep -of 'hold [b]ystander'")), 1)
	r.Continue("bystander")
}

func TestPromiseLitterInTheDaemonsDirectoryDrainsNothing(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " drain=yes"})
	const srun = "srun -w n1 --gres gpu:1 --gpu_cmode=mps "
	for _, litter := range []string{
		"for _ in $(seq 25); do mkdir $(printf %0200d); cd 0*; done; touch file; chmod 500 .",
		"mkdir -p " + strings.Repeat("a/", 2000/cluster.Slowness()) + "; chmod 0 a/a/a a", // the removal has a time limit
		`mkfifo fifo; mkdir -m 1777 $'new\nline'; ln -s .. up; ln -s loop loop`,
	} {
		r.Write("litter", "#!/bin/bash -e\ncd $CUDA_MPS_PIPE_DIRECTORY; "+litter)
		r.OK(srun + "./litter")
		assert.Empty(t, r.N1.Traces(), litter)
	}

	// This the user could not remove either.
	job := r.Hold("alice", "a", srun+"hold a")
	r.Admin(r.N1, "cd /dev/shm/gpu_cmode.*/pipes; install -do bob bobs; touch bobs/file")
	assert.Zero(t, job.Finish().Code)
	r.AllEnded()
	assert.Equal(t, "idle idle", r.NodeStates())
	assert.Regexp(t, `leaving /dev/shm/gpu_cmode\S+ for the administrator to remove: permission denied`, r.N1.Log())
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode reset && gpu-cmode check && rm -r /dev/shm/gpu_cmode.*"))
}

func TestPromiseNoDirectoryThatAUserCanWriteReachesADaemon(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " nvidia_path=/opt:/tmp/later:/open"})
	const srun, cause = "srun -w n1 --gres gpu:1 --gpu_cmode=mps ", "nvidia_path: /open must be writable by root alone, but has mode 0777"
	job := r.Hold("alice", "a", srun+"hold a")
	assert.Equal(t, "LD_LIBRARY_PATH=/opt", r.Admin(r.N1, "grep -z ^LD_ /proc/"+r.N1.Daemons()[0]+"/environ | xargs -0"))
	job.Finish()

	for file, change := range map[string]string{
		"/opt/libcuda.so.1":     "install -o bob /dev/null /opt/libcuda.so.1",
		"/opt/tls/libcuda.so.1": "install -Do bob /dev/null /opt/tls/libcuda.so.1",
		"/tmp/bobs":             "install -o bob /dev/null /tmp/bobs; ln -s /tmp/bobs /opt/libcuda.so.1",
	} {
		r.Admin(r.N1, change)
		cause := "nvidia_path: " + file + " must be owned by root, but is owned by uid 5002"
		assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to mps: " + cause}, r.Refused(srun+"true"))
		assert.Equal(t, cluster.Result{Err: "gpu_cmode: " + cause, Code: 1}, r.N1.Root("gpu-cmode check"))
		r.Admin(r.N1, "rm -rf /opt/tls /opt/libcuda.so.1")
	}

	r.Admin(r.N1, "mkdir -m 777 /open")
	assert.Equal(t, []string{"n1: cannot set /dev/nvidia0 to mps: " + cause}, r.Refused(srun+"true"))
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: " + cause, Code: 1}, r.N1.Root("gpu-cmode check"))
}
