// Package cmode holds the rules of gpu_cmode: the modes, the site's settings, which GPUs
// are a step's, and the claims that decide each GPU's mode. It calls neither Slurm
// nor NVML itself.
package cmode

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Mode is a compute mode, by the name that users know it by. Empty means none.
type Mode string

// The compute modes.
const (
	Shared     Mode = "shared"
	Exclusive  Mode = "exclusive"
	Prohibited Mode = "prohibited"
)

var modeNames = []string{string(Shared), string(Exclusive), string(Prohibited)}

// maxQuoted is the most of anyone's text that a message repeats, in bytes.
const maxQuoted = 64

func (m Mode) valid() bool { return slices.Contains(modeNames, string(m)) }

// parseMode reads a mode as people type it. An error offers the given choices.
func parseMode(text string, choices []string) (Mode, error) {
	name := strings.ToLower(text)
	if name == "exclusive_process" || name == "exclusive-process" {
		return Exclusive, nil
	}
	if Mode(name).valid() {
		return Mode(name), nil
	}
	hint := ""
	if name == "default" {
		hint = " (NVIDIA means shared by it; for this site's default, ask for no mode)"
	} else if _, err := strconv.Atoi(name); err == nil {
		hint = " (tools disagree on what the numbers mean)"
	}
	return "", fmt.Errorf("unknown mode %s%s: use %s", quote(text), hint, oneOf(choices))
}

// quote makes untrusted text safe for one line of a log.
func quote(text string) string {
	if len(text) > maxQuoted {
		return strconv.QuoteToASCII(text[:maxQuoted]) + "..."
	}
	return strconv.QuoteToASCII(text)
}

// oneOf writes "a, b or c".
func oneOf(names []string) string {
	last := len(names) - 1
	switch last {
	case -1:
		return "no mode"
	case 0:
		return names[0]
	}
	return strings.Join(names[:last], ", ") + " or " + names[last]
}
