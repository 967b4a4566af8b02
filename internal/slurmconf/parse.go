// Package slurmconf reads the little that gpu_cmode needs from Slurm's own configuration
// files, the way Slurm reads them.
package slurmconf

import (
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// slurmVersion is the YY.MM of the Slurm that we are built for. The Makefile sets it.
var slurmVersion = "23.02"

// Line is the settings of one line, with the keys in lower case.
type Line []setting

type setting struct {
	key, value string
	names      []string // if the key is one of hostlistKeys
}

var hostlistKeys = []string{"nodename", "nodehostname", "file", "files", "multiplefiles"}

func (l Line) find(key string) setting {
	for _, s := range slices.Backward(l) {
		if s.key == key {
			return s
		}
	}
	return setting{}
}

// Get returns a key's value, or "".
func (l Line) Get(key string) string { return l.find(key).value }

// getOr is Get for a key that a line can inherit. An empty value, as in Gres="", is the line's own too.
func (l Line) getOr(key, inherited string) string {
	if s := l.find(key); s.key != "" {
		return s.value
	}
	return inherited
}

// Names returns what a key's hostlist expands to.
func (l Line) Names(key string) []string { return l.find(key).names }

// read appends the lines of path. An Include finds %c in the lines before it.
func (c *Conf) read(path string, depth int) error {
	data, err := c.budget.read(path, depth)
	if err != nil {
		return err
	}
	if c.budget.settings += strings.Count(data, "="); c.budget.settings > maxSettings {
		return overLimit(path, maxSettings, "settings")
	}
	for text := range logicalLines(data) {
		if name, ok := includedName(text); ok {
			err = c.include(path, name, depth)
		} else {
			err = c.add(path, parseLine(text))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func includedName(text string) (name string, ok bool) {
	keyword, name := cutWord(strings.TrimSpace(text))
	name, rest := cutWord(strings.TrimSpace(name))
	return name, strings.EqualFold(keyword, "include") && name != "" && rest == ""
}

func (c *Conf) include(path, name string, depth int) error {
	name = strings.ReplaceAll(name, "%c", strings.ToLower(c.Get("clustername")))
	// From 23.02 a name is relative to slurm.conf; before, to the file that includes it.
	paths := includedFiles(beside(c.path, name))
	if near := includedFiles(beside(path, name)); paths == nil || near != nil && slurmVersion < "23.02" {
		paths = near
	}
	if paths == nil && !strings.Contains(name, "*") {
		return fmt.Errorf("%s includes %.200s, which does not exist", path, name)
	}
	if paths == nil {
		return c.budget.countFile(path) // the search has cost as much
	}
	for _, included := range paths {
		if err := c.read(included, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// includedFiles takes a path for a pattern only if it has a "*".
func includedFiles(path string) []string {
	if strings.Contains(path, "*") {
		return Glob(path)
	}
	if _, err := os.Lstat(path); err != nil {
		return nil
	}
	return []string{path}
}

func (c *Conf) add(path string, l Line) error {
	for i, s := range l {
		c.values[s.key] = s.value
		if !slices.Contains(hostlistKeys, s.key) {
			continue
		}
		// Slurm itself refuses a list that cannot be read.
		names, err := Expand(s.value)
		if errors.As(err, new(LimitError)) {
			return fmt.Errorf("%s: %w", path, err)
		}
		if l[i].names, c.budget.names = names, c.budget.names+len(names); c.budget.names > maxAllNames {
			return overLimit(path, maxAllNames, "names in all its hostlists")
		}
	}
	if len(l) > 0 {
		c.lines = append(c.lines, l)
	}
	return nil
}

// beside resolves a name that may be relative to the directory of path.
func beside(path, name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(filepath.Dir(path), name)
}

// logicalLines drops comments and joins lines that end in a backslash.
func logicalLines(data string) iter.Seq[string] {
	return func(yield func(string) bool) {
		var joined strings.Builder
		for text := range strings.Lines(data) {
			text, _, _ = strings.Cut(strings.ReplaceAll(text, `\#`, "\x00"), "#")
			text = strings.TrimRight(strings.ReplaceAll(text, "\x00", "#"), " \t\r\n")
			text, continued := strings.CutSuffix(text, `\`)
			if joined.WriteString(text); continued || joined.Len() == 0 {
				continue
			}
			if !yield(joined.String()) {
				return
			}
			joined.Reset()
		}
		yield(joined.String())
	}
}

func cutWord(text string) (word, rest string) {
	if end := strings.IndexAny(text, " \t"); end >= 0 {
		return text[:end], text[end+1:]
	}
	return text, ""
}

// parseLine allows spaces around "=" and double quotes around a value.
func parseLine(text string) Line {
	l := make(Line, 0, strings.Count(text, "="))
	for {
		key, rest, ok := strings.Cut(text, "=")
		if !ok {
			return l
		}
		var value string
		if rest = strings.TrimLeft(rest, " \t"); strings.HasPrefix(rest, `"`) {
			value, text, _ = strings.Cut(rest[1:], `"`)
		} else {
			value, text = cutWord(rest)
		}
		l = append(l, setting{key: strings.ToLower(strings.TrimSpace(key)), value: value})
	}
}

// Glob is glob(3): unlike filepath.Glob, its wildcards pass over hidden files.
func Glob(pattern string) []string {
	matches, _ := filepath.Glob(strings.ReplaceAll(pattern, "[!", "[^"))
	var paths []string
	for _, path := range matches {
		if !strings.HasPrefix(filepath.Base(path), ".") || strings.HasPrefix(filepath.Base(pattern), ".") {
			paths = append(paths, path)
		}
	}
	return paths
}
