package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

const maxTimeout = time.Hour

// Settings are the site's arguments in plugstack.conf.
type Settings struct {
	Default Mode          // the mode to restore; empty for the one found before the first claim
	Timeout time.Duration // for one hook's or command's work with the driver
	Drain   bool          // whether a GPU that cannot be restored drains its node
	allow   []Mode
}

// ParseSettings reads plugstack.conf arguments. With an error it still returns the valid
// ones over the defaults: a typo must not keep a running job's GPU from being restored.
func ParseSettings(args []string) (Settings, error) {
	s := Settings{Default: Exclusive, Timeout: 30 * time.Second, allow: allModes}
	var first error
	seen := map[string]bool{}
	for _, arg := range args {
		// Slurm leaves the CR of a Windows line end on the last argument.
		if arg = strings.TrimSuffix(arg, "\r"); arg == "" {
			continue
		}
		key, value, _ := strings.Cut(strings.ToLower(arg), "=")
		err := errors.New("the key is given twice: keep one")
		if !seen[key] {
			err = s.set(key, value)
		}
		seen[key] = true
		if err != nil {
			first = cmp.Or(first, fmt.Errorf("plugstack.conf: bad argument %s: %w", quote(arg), err))
		}
	}
	return s, first
}

func (s *Settings) set(key, value string) error {
	switch key {
	case "default":
		return s.setDefault(value)
	case "allow":
		return s.setAllow(value)
	case "timeout":
		return s.setTimeout(value)
	case "drain":
		return s.setDrain(value)
	}
	return errors.New("use default=, allow=, timeout= or drain=, without spaces")
}

func (s *Settings) setDefault(value string) error {
	mode, err := parseMode(value, allModes)
	if err != nil && value != "previous" {
		return errors.New("use default=shared, exclusive, prohibited or previous")
	}
	s.Default = mode
	return nil
}

func (s *Settings) setAllow(value string) error {
	var allow []Mode
	for name := range strings.SplitSeq(value, ",") {
		mode, err := parseMode(name, allModes)
		if err != nil {
			return errors.New("list shared, exclusive or prohibited with commas and no spaces, as in allow=shared,exclusive")
		}
		if !slices.Contains(allow, mode) {
			allow = append(allow, mode)
		}
	}
	s.allow = allow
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

// Permit returns the mode that a user's text asks for, if the site allows it.
func (s Settings) Permit(text string) (Mode, error) {
	mode, err := parseMode(text, s.allow)
	if err != nil {
		return "", err
	}
	if !slices.Contains(s.allow, mode) {
		return "", fmt.Errorf("this site does not allow mode %s: use %s", quote(text), oneOf(s.allow))
	}
	return mode, nil
}
