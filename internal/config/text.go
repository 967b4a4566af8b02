package config

import (
	"fmt"
	"strconv"
	"strings"

	"gpu_cmode/internal/nvidia"
)

var modeNames = []string{string(nvidia.Shared), string(nvidia.Exclusive), string(nvidia.Prohibited)}

// maxQuoted is the most of anyone's text that a message repeats, in bytes.
const maxQuoted = 64

// parseMode reads a mode as people type it. An error offers the given choices.
func parseMode(text string, choices []string) (nvidia.Mode, error) {
	name := strings.ToLower(text)
	if name == "exclusive_process" || name == "exclusive-process" {
		return nvidia.Exclusive, nil
	}
	if nvidia.Mode(name).Valid() {
		return nvidia.Mode(name), nil
	}
	hint := ""
	if name == "default" {
		hint = " (NVIDIA means shared by it; for this site's default, ask for no mode)"
	} else if _, err := strconv.Atoi(name); err == nil {
		hint = " (tools disagree on what the numbers mean)"
	}
	return "", fmt.Errorf("unknown mode %s%s: use %s", Quote(text), hint, oneOf(choices))
}

// Quote makes untrusted text safe for one line of a log.
func Quote(text string) string {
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
