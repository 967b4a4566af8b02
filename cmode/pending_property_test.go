package cmode_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
)

// tenant is the job that has one GPU just now.
type tenant struct {
	id     uint32
	steps  uint32
	holder *step       // its step with a request, if one runs
	idle   nvidia.Mode // what its GPU has between such steps; empty until its first step
}

// resetting is a node whose default changes, with gpu-cmode reset, while jobs come and go.
type resetting struct {
	*host
	tenants   [3]*tenant
	lastJob   uint32
	isBroken  bool // the driver refuses changes
	wasBroken bool // so the model no longer knows each mode
}

// act does something on behalf of one GPU's job, or with -1 for none. No other job's GPU may become stricter by it.
func (m *resetting) act(t *rapid.T, own int, work func()) {
	before := []nvidia.Mode{m.driver.Peek(0), m.driver.Peek(1), m.driver.Peek(2)}
	work()
	for gpu, job := range m.tenants {
		if job != nil && job.idle != "" && gpu != own {
			require.False(t, m.driver.Peek(gpu).StricterThan(before[gpu]), "GPU %d, under job %d", gpu, job.id)
		}
	}
}

func (m *resetting) startStep(t *rapid.T) {
	gpu := rapid.IntRange(0, 2).Draw(t, "GPU")
	mode := rapid.SampledFrom(append([]nvidia.Mode{"", ""}, allModes...)).Draw(t, "request")
	if m.tenants[gpu] == nil {
		m.lastJob++
		m.tenants[gpu] = &tenant{id: m.lastJob}
	}
	job := m.tenants[gpu]
	if job.holder != nil {
		t.Skip("its steps run one after the other")
	}
	job.steps++
	s := m.begin(job.id, job.steps)
	var err error
	m.act(t, gpu, func() { err = s.claim(mode, gpu) })
	if err != nil {
		require.True(t, m.isBroken, "%v", err)
		m.act(t, gpu, func() { s.end() })
		return
	}
	if job.idle == "" {
		job.idle = nvidia.Mode(m.settings.Default) // a job that begins after a reset gets the new default
	}
	if mode != "" {
		job.holder = s
		require.Equal(t, mode, m.driver.Peek(gpu))
	}
}

func (m *resetting) endStep(t *rapid.T, gpu int) {
	job := m.tenants[gpu]
	if job != nil && job.holder != nil {
		m.act(t, gpu, func() { job.holder.end() })
		job.holder = nil
	}
}

func (m *resetting) endJob(t *rapid.T, gpu int) {
	m.endStep(t, gpu)
	if job := m.tenants[gpu]; job != nil {
		m.tenants[gpu] = nil
		m.act(t, -1, func() { m.epilog(job.id) })
	}
}

func (m *resetting) resetToNewDefault(t *rapid.T) {
	mode := rapid.SampledFrom(allModes).Draw(t, "default")
	m.settings.Default = config.Default(mode)
	var running []uint32
	for _, job := range m.tenants {
		if job != nil {
			running = append(running, job.id)
			if job.idle.StricterThan(mode) {
				job.idle = mode // a reset makes a GPU less strict at once
			}
		}
	}
	m.act(t, -1, func() { require.True(t, m.reset(running...) == nil || m.isBroken) })
}

func (m *resetting) check(t *rapid.T) {
	for gpu, job := range m.tenants {
		switch {
		case m.wasBroken:
		case job != nil && job.holder == nil:
			require.Equal(t, job.idle, m.driver.Peek(gpu), "GPU %d of job %d", gpu, job.id)
		case m.tenants == [3]*tenant{}:
			require.EqualValues(t, m.settings.Default, m.driver.Peek(gpu), "GPU %d of an idle node", gpu)
			require.Empty(t, m.leftovers())
		}
	}
}

func TestRunningJobsKeepTheirModesThroughResetsAndNewJobsGetTheDefault(outer *testing.T) {
	rapid.Check(outer, func(t *rapid.T) {
		m := &resetting{host: hostIn(t, outer.TempDir(), "", 0, 1, 2)}
		m.settings.Drain = rapid.Bool().Draw(t, "drain")
		m.driver.Fault = func(method string, _ int) error {
			if method == "SetMode" && m.isBroken { // a Describe can outlast its event, and must not read isBroken
				return errDriver
			}
			return nil
		}
		anyGPU := rapid.IntRange(0, 2)
		actions := map[string]func(*rapid.T){
			"start a step": m.startStep, "start another": m.startStep, "reset": m.resetToNewDefault, "": m.check,
			"end a step": func(t *rapid.T) { m.endStep(t, anyGPU.Draw(t, "GPU")) },
			"end a job":  func(t *rapid.T) { m.endJob(t, anyGPU.Draw(t, "GPU")) },
		}
		if rapid.Bool().Draw(t, "the driver fails at times") {
			actions["break or repair"] = func(*rapid.T) { m.isBroken, m.wasBroken = !m.isBroken, true }
		}
		t.Repeat(actions)

		m.isBroken = false
		for gpu := range m.tenants {
			m.endJob(t, gpu)
		}
		m.check(t)
		require.NoError(t, m.reset())
		m.wasBroken = false
		m.check(t)
	})
}
