package slurmconf

import (
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// The limits hold for one file together with all that it includes. gpu-cmode(8) states them.
const (
	maxConfBytes  = 64 << 20
	maxStackBytes = 1 << 20
	maxFiles      = 200_000
	maxDepth      = 10
	maxSettings   = 2_000_000
	maxAllNames   = 2_000_000

	// MaxNames is the limit for one hostlist.
	MaxNames      = 1 << 18
	maxNameLength = 255
)

// LimitError says that a file or a hostlist is beyond anything that a site would have.
type LimitError string

func (e LimitError) Error() string { return string(e) }

func overLimit(path string, limit int, what string) error {
	return LimitError(fmt.Sprintf("%s: over the limit of %d %s", path, limit, what))
}

// budget counts what has been read for one file and its includes.
type budget struct {
	maxBytes                      int
	bytes, files, settings, names int
}

func (b *budget) countFile(path string) error {
	if b.files++; b.files > maxFiles {
		return overLimit(path, maxFiles, "included files")
	}
	return nil
}

// read returns the text of a file that is depth includes deep.
func (b *budget) read(path string, depth int) (string, error) {
	if depth > maxDepth {
		return "", overLimit(path, maxDepth, "includes within one another: perhaps it includes itself")
	}
	if err := b.countFile(path); err != nil {
		return "", err
	}
	// Without O_NONBLOCK, a FIFO that nobody writes would never open.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	isFIFO := err == nil && info.Mode()&fs.ModeNamedPipe != 0
	var data []byte
	if !isFIFO || depth == 0 { // that may be a command line's, as in --plugstack <(...)
		data, err = io.ReadAll(io.LimitReader(file, int64(b.maxBytes-b.bytes)+1))
	}
	if b.bytes += len(data); b.bytes > b.maxBytes {
		return "", overLimit(path, b.maxBytes>>20, "MiB for a file and its includes")
	}
	if isFIFO && len(data) == 0 {
		return "", LimitError(path + " is a FIFO, on which Slurm would wait for ever: use a plain file")
	}
	return string(data), err
}
