package cmode_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
)

var allModes = []cmode.Mode{cmode.Shared, cmode.Exclusive, cmode.Prohibited}

func parse(t *testing.T, args string) cmode.Settings {
	settings, err := cmode.ParseSettings(strings.Split(args, " "))
	require.NoError(t, err, args)
	return settings
}

func TestValuesAreReadInAnyLetterCase(t *testing.T) {
	for text, want := range map[string]cmode.Mode{
		"shared": cmode.Shared, "Exclusive": cmode.Exclusive, "EXCLUSIVE_PROCESS": cmode.Exclusive, "proHIBited": cmode.Prohibited,
	} {
		mode, err := parse(t, "").Permit(text)
		require.NoError(t, err)
		assert.Equal(t, want, mode)
	}
}

func TestRefusalOffersOnlyWhatTheSiteAllows(t *testing.T) {
	for text, want := range map[string]string{
		"Prohibited": `this site does not allow mode "Prohibited": use shared or exclusive`,
		"previous":   `unknown mode "previous": use shared or exclusive`,
		"0":          `unknown mode "0" (tools disagree on what the numbers mean): use shared or exclusive`,
	} {
		_, err := parse(t, "allow=shared,exclusive_process,shared").Permit(text)
		assert.EqualError(t, err, want)
	}
}

func TestArgumentsMeanWhatTheySeemTo(t *testing.T) {
	type values struct {
		mode    cmode.Mode
		timeout time.Duration
		drain   bool
	}
	for args, want := range map[string]values{
		"":                                      {cmode.Exclusive, 30 * time.Second, false},
		"Default=SHARED timeout=5 drain=true\r": {cmode.Shared, 5 * time.Second, true},
		"default=previous timeout=45s drain=No": {"", 45 * time.Second, false},
		"TIMEOUT=2M drain=1 \r":                 {cmode.Exclusive, 2 * time.Minute, true},
		"timeout=1.5":                           {cmode.Exclusive, 1500 * time.Millisecond, false},
	} {
		s := parse(t, args)
		assert.Equal(t, want, values{s.Default, s.Timeout, s.Drain}, args)
	}
}

func TestBadArgumentIsNamedWithWhatWouldWork(t *testing.T) {
	for arg, cure := range map[string]string{
		"defualt=shared":  "use default=, allow=, timeout= or drain=",
		"default":         "use default=shared, exclusive, prohibited or previous",
		"default=default": "use default=shared",
		"allow=":          "as in allow=shared,exclusive",
		"allow=shared,":   "with commas and no spaces",
		"timeout=0":       "use 1 to 3600 seconds",
		"timeout=-5":      "use 1 to 3600 seconds",
		"timeout=3601":    "use 1 to 3600 seconds",
		"timeout=":        "use 1 to 3600 seconds",
		"drain=maybe":     "use drain=yes or drain=no",
	} {
		_, err := cmode.ParseSettings([]string{arg})
		assert.ErrorContains(t, err, `bad argument "`+arg+`"`)
		assert.ErrorContains(t, err, cure)
	}
	_, err := cmode.ParseSettings([]string{"drain=no", "Drain=yes"})
	assert.ErrorContains(t, err, "given twice")
}

func TestTypoKeepsTheOtherArguments(t *testing.T) {
	settings, err := cmode.ParseSettings([]string{"timeout=soon", "default=shared"})
	require.Error(t, err)
	assert.Equal(t, cmode.Shared, settings.Default)
	assert.Equal(t, 30*time.Second, settings.Timeout)
}

func requireShortPlainLine(t *testing.T, err error) {
	require.Regexp(t, `^[ -~]{1,500}$`, err.Error())
}

func FuzzValue(f *testing.F) {
	for _, seed := range []string{"shared", "Exclusive_Process", "", "default", "3", "%s%n\n\x1b[2J", "\xff", strings.Repeat("\x00", 5000)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		mode, err := parse(t, "").Permit(text)
		if err != nil {
			requireShortPlainLine(t, err)
			return
		}
		require.Contains(t, allModes, mode)
		require.Contains(t, strings.ToLower(text), string(mode))
	})
}

func FuzzArguments(f *testing.F) {
	for _, seed := range []string{"default=previous allow=shared timeout=30s drain=true\r", "= == a=\x00", "timeout=9999999999h", "timeout=..", "allow=,,"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, args string) {
		settings, err := cmode.ParseSettings(strings.Split(args, " "))
		if err != nil {
			requireShortPlainLine(t, err)
		}
		require.Contains(t, append(allModes, ""), settings.Default)
		require.GreaterOrEqual(t, settings.Timeout, time.Second)
		require.LessOrEqual(t, settings.Timeout, time.Hour)
	})
}
