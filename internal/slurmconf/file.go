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

// line is the key=value pairs of one line, with the keys in lower case.
type line map[string]string

// file is slurm.conf, gres.conf or cgroup.conf, with its includes in place.
type file []line

// get returns the last value of a key.
func (f file) get(key string) string {
	value := ""
	for _, l := range f {
		if v, ok := l[key]; ok {
			value = v
		}
	}
	return value
}

// readInto appends the lines of path to f. An Include finds %c in the lines before it.
func readInto(f file, path string, depth int) (file, error) {
	if depth > maxIncludeDepth {
		return nil, fmt.Errorf("%s: includes itself", path)
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	for _, text := range logicalLines(string(data)) {
		words := strings.Fields(text)
		if len(words) != 2 || !strings.EqualFold(words[0], "include") {
			f = append(f, parseLine(text))
			continue
		}
		pattern := beside(path, strings.ReplaceAll(words[1], "%c", strings.ToLower(f.get("clustername"))))
		paths := []string{pattern}
		if strings.Contains(pattern, "*") {
			paths, _ = filepath.Glob(pattern)
		}
		for _, included := range paths {
			if f, err = readInto(f, included, depth+1); err != nil {
				return nil, err
			}
		}
	}
	return f, nil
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
func parseLine(text string) line {
	l := line{}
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
