package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/slurmconf"
)

// enable adds the plugin's line to plugstack.conf, or changes its arguments, once it knows that the new line works.
func enable(o options) []error {
	site, err := readSite(o.plugstack)
	if err != nil {
		return []error{err}
	}
	isNew := len(site.ours) == 0
	if isNew {
		plugin, err := installedPlugin()
		if err != nil {
			return []error{err}
		}
		plugin.File = site.path
		site.ours = []slurmconf.Plugin{plugin}
	}
	plugin := &site.ours[0]
	before := lineOf(*plugin)
	if plugin.Args, err = mergeArguments(plugin.Args, o.args); err != nil {
		return []error{err}
	}
	line := lineOf(*plugin)
	if faults := site.checkNewLine(isNew); faults != nil {
		return append(faults, errors.New(plugin.File+" is unchanged"))
	}

	verb := "unchanged in"
	if isNew || line != before {
		verb = "written to"
		if err := site.editFile(plugin.File, func(text string) string { return withLine(text, plugin.Line, line) }); err != nil {
			return []error{err}
		}
	}
	fmt.Printf("%s %s: %s\n", verb, plugin.File, line)
	settings, _ := site.settings() // checkNewLine has seen to that
	printSteps(stepsAfterEnable(site.hostFacts(), settings))
	return nil
}

// disable takes the plugin's line out.
func disable(o options) []error {
	site, err := readSite(o.plugstack)
	if err != nil {
		return []error{err}
	}
	if len(site.ours) == 0 {
		fmt.Println(site.path, "does not list the plugin")
	}
	for _, plugin := range slices.Backward(site.ours) { // so that the others keep their numbers
		if err := site.editFile(plugin.File, func(text string) string { return withoutLine(text, plugin.Line) }); err != nil {
			return []error{err}
		}
		fmt.Printf("removed from %s: %s\n", plugin.File, lineOf(plugin))
	}
	printSteps(stepsAfterDisable(site.hostFacts()))
	return nil
}

// lineOf leaves out the CR of a Windows line end.
func lineOf(plugin slurmconf.Plugin) string {
	keyword := "optional"
	if plugin.Required {
		keyword = "required"
	}
	return strings.TrimSpace(strings.Join(append([]string{keyword, plugin.Path}, plugin.Args...), " "))
}

// mergeArguments puts the given arguments in the place of all those with the same keys. One with no value only takes its key out.
func mergeArguments(old, given []string) (merged []string, err error) {
	keyOf := func(arg string) string {
		key, _, _ := strings.Cut(arg, "=")
		return strings.ToLower(key)
	}
	hasKey := func(args []string, key string) bool {
		return slices.ContainsFunc(args, func(arg string) bool { return keyOf(arg) == key })
	}
	for _, arg := range old {
		if arg = strings.TrimSuffix(arg, "\r"); arg != "" && !hasKey(given, keyOf(arg)) {
			merged = append(merged, arg)
		}
	}
	for _, arg := range given {
		key := keyOf(arg)
		switch {
		case strings.ContainsAny(arg, " \t\r\n#"):
			return nil, errors.New("a line of plugstack.conf cannot hold a space or a # in an argument")
		case strings.EqualFold(arg, key+"=") && (slices.Contains(config.Keys, key) || hasKey(old, key)):
		default:
			merged = append(merged, arg)
		}
	}
	// The same arguments in another order are no change.
	if same := strings.Fields(strings.Join(old, " ")); slices.Equal(slices.Sorted(slices.Values(same)), slices.Sorted(slices.Values(merged))) {
		return same, nil
	}
	return merged, nil
}

// checkNewLine judges the first of s.ours, which is not in its file yet.
func (s *site) checkNewLine(isNew bool) []error {
	plugin := &s.ours[0]
	plugin.Cut = len(lineOf(*plugin)) > slurmconf.MaxLine
	c := &checker{site: s}
	c.checkStack()
	if unsure := c.checkPluginFile(*plugin); unsure != nil && isNew {
		c.fault("%w", unsure)
	} else if unsure != nil {
		warn("%v", unsure)
	}
	return c.faults
}

func installedSnippet() string {
	self, _ := os.Executable()
	return filepath.Join(self, "../../share/gpu_cmode/gpu_cmode.conf")
}

// installedPlugin reads the snippet that was installed with this program, for its full path.
func installedPlugin() (slurmconf.Plugin, error) {
	snippet := installedSnippet()
	stack, err := slurmconf.ReadPlugstack(snippet)
	if err != nil || len(stack.Plugins) != 1 {
		return slurmconf.Plugin{}, fmt.Errorf("cannot read the plugin's path from %s: install the package, or run make install", snippet)
	}
	return slurmconf.Plugin{Required: true, Path: stack.Plugins[0].Path}, nil
}
