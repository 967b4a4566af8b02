// Package slurmconf reads the little that gpu_cmode needs from Slurm's own configuration
// files, the way Slurm reads them.
package slurmconf

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const maxIncludeDepth = 10

// release is the YY.MM of the Slurm that we are built for. The Makefile sets it.
var release = "23.02"

// read appends the lines of path. An Include finds %c in the lines before it.
func (c *Conf) read(path string, depth int) error {
	if depth > maxIncludeDepth {
		return fmt.Errorf("%s: includes itself", path)
	}
	data, err := os.ReadFile(path)
	for _, text := range logicalLines(string(data)) {
		words := strings.Fields(text)
		if len(words) != 2 || !strings.EqualFold(words[0], "include") {
			c.lines = append(c.lines, parseLine(text))
			continue
		}
		name := strings.ReplaceAll(words[1], "%c", strings.ToLower(c.Get("clustername")))
		// From 23.02 a name is relative to slurm.conf; before, to the file that includes it.
		paths := Glob(beside(c.path, name))
		if near := Glob(beside(path, name)); paths == nil || near != nil && release < "23.02" {
			paths = near
		}
		if paths == nil && !strings.Contains(name, "*") {
			return fmt.Errorf("%s includes %s, which does not exist", path, name)
		}
		for _, included := range paths {
			if err := c.read(included, depth+1); err != nil {
				return err
			}
		}
	}
	return err
}

// beside resolves a name that may be relative to the folder of path.
func beside(path, name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(filepath.Dir(path), name)
}

// logicalLines drops comments and joins lines that end in a backslash.
func logicalLines(data string) []string {
	var lines []string
	joined := ""
	for text := range strings.Lines(data) {
		text, _, _ = strings.Cut(strings.ReplaceAll(text, `\#`, "\x00"), "#")
		text = strings.TrimRight(strings.ReplaceAll(text, "\x00", "#"), " \t\r\n")
		text, continued := strings.CutSuffix(text, `\`)
		if joined += text; !continued {
			lines, joined = append(lines, joined), ""
		}
	}
	return append(lines, joined)
}

// parseLine allows spaces around "=" and double quotes around a value.
func parseLine(text string) map[string]string {
	l := map[string]string{}
	for {
		key, rest, ok := strings.Cut(text, "=")
		if !ok {
			return l
		}
		var value string
		if rest = strings.TrimLeft(rest, " \t"); strings.HasPrefix(rest, `"`) {
			value, text, _ = strings.Cut(rest[1:], `"`)
		} else {
			value, text, _ = strings.Cut(strings.ReplaceAll(rest, "\t", " "), " ")
		}
		l[strings.ToLower(strings.TrimSpace(key))] = value
	}
}
