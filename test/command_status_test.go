package test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestStatusShowsTheLastJobsAfterDisable(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 "+ordinary+" hold a")
	r.Admin(r.N1, "gpu-cmode disable")
	status := r.N1.Root("gpu-cmode status")
	assert.Zero(t, status.Code)
	assert.Regexp(t, `GPU-n1-0 +shared +job 1 step 0 \(alice\)`, status.Out)
	assert.Regexp(t, `warning: /\S+/plugstack.conf does not list the plugin`, status.Err)
	job.Finish()
	assert.NotContains(t, r.Admin(r.N1, "gpu-cmode status"), "job")
}

func TestStatusBesideShortMPSStepsFindsNoTrouble(t *testing.T) {
	r := withMPS(rig.Usual(t))
	steps := r.Login.Start("alice", "salloc -Q -w n1 --gres gpu:1 bash -c 'for i in $(seq 30); do srun --gpu_cmode=mps cuda-app; done'; touch over")
	assert.Empty(t, r.Admin(r.N1, "until [ -e over ]; do gpu-cmode status 2>&1 | grep -E 'pid.* (does|has)|outlived'; done; true"))
	assert.Equal(t, 30, strings.Count(steps.Wait().Out, " server "))
}

func TestStatusShowsHoldersAndMarksWrongModes(t *testing.T) {
	r := rig.Own(t, cluster.Options{Devices: []int{2, 0, 1}, MIG: []int{2}})
	holdScript(t, r, "")
	r.N1.SetModes("PSE")
	assert.Equal(t, lines(
		"GPU           UUID      MODE                            HELD BY",
		"/dev/nvidia0  GPU-n1-0  prohibited                      job 1 step 0 (alice), job 1 step batch (alice), job 1 step extern (alice)",
		"/dev/nvidia1  GPU-n1-1  shared (! should be exclusive)  -",
		"/dev/nvidia2  GPU-n1-2  none (MIG)                      -",
	), r.Admin(r.N1, "gpu-cmode status"))
	assert.JSONEq(t, `{"gpus": [
		{"device": "/dev/nvidia0", "uuid": "GPU-n1-0", "mig": false, "mode": "prohibited", "expected": "prohibited", "due": false, "ok": true, "error": "", "mps": null,
		 "holders": [{"job": 1, "step": "0", "user": "alice", "mode": "prohibited"}, {"job": 1, "step": "batch", "user": "alice", "mode": "shared"},
		             {"job": 1, "step": "extern", "user": "alice", "mode": "shared"}]},
		{"device": "/dev/nvidia1", "uuid": "GPU-n1-1", "mig": false, "mode": "shared", "expected": "exclusive", "due": false, "ok": false, "error": "", "mps": null, "holders": []},
		{"device": "/dev/nvidia2", "uuid": "GPU-n1-2", "mig": true, "mode": "", "expected": "", "due": false, "ok": true, "error": "", "mps": null, "holders": []}
	]}`, r.Admin(r.N1, "gpu-cmode status --json"))
	r.N1.SetModes("PEE")
	r.Continue("a")
}
