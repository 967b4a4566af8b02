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

func TestLogSaysThatAJobWideClaimIsForMPS(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := allocate(r, "-w n1 --gres gpu:1 --gpu_cmode=mps")
	r.Until("the claim is logged", func() bool {
		return strings.Contains(r.N1.Log(), "job "+job+" step extern (alice): request=mps result=exclusive gpus=/dev/nvidia0")
	})
	r.Prints("srun --gpu_cmode=shared --jobid "+job+" $Q", shared)
	r.OK("scancel " + job)
}

// sitesScript has the habits of real ones: its own names, a refusal, a comment, and a last return.
const sitesScript = `local function note(job_desc) job_desc.admin_comment = "checked" end

function slurm_job_submit(job_desc, part_list, submit_uid)
	if job_desc.name == "refused" or submit_uid == nil or part_list == nil then return 2072 end
	if job_desc.name == "noted" then note(job_desc) end
	if job_desc.name == "broken" then pairs = nil end
	return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid) return 2072 end
`

func TestJobSubmitRecipeCopiesTheRequestIntoTheJobsRecord(t *testing.T) {
	script := sitesScript + rig.Example(t, "docs/operating.md", "In the job's record") + "return slurm.SUCCESS\n"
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
	assert.Contains(t, r.Try("srun -J refused --gpu_cmode=shared true").Err, "Invalid generic resource")
	assert.Contains(t, r.Try("job=$(sbatch --parsable --hold --wrap true); scontrol update job=$job name=x; scancel $job").Err, "Invalid generic resource")
	r.Prints("srun -J broken --gpu_cmode=shared ./show", "")
	assert.Regexp(t, "error: .*gpu_cmode: .*pairs", r.Login.Log())
}

func TestLogHasTheNameOfAnArraysElementAlsoAfterRotation(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.OK("sbatch --parsable -w n1 --array=0,5 --gres gpu:1 --gpu_cmode=shared --wrap 'srun true'")
	r.AllEnded()
	r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited true")
	r.AllEnded()
	found := r.Admin(r.N1, "mkdir -p /var/log/slurm; touch /var/log/slurm/slurmd.log; gzip </cluster/n1/log >/var/log/slurm/slurmd.log.2.gz\n"+
		r.Example("docs/operating.md", "The log"))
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
	require.NoError(t, syslog.SetDeadline(time.Now().Add(cluster.Timeout())))
	line := make([]byte, 200)
	size, _, err := syslog.ReadFrom(line)
	require.NoError(t, err)
	assert.Equal(t, "<29>gpu_cmode: reset: GPU-n1-1 (/dev/nvidia1): shared -> exclusive", string(line[:size]))
	require.NoError(t, syslog.Close())
}

func TestEachChangeAndEachRequestIsOneLineInSlurmdsLog(t *testing.T) {
	r := rig.Usual(t)
	r.Settled()
	before := len(r.N1.Log())
	job := r.Batch("sbatch -w n1 -n4 --gres gpu:1 --gpu_cmode=shared", "echo $SLURM_JOB_ID; srun true; srun --gpu_cmode=prohibited true; srun --gres none true")
	assert.Equal(t, strings.ReplaceAll(lines(
		"job N step extern (alice): GPU-n1-0 (/dev/nvidia0): exclusive -> shared",
		"job N step extern (alice): request=shared result=shared gpus=/dev/nvidia0",
		"job N step batch (alice): request=shared result=shared gpus=/dev/nvidia0",
		"job N step 0 (alice): request=shared result=shared gpus=/dev/nvidia0",
		"job N step 1 (alice): GPU-n1-0 (/dev/nvidia0): shared -> prohibited",
		"job N step 1 (alice): request=prohibited result=prohibited gpus=/dev/nvidia0",
		"end of job N step 1 (alice): GPU-n1-0 (/dev/nvidia0): prohibited -> shared",
		"job N step 2 (alice): request=shared result=none gpus=none",
		"end of job N step extern (alice): GPU-n1-0 (/dev/nvidia0): shared -> exclusive",
	), "job N", "job "+job), lines(rig.Messages(r.N1.Log()[before:])...))

	r.N1.Faults("nvmlInit_v2 -1 error 9")
	failed := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=shared --wrap true")
	r.Ended(failed)
	search := strings.Replace(r.Example("docs/operating.md", "The log"), "/var/log/slurm/slurmd.log", "/cluster/n1/log", 1)
	assert.Contains(t, r.Admin(r.N1, search), "job "+failed+" step batch (alice): request=shared result=failed gpus=none")
}
