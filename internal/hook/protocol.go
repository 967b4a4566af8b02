package hook

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"gpu_cmode/cmode"
)

// request is a hook's command line: a verb, then key=value words.
//
// An upgrade replaces the plugin under running steps, so the hook may be of any earlier
// release. Verbs and keys keep their meaning for good, a new key needs a default, and a
// new kind of reply line may go only to a hook whose "hook" number knows it.
type request struct {
	verb   string
	step   cmode.Step
	uid    string
	node   string
	client string            // the submitting program
	args   []string          // from plugstack.conf
	env    map[string]string // the few variables that matter

	option  *string // the option's value, if it was given
	earlier *string // the request of a heterogeneous job's previous component
}

func parse(words []string) (request, error) {
	if len(words) == 0 {
		return request{}, errors.New("no verb")
	}
	r := request{verb: words[0], env: map[string]string{}}
	for _, word := range words[1:] {
		key, value, _ := strings.Cut(word, "=")
		var err error
		switch key {
		case "job":
			r.step.Job, err = parseID(value)
		case "step":
			r.step.ID, err = parseID(value)
		case "folder":
			r.step.Folder = value
		case "uid":
			r.uid = value
		case "node":
			r.node = value
		case "client":
			r.client = value
		case "arg":
			r.args = append(r.args, value)
		case "env":
			name, text, _ := strings.Cut(value, "=")
			r.env[name] = text
		case "option":
			r.option = &value
		case "earlier":
			r.earlier = &value
		}
		if err != nil {
			return request{}, fmt.Errorf("bad %s", key)
		}
	}
	return r, nil
}

func parseID(text string) (uint32, error) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err
}

// maxLine leaves room to spare in the hook's line buffer.
const maxLine = 900

// reply writes the lines that spank/worker.c reads; docs/design.md lists them.
type reply struct {
	mu  sync.Mutex
	out io.Writer
}

// line writes one line, whatever text holds.
func (r *reply) line(kind, text string) {
	text = strings.Map(func(c rune) rune {
		if unicode.IsPrint(c) {
			return c
		}
		return ' '
	}, text)
	if len(text) > maxLine {
		text = strings.ToValidUTF8(text[:maxLine], "") + "..."
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	// If the hook has gone, the work is still worth finishing.
	_, _ = io.WriteString(r.out, strings.TrimSpace(kind+" "+text)+"\n")
}
