// Package config reads what a site sets in plugstack.conf, and judges a user's request by it.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

const maxTimeout = time.Hour

// Keys are those of all the arguments.
var Keys = []string{
	"default", "allow", "timeout", "drain", "node_default", "node_allow", "partition_default", "nvidia_path",
}

// Default is the mode that a GPU returns to, or Previous.
type Default string

// Previous stands for the mode that the GPU had before its first claim.
const Previous Default = "previous"

// Or returns the mode to restore on a GPU that was found in the given mode.
func (d Default) Or(previous nvidia.Mode) nvidia.Mode {
	if d == Previous {
		return previous
	}
	return nvidia.Mode(d)
}

// Settings are the site's arguments in plugstack.conf.
type Settings struct {
	Default Default
	Timeout time.Duration // for one hook's or command's work with the driver
	Drain   bool          // whether a GPU that cannot be restored drains its node

	Partitions map[string]nvidia.Mode // each partition's default, if it has one
	NvidiaPath []string               // directories with NVIDIA's library and programs

	allow      []string
	nodeAllows []nodeAllow
	allowOn    map[string][]string // by node, from nodeAllows
	nodes      map[string]Default  // from node_default=
	named      int                 // how many nodes the arguments have listed

	node string // the one that OnNode has named
}

// BadArgument is the error of Parse.
type BadArgument struct {
	Text  string
	Cause error
}

func (e BadArgument) Error() string { return "plugstack.conf: " + e.WithoutFile() }

func (e BadArgument) Unwrap() error { return e.Cause }

// WithoutFile is the message for an argument that is not in plugstack.conf yet.
func (e BadArgument) WithoutFile() string {
	return fmt.Sprintf("bad argument %s: %v", Quote(e.Text), e.Cause)
}

// Parse reads plugstack.conf arguments. With an error it still returns the valid
// ones over the defaults: a typo must not keep a running job's GPU from being restored.
func Parse(args []string) (Settings, error) {
	s := Settings{
		Default: Previous, Timeout: 30 * time.Second, allow: modeNames,
		Partitions: map[string]nvidia.Mode{}, nodes: map[string]Default{}, allowOn: map[string][]string{},
	}
	var first error
	seen := map[string]bool{}
	// These two keys are read after the others: allow= depends on node_allow=, and partition_default= on both.
	turns := map[string]int{"allow": 1, "partition_default": 2}
	for turn := range 3 {
		for _, arg := range args {
			// Slurm leaves the CR of a Windows line end on the last argument.
			arg = strings.TrimSuffix(arg, "\r")
			key, value, _ := strings.Cut(arg, "=")
			key = strings.ToLower(key)
			if arg == "" || turn != turns[key] {
				continue
			}
			err := errors.New("the key is given twice: keep one")
			if !seen[key] {
				err = s.set(key, value)
			}
			seen[key] = !slices.Contains([]string{"node_default", "node_allow", "partition_default"}, key)
			if err != nil {
				first = cmp.Or(first, error(BadArgument{arg, err}))
			}
		}
	}
	return s, first
}

// OnNode returns the settings that hold on one node.
func (s Settings) OnNode(name string) Settings {
	if mode, ok := s.nodes[name]; ok {
		s.Default = mode
	}
	s.node = name
	if s.AllowsNoMode() {
		s.Default = Previous
	}
	s.Partitions = maps.Clone(s.Partitions)
	maps.DeleteFunc(s.Partitions, func(_ string, mode nvidia.Mode) bool {
		return !slices.Contains(s.allowed(), string(mode))
	})
	return s
}

// DefaultWithShards is Default for a node that has shards. Shards need shared GPUs, so a stricter
// default= does not apply to that node. node_default= still does.
func (s Settings) DefaultWithShards() Default {
	if _, named := s.nodes[s.node]; named || s.Default == Default(nvidia.Shared) {
		return s.Default
	}
	return Previous
}

