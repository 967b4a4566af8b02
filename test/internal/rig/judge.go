package rig

import (
	"regexp"
	"slices"
	"strings"
)

// Verdict is what has become of a request.
type Verdict string

// The verdicts of Judge.
const (
	Met       Verdict = "met"
	Refused   Verdict = "refused"
	NoGPU     Verdict = "ran without a GPU"
	WrongMode Verdict = "ran in a wrong mode"
	Unclear   Verdict = "unclear" // no program ran and no line says why, or the plugin spoke and the program ran
)

// A refusal says what was asked, why it failed, and what would work.
var refusal = regexp.MustCompile(`^n\d: cannot set .+ to \w+: .+: \w.+$`)

// Judge reads all that a job has printed, whose program is cuda-modes. That should have run count times.
func Judge(output, mode string, count int) Verdict {
	var ran int
	var modes []string
	for line := range strings.Lines(output) {
		if words := strings.Fields(line); len(words) > 0 && words[0] == "modes" {
			ran, modes = ran+1, append(modes, words[1:]...)
		}
	}
	messages := Messages(output)
	switch {
	case slices.ContainsFunc(modes, func(m string) bool { return m != mode }) && messages == nil && ran == count:
		return WrongMode
	case slices.ContainsFunc(modes, func(m string) bool { return m != mode }):
		return Unclear
	case messages != nil && ran < count && !slices.ContainsFunc(messages, func(m string) bool { return !refusal.MatchString(m) }):
		return Refused
	case messages != nil || ran != count:
		return Unclear
	case modes == nil:
		return NoGPU
	}
	return Met
}
