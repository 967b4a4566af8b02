package config

import (
	"strconv"
	"strings"
)

// maxQuoted is the most of anyone's text that a message repeats, in bytes.
const maxQuoted = 64

// Quote makes untrusted text safe for one line of a log.
func Quote(text string) string {
	if len(text) > maxQuoted {
		return strconv.QuoteToASCII(text[:maxQuoted]) + "..."
	}
	return strconv.QuoteToASCII(text)
}

// oneOf writes "a, b or c".
func oneOf(names []string) string {
	last := len(names) - 1
	switch last {
	case -1:
		return "no mode"
	case 0:
		return names[0]
	}
	return strings.Join(names[:last], ", ") + " or " + names[last]
}
