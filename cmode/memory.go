package cmode

import (
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
)

// memory is what this process has claimed. It serves to rebuild a missing record.
type memory struct {
	mu      sync.Mutex
	ending  string // the prefix of the step that it is releasing, if any
	gpus    map[int]remembered
	folders map[string]*os.File // of the other claims: a lock can be tested after its directory's removal
}

// remembered is a GPU's record as this process wrote it.
type remembered struct {
	record record
	ours   claim
}

// merge returns the record to go on with, when the one on file does not have our claim. Then it
// is nil, or a later step has made it anew and taken our mode for the one to restore.
func (known remembered) merge(onFile *record) *record {
	merged := known.record
	merged.Claims = slices.Clone(merged.Claims)
	if onFile != nil {
		merged.Claims = append(slices.DeleteFunc(merged.Claims, func(c claim) bool { return onFile.mentions(c.Folder) }), onFile.Claims...)
	}
	return &merged
}

// writeClaim stores a record that has our claim, and then remembers it. A release that begins
// meanwhile sees both or neither.
func (n *Node) writeClaim(device int, r *record, ours claim) error {
	m := &n.steps.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.endingHas(ours.Folder) {
		return errors.New("the step has ended")
	}
	if err := n.records.store(device, r); err != nil {
		return err
	}
	if m.gpus == nil {
		m.gpus, m.folders = map[int]remembered{}, map[string]*os.File{}
	}
	m.gpus[device] = remembered{*r, ours}
	for _, c := range r.Claims {
		if c.Folder != ours.Folder && m.folders[c.Folder] == nil {
			m.folders[c.Folder], _ = n.dir.OpenStep(c.Folder) // if this fails, isLive opens the directory by its name
		}
	}
	return nil
}

func (m *memory) openFolder(name string) *os.File {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.folders[name]
}

func (m *memory) beginRelease(step Step) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ending = step.prefix()
}

func (m *memory) isEnding(folder string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.endingHas(folder)
}

func (m *memory) endingHas(folder string) bool {
	return m.ending != "" && strings.HasPrefix(folder, m.ending)
}

// endingGPUs returns the GPUs whose claims this process is releasing.
func (m *memory) endingGPUs() map[int]remembered {
	m.mu.Lock()
	defer m.mu.Unlock()
	gpus := map[int]remembered{}
	for device, known := range m.gpus {
		if m.endingHas(known.ours.Folder) {
			gpus[device] = known
		}
	}
	return gpus
}