func (s *Settings) set(key, value string) error {
	switch lower := strings.ToLower(value); key {
	case "default":
		return s.setDefault(lower)
	case "allow":
		return s.setAllow(lower)
	case "timeout":
		return s.setTimeout(lower)
	case "drain":
		return s.setDrain(lower)
	case "node_default":
		return s.addNodeDefault(value)
	case "node_allow":
		return s.addNodeAllow(value)
	case "partition_default":
		return s.addPartitionDefault(value)
	case "nvidia_path":
		return s.setNvidiaPath(value)
	}
	return fmt.Errorf("use %s, without spaces", oneOf(strings.Fields(strings.Join(Keys, "= ")+"=")))
}

func parseDefault(text string) (d Default, ok bool) {
	if strings.EqualFold(text, string(Previous)) {
		return Previous, true
	}
	mode, err := parseMode(text, modeNames)
	return Default(mode), err == nil
}

func (s *Settings) setDefault(value string) error {
	mode, ok := parseDefault(value)
	if !ok {
		return errors.New("use default=shared, exclusive, prohibited or previous")
	}
	s.Default = mode
	return nil
}

func (s *Settings) addNodeDefault(value string) error {
	text, list, _ := strings.Cut(value, ":")
	mode, ok := parseDefault(text)
	usage := errors.New("give a mode and a list of nodes, as in node_default=shared:n[1,7-9]")
	if !ok {
		return usage
	}
	names, err := s.expand(list, usage)
	if err != nil {
		return err
	}
	return assign(s.nodes, names, mode)
}

// expand returns the nodes of a hostlist, or else usage.
func (s *Settings) expand(list string, usage error) ([]string, error) {
	if s.named <= slurmconf.MaxNames {
		names, err := slurmconf.Expand(list)
		if errors.As(err, new(slurmconf.LimitError)) {
			return nil, err
		}
		if !areNames(names) {
			return nil, usage
		}
		s.named += len(names)
		if s.named <= slurmconf.MaxNames {
			return names, nil
		}
	}
	return nil, fmt.Errorf("the arguments together are over the limit of %d nodes", slurmconf.MaxNames)
}

func (s *Settings) addPartitionDefault(value string) error {
	text, list, _ := strings.Cut(value, ":")
	request, err := ParseRequest(text, modeNames)
	names := strings.Split(list, ",")
	switch {
	case err != nil || !areNames(names):
		return errors.New("give a mode and partitions, as in partition_default=shared:viz,jupyter")
	case request.MPS:
		return errors.New("mps cannot be a default: jobs must ask for it")
	case !slices.Contains(s.allowedAnywhere(), request.String()):
		return fmt.Errorf("allow= does not list %s", request)
	}
	return assign(s.Partitions, names, request.Mode)
}

// areNames is false for what would silently match nothing: Slurm keeps the quotes in an argument.
func areNames(names []string) bool {
	return len(names) > 0 && !slices.ContainsFunc(names, func(name string) bool {
		return name == "" || strings.ContainsAny(name, `"':;=*`)
	})
}

func assign[M comparable](modes map[string]M, names []string, mode M) error {
	for _, name := range names {
		if other, ok := modes[name]; ok && other != mode {
			return fmt.Errorf("%s already has another default: give it one", Quote(name))
		}
	}
	for _, name := range names {
		modes[name] = mode
	}
	return nil
}

func (s *Settings) setNvidiaPath(value string) error {
	directories := strings.Split(value, ":")
	if slices.ContainsFunc(directories, func(dir string) bool { return !filepath.IsAbs(dir) }) {
		return errors.New("give full paths with colons between, as in nvidia_path=/opt/nvidia/lib64:/opt/nvidia/bin")
	}
	s.NvidiaPath = directories
	return nil
}

func (s *Settings) setTimeout(value string) error {
	if strings.Trim(value, "0123456789.") == "" {
		value += "s"
	}
	timeout, err := time.ParseDuration(value)
	if err != nil || timeout < time.Second || timeout > maxTimeout {
		return fmt.Errorf("use 1 to %.0f seconds, as in timeout=30", maxTimeout.Seconds())
	}
	s.Timeout = timeout
	return nil
}

func (s *Settings) setDrain(value string) error {
	switch value {
	case "yes", "true", "on", "1":
		s.Drain = true
	case "no", "false", "off", "0":
		s.Drain = false
	default:
		return errors.New("use drain=yes or drain=no")
	}
	return nil
}
