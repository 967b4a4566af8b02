package rundir

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Version is that of every file. It changes only with a migration: sites upgrade while jobs run.
const Version = 1

const maxFileSize = 4 << 20

var (
	errNewer   = errors.New("it was written by a newer gpu_cmode")
	errDamaged = errors.New("it is damaged")
)

// Content is a pointer to what a file holds.
type Content interface {
	// Valid reports whether the values are ones that some version could have written.
	Valid() bool
}

// Read fills content from a file, if there is one. A file that cannot be read is never taken
// for a missing one: the caller must keep it, and report the error.
func Read(path string, content Content) (found bool, err error) {
	data, err := readBytes(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err == nil {
		err = Decode(data, content)
	}
	if err != nil {
		return false, fmt.Errorf("cannot read %s: %w", path, err)
	}
	return true, nil
}

func readBytes(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the path
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errDamaged
	}
	return io.ReadAll(io.LimitReader(file, maxFileSize))
}

// Decode fills content from a file's bytes.
func Decode(data []byte, content Content) error {
	var head struct {
		Version int `json:"version"`
	}
	if json.Unmarshal(data, &head) != nil {
		return errDamaged
	}
	if head.Version > Version {
		return errNewer
	}
	if head.Version != Version || json.Unmarshal(data, content) != nil || !content.Valid() {
		return errDamaged
	}
	return nil
}

// Write replaces a file in one step. There is no fsync: /run and the GPUs' modes are
// lost together at a reboot.
func Write(path string, content Content) error {
	data, err := json.Marshal(content)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append(data, '\n'))
	closeErr := file.Close()
	err = cmp.Or(err, closeErr)
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	if err != nil {
		_ = os.Remove(path + ".new")
	}
	return err
}

// Remove undoes Write, and clears away what a killed Write left.
func Remove(path string) error {
	_ = os.Remove(path + ".new")
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Numbered returns, in order, the N of each entry of a directory that is named prefix+N.
func Numbered(dir, prefix string) ([]int, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var numbers []int
	for _, entry := range entries {
		digits, ok := strings.CutPrefix(entry.Name(), prefix)
		if n, err := strconv.Atoi(digits); ok && err == nil && n >= 0 && strconv.Itoa(n) == digits {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, nil
}
