package slurmconf

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

// MaxLine is how many bytes Slurm reads as one line of plugstack.conf.
const MaxLine = 4095

// Plugin is a line of plugstack.conf.
type Plugin struct {
	File     string
	Line     int  // from 1; 0 if it is not in the file yet
	Cut      bool // Slurm reads only a part of it
	Required bool
	Path     string
	Args     []string
	Includes []string // the include lines that lead to it, as they name their files
}

// Where returns "file:line".
func (p Plugin) Where() string {
	if p.Line == 0 {
		return "the new line"
	}
	return fmt.Sprintf("%s:%d", p.File, p.Line)
}

// Stack is plugstack.conf with its includes in place.
type Stack struct {
	Plugins []Plugin
	Files   []string // the file itself, and all that it includes
	// Ignored describes the lines that have no effect in Slurm, though they seem to.
	Ignored []string
}

// IsSent reports whether a configless controller sends the nodes a file that an include names so.
func IsSent(include string) bool {
	return slurmVersion >= "23.02" && !strings.ContainsAny(include, "/*?[")
}

// ReadPlugstack reads plugstack.conf by Slurm's rules: keywords are in lower case, a
// missing file is an empty one, and the CR of a Windows line end is part of the last word.
func ReadPlugstack(path string) (Stack, error) {
	var s Stack
	err := s.read(&budget{maxBytes: maxStackBytes}, path, 0)
	return s, err
}

// splitLine drops a line's comment.
func splitLine(line string) (text string, words []string) {
	text, _, _ = strings.Cut(line, "#")
	return text, strings.FieldsFunc(text, func(c rune) bool { return c == ' ' || c == '\t' })
}

// PluginIn returns the plugin that a line lists, if it lists one.
func PluginIn(line string) (Plugin, bool) {
	text, words := splitLine(line)
	if len(words) < 2 || words[0] != "required" && words[0] != "optional" {
		return Plugin{}, false
	}
	isCut := len(strings.TrimRight(text, " \t")) > MaxLine
	return Plugin{Cut: isCut, Required: words[0] == "required", Path: words[1], Args: words[2:]}, true
}

func (s *Stack) read(b *budget, path string, depth int) error {
	data, err := b.read(path, depth)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	s.Files = append(s.Files, path)
	for i, text := range strings.Split(data, "\n") {
		where := fmt.Sprintf("%s:%d", path, i+1)
		if len(text) > MaxLine {
			const format = "%s: Slurm cuts the line after %d bytes: shorten it, for example with ranges of nodes"
			s.Ignored = append(s.Ignored, fmt.Sprintf(format, where, MaxLine))
		}
		plugin, isPlugin := PluginIn(text)
		text, words := splitLine(text)
		switch {
		case len(words) == 0:
		case len(words) == 1 && words[0] == "\r":
			const cause = `the line holds only a CR, for which every srun and sbatch prints "Invalid line"`
			s.Ignored = append(s.Ignored, where+": "+cause+": save the file with Unix line ends")
		case isPlugin:
			plugin.File, plugin.Line = path, i+1
			s.Plugins = append(s.Plugins, plugin)
		case len(words) > 1 && words[0] == "include":
			before := len(s.Plugins)
			if err := s.include(b, where, beside(path, words[1]), depth); err != nil {
				return err
			}
			for i := before; i < len(s.Plugins); i++ {
				s.Plugins[i].Includes = append(s.Plugins[i].Includes, words[1])
			}
		default:
			const format = "%s: Slurm ignores %.80q: a line is required, optional or include, then a path"
			s.Ignored = append(s.Ignored, fmt.Sprintf(format, where, text))
		}
	}
	return nil
}

func (s *Stack) include(b *budget, where, pattern string, depth int) error {
	if strings.HasSuffix(pattern, "\r") {
		const cause = "the include matches nothing, for it ends in a CR"
		s.Ignored = append(s.Ignored, where+": "+cause+": save the file with Unix line ends")
	}
	for _, path := range Glob(pattern) {
		if err := s.read(b, path, depth+1); err != nil {
			return err
		}
	}
	return nil
}
