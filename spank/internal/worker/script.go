package worker

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// PySlurm and slurmrestd drop an "#SBATCH --gpu_cmode" line, so the node reads it in the spooled script.

// maxScript is MAX_SCRIPT in spank/script.c.
const maxScript = 1 << 20

// readScript returns the start of a user's script. It opens nothing but a plain file of that user's.
func readScript(path string, uid uint32) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	var info unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &info); err != nil {
		return "", err
	}
	if info.Mode&unix.S_IFMT != unix.S_IFREG || info.Uid != uid {
		return "", errors.New(path + " is not a plain file of the job's user")
	}
	text, err := io.ReadAll(io.LimitReader(file, maxScript))
	return string(text), err
}

// scriptsOption returns the option's value as sbatch would read it in the script, or nil.
func (w worker) scriptsOption() (*string, error) {
	text, err := readScript(w.script, w.user.UID)
	if err != nil {
		return nil, fmt.Errorf("cannot read the script's #SBATCH lines: %w", err)
	}
	return optionIn(directives(text))
}

// directives returns the words of the #SBATCH lines before the first command.
func directives(script string) (words []string) {
	for line := range strings.Lines(script) {
		rest, isDirective := strings.CutPrefix(line, "#SBATCH")
		if !isDirective {
			rest, isDirective = strings.CutPrefix(line, "#SLURM") // its old spelling
		}
		if text := strings.TrimSpace(line); isDirective {
			words = append(words, splitWords(rest)...)
		} else if text != "" && text[0] != '#' {
			break
		}
	}
	return words
}

// splitWords follows sbatch: a word can have quotes and backslashes, and # starts a comment.
func splitWords(line string) (words []string) {
	var word []byte
	var quote byte
	endWord := func() {
		if len(word) > 0 {
			words, word = append(words, string(word)), nil
		}
	}
	line = strings.TrimSpace(line)
	for i := 0; i < len(line); i++ {
		switch c := line[i]; {
		case c == '\\' && i+1 < len(line):
			i++
			word = append(word, line[i])
		case quote != 0 && c == quote:
			quote = 0
		case quote != 0:
			word = append(word, c)
		case c == '"' || c == '\'':
			quote = c
		case c == '#':
			i = len(line)
		case c == ' ' || c == '\t':
			endWord()
		default:
			word = append(word, c)
		}
	}
	if quote != 0 {
		// sbatch refuses a quote that is not closed. With the quote in it, the word is no valid mode.
		word = append(word, quote)
	}
	endWord()
	return words
}

// textOptions are the options of sbatch whose value can be any text, even "--gpu_cmode=shared".
var textOptions = strings.Fields(`
	--account --batch --bb --bbf --chdir --cluster-constraint --comment --constraint --container --container-id
	--error --export --export-file --extra --input --job-name --mail-user --mcs-label --network --output --prefer
	--qos --wckey --wrap`)

// takesText reports whether the next word is this option's value. In "-HJ", the last letter decides.
func takesText(word string) bool {
	if letters, isShort := strings.CutPrefix(word, "-"); isShort && !strings.HasPrefix(letters, "-") {
		letters = strings.TrimLeft(letters, "HOQsvW")
		return len(letters) == 1 && strings.ContainsAny(letters, "ACDeiJoq")
	}
	isShortFor := func(full string) bool { return strings.HasPrefix(full, word) }
	return len(word) > len("--") && slices.ContainsFunc(textOptions, isShortFor)
}

// optionIn returns the last value of the option, which sbatch lets a user shorten.
func optionIn(words []string) (value *string, err error) {
	laterComponent := false
	for i := 0; i < len(words); i++ {
		word := words[i]
		name, text, hasValue := strings.Cut(word, "=")
		isShort := func(full, shortest string) bool {
			return strings.HasPrefix(full, name) && len(name) >= len(shortest)
		}
		switch {
		case strings.EqualFold(word, "hetjob"), strings.EqualFold(word, "packjob"):
			laterComponent = true
		case takesText(word):
			i++
		case isShort("--gpu_cmode", "--gpu_"), isShort("--gpu-cmode", "--gpu-c"):
			if !hasValue && i+1 < len(words) {
				i++
				text = words[i]
			}
			if laterComponent && (value == nil || !strings.EqualFold(*value, text)) {
				return nil, errFirstComponent
			}
			value = &text
		}
	}
	return value, nil
}
