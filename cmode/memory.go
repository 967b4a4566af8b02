package cmode

import (
	"os"
	"slices"
	"sync"

	"gpu_cmode/internal/mps"
)

// memory is what this process has claimed and started. With it, a release needs no file.
type memory struct {
	mu      sync.Mutex
	gpus    map[int]remembered
	folders map[string]*os.File // of the other claims: a lock can be tested after its folder's removal
	daemons []mps.Daemon
	stops   sync.Map // a step's folder to the one call that stops its daemons
}

type remembered struct {
	record
	ours claim
}

// add notes a claim before it is recorded. It returns false if the release has begun.
func (m *memory) add(s state, device int, r *record, ours claim) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s.isEnding(ours.Folder) {
		return false
	}
	if m.gpus == nil {
		m.gpus, m.folders = map[int]remembered{}, map[string]*os.File{}
	}
	m.gpus[device] = remembered{*r, ours}
	for _, c := range r.Claims {
		if c.Folder != ours.Folder && m.folders[c.Folder] == nil {
			m.folders[c.Folder], _ = s.open(c.Folder)
		}
	}
	return true
}

// ending returns the GPUs whose claims this process is releasing, each with only the other
// claims that are still live.
func (m *memory) ending(s state) map[int]*remembered {
	m.mu.Lock()
	defer m.mu.Unlock()
	gpus := map[int]*remembered{}
	for device, gpu := range m.gpus {
		gpu.Claims = slices.DeleteFunc(slices.Clone(gpu.Claims), func(c claim) bool {
			return m.folders[c.Folder] == nil || !isLocked(m.folders[c.Folder])
		})
		if s.isEnding(gpu.ours.Folder) {
			gpus[device] = &gpu
		}
	}
	return gpus
}
