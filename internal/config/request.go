package config

import (
	"fmt"
	"strconv"
	"strings"

	"gpu_cmode/internal/nvidia"
)

// MPS is the name of a request, and no Mode: the driver knows no such state.
const MPS = "mps"

// Request is what a step asks for. The zero value asks for nothing.
type Request struct {
	Mode nvidia.Mode
	MPS  bool // an MPS daemon too; Mode is then Exclusive
}

// String returns the name that users know the request by.
func (r Request) String() string {
	if r.MPS {
		return MPS
	}
	return string(r.Mode)
}

// Request returns what a user's text asks for, if the site allows it.
func (s Settings) Request(text string) (Request, error) {
	request, err := ParseRequest(text, s.allowed())
	if err != nil {
		return Request{}, err
	}
	if err := s.permits(request, text); err != nil {
		return Request{}, err
	}
	return request, nil
}

// ParseRequest is Settings.Request without the site. An error offers the given choices.
func ParseRequest(text string, choices []string) (Request, error) {
	if strings.ToLower(text) == MPS {
		return Request{Mode: nvidia.Exclusive, MPS: true}, nil
	}
	mode, err := parseMode(text, choices)
	return Request{Mode: mode}, err
}

var modeNames = []string{string(nvidia.Shared), string(nvidia.Exclusive), string(nvidia.Prohibited)}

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
