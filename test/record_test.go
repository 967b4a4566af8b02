package test

import (
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestJobSubmitRecipeCopiesTheRequestIntoTheJobsRecord(t *testing.T) {
	// The site's own part comes first, and here also breaks ours for one job.
	script := strings.Replace(rig.Example(t, "docs/operating.md", "In the job's record"), "  pcall(", `
		if job.name == "noted" then job.admin_comment = "checked" end
		gpu_cmodes = job.name ~= "broken" and gpu_cmodes or nil
		pcall(`, 1)
	r := rig.Own(t, cluster.Options{Conf: []string{"JobSubmitPlugins=lua"}, Files: map[string]string{"job_submit.lua": script}, Plugin: allowMPS})
	r.Write("show", "#!/bin/sh\n/usr/bin/scontrol show job $SLURM_JOB_ID | sed -n 's/^ *AdminComment=\\(.*[^ ]\\) *$/\\1/p'")
	for submit, want := range map[string]string{
		"srun --gres gpu:1 --gpu_cmode=Shared":                     "gpu_cmode=shared",
		"srun -J noted --gpu-cmode exclusive_process":              "checked gpu_cmode=exclusive",
		"SLURM_GPU_CMODE=mps srun":                                 "gpu_cmode=mps",
		"SLURM_GPU_CMODE=mps salloc --gpu_cmode=prohibited":        "gpu_cmode=prohibited",
		"SLURM_GPU_CMODE=shared salloc":                            "gpu_cmode=shared",
		"salloc --gres gpu:1 srun --gpu_cmode=shared":              "",
		"SLURM_GPU_CMODE='shared; \"%s' srun -J noted 2>/dev/null": "checked",
		"srun": "",
	} {
		r.Prints(submit+" ./show", want)
	}
	for submit, want := range map[string]string{
		"sbatch --gpu_cmode=shared --export=NONE": "gpu_cmode=shared",
		"SLURM_GPU_CMODE=Prohibited sbatch":       "gpu_cmode=prohibited",
		"sbatch --export=ALL,SLURM_GPU_CMODE=mps": "gpu_cmode=mps",
		"sbatch": "",
	} {
		assert.Equal(t, want, r.Batch(submit, "./show"), submit)
	}
	assert.NotContains(t, r.N1.Log(), "step extern (alice): request=shared result=shared", "a lone srun still has no job-wide mode")
	assert.NotRegexp(t, "error: .*(lua|environment)", r.Login.Log())
	r.Prints("srun -J broken --gpu_cmode=shared ./show", "")
}

func TestLogHasTheNameOfAnArraysElementAlsoAfterRotation(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.OK("sbatch --parsable -w n1 --array=0,5 --gres gpu:1 --gpu_cmode=shared --wrap 'srun true'")
	r.AllEnded()
	r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited true")
	r.AllEnded()
	found := r.Admin(r.N1, "mkdir -p /var/log/slurm; touch /var/log/slurm/slurmd.log; gzip </cluster/n1/log >/var/log/slurm/slurmd.log.2.gz\n"+
		r.Example("docs/operating.md", "Who used which mode"))
	for _, name := range []string{job + "_0", job + "_5"} {
		for _, step := range []string{"batch", "0"} {
			assert.Regexp(t, `(?m)step `+step+` \(alice\): request=shared result=shared gpus=\S+ array=`+name+`$`, found)
		}
	}
	assert.Regexp(t, `(?m)result=prohibited gpus=/dev/nvidia0$`, found)
}

func TestChangeThatResetMakesGoesToSyslog(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	syslog, err := net.ListenPacket("unixgram", r.N1.Path("/dev/log"))
	require.NoError(t, err)
	r.N1.SetModes("ESEE")
	r.Admin(r.N1, "gpu-cmode reset")
	require.NoError(t, syslog.SetDeadline(time.Now().Add(cluster.Patience())))
	line := make([]byte, 200)
	size, _, err := syslog.ReadFrom(line)
	require.NoError(t, err)
	assert.Equal(t, "<29>gpu_cmode: reset: GPU-n1-1 (/dev/nvidia1): shared -> exclusive", string(line[:size]))
	require.NoError(t, syslog.Close())
}
