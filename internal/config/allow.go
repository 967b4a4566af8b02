package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// This file has allow= and node_allow=: which requests the site takes, and where.

// nodeAllow is one node_allow= argument.
type nodeAllow struct {
	modes []string
	list  string // the nodes, as the site wrote them
}

// parseAllowed reads a list of modes. An empty one allows no mode.
func parseAllowed(value string) (names []string, ok bool) {
	if value == "" || strings.EqualFold(value, "none") {
		return nil, true
	}
	for name := range strings.SplitSeq(value, ",") {
		request, err := ParseRequest(name, modeNames)
		if err != nil {
			return nil, false
		}
		names = append(names, request.String())
	}
	return inUsualOrder(names), true
}

func inUsualOrder(names []string) []string {
	all := append(slices.Clone(modeNames), MPS)
	return slices.DeleteFunc(all, func(name string) bool { return !slices.Contains(names, name) })
}

func (s *Settings) setAllow(value string) error {
	modes, ok := parseAllowed(value)
	// An empty list by itself is more likely a typo than a wish to allow nothing anywhere.
	if !ok || (value == "" && len(s.nodeAllows) == 0) {
		return errors.New("list shared, exclusive, prohibited or mps with commas and no spaces, " +
			"as in allow=shared,exclusive, or write none")
	}
	s.allow = modes
	return nil
}

func (s *Settings) addNodeAllow(value string) error {
	text, list, _ := strings.Cut(value, ":")
	modes, ok := parseAllowed(text)
	usage := errors.New("give modes, or none, and a list of nodes, as in node_allow=shared,mps:n[1,7-9]")
	if !ok {
		return usage
	}
	names, err := s.expand(list, usage)
	if err != nil {
		return err
	}
	for _, name := range names {
		if other, ok := s.allowOn[name]; ok && !slices.Equal(other, modes) {
			return fmt.Errorf("%s already has another list: give it one", Quote(name))
		}
	}
	for _, name := range names {
		s.allowOn[name] = modes
	}
	s.nodeAllows = append(s.nodeAllows, nodeAllow{modes, list})
	return nil
}

// allowedAnywhere returns the requests that some node takes.
func (s Settings) allowedAnywhere() []string {
	names := slices.Clone(s.allow)
	for _, some := range s.nodeAllows {
		names = append(names, some.modes...)
	}
	return inUsualOrder(names)
}

// allowed returns the requests that this node takes or, on a submit host, that any does.
func (s Settings) allowed() []string {
	if s.node == "" {
		return s.allowedAnywhere()
	}
	if modes, ok := s.allowOn[s.node]; ok {
		return modes
	}
	return s.allow
}

// Allowed returns the requests that this node takes.
func (s Settings) Allowed() (requests []Request) {
	for _, name := range s.allowed() {
		request, _ := ParseRequest(name, nil)
		requests = append(requests, request)
	}
	return requests
}

// AllowsNoMode reports whether the node has allow=none. The plugin then sets no mode there.
func (s Settings) AllowsNoMode() bool { return len(s.allowed()) == 0 }

// whereAllowed names the nodes that take a request.
func (s Settings) whereAllowed(name string) string {
	var with, without []string
	for _, some := range s.nodeAllows {
		if slices.Contains(some.modes, name) {
			with = append(with, some.list)
		} else {
			without = append(without, some.list)
		}
	}
	where := strings.Join(with, ",")
	if slices.Contains(s.allow, name) {
		where = "all nodes but " + strings.Join(without, ",")
	}
	if len(where) > maxWhere {
		return where[:maxWhere] + "..."
	}
	return where
}

// maxWhere is the most of a list of nodes that a message repeats, in bytes.
const maxWhere = 300

// permits returns nil if a request is allowed here. The user has written it as text.
func (s Settings) permits(request Request, text string) error {
	switch name := request.String(); {
	case slices.Contains(s.allowed(), name):
		return nil
	case slices.Contains(s.allowedAnywhere(), name):
		return fmt.Errorf("this node does not allow mode %s, which is allowed on %s: run there, or use %s",
			Quote(text), s.whereAllowed(name), oneOf(s.allowed()))
	}
	return fmt.Errorf("this site does not allow mode %s: use %s", Quote(text), oneOf(s.allowed()))
}
