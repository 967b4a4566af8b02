package config

import (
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
