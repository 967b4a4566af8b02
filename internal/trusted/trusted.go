// Package trusted finds files and directories that only root can have written.
package trusted

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// LoadError says that a library is not trusted, or cannot be loaded. The directories may be the wrong ones.
type LoadError struct{ Cause error }

func (e LoadError) Error() string { return e.Cause.Error() }
func (e LoadError) Unwrap() error { return e.Cause }

// Find returns the path of name in the first of the directories that has it, or "" if none
// does. It is an error if another user could replace that file.
func Find(directories []string, name string) (string, error) {
	for _, dir := range directories {
		path := filepath.Join(dir, name)
		if target, err := filepath.EvalSymlinks(path); err == nil {
			return target, cmp.Or(checkPath(dir, false, 0), checkPath(path, false, 0), checkPath(target, false, 0))
		}
	}
	return "", nil
}

// Directories returns a list that is safe in a program's PATH and LD_LIBRARY_PATH. It is an error if another user could
// add or change a file in any of the directories. One that is missing is left out, since anyone might make it later.
func Directories(directories []string) (safe []string, err error) {
	for _, dir := range directories {
		target, err := filepath.EvalSymlinks(dir)
		if err != nil {
			continue
		}
		if err := cmp.Or(checkPath(dir, false, 0), checkPath(target, false, 0), checkEntries(target, 0)); err != nil {
			return nil, err
		}
		safe = append(safe, target)
	}
	return safe, nil
}

// loaderDirectories are where glibc looks first, below each directory of LD_LIBRARY_PATH.
var loaderDirectories = []string{
	"glibc-hwcaps", "tls", "x86_64", "haswell", "xeon_phi", "avx512_1", "aarch64", "atomics",
}

const (
	loaderDepth = 4 // as in tls/haswell/avx512_1/x86_64
	maxLinks    = 40
)

// checkEntries looks at the files in a directory, and at those of its directories that the loader searches.
func checkEntries(dir string, depth int) error {
	entries, _ := os.ReadDir(dir) // what we may not list, a program may not either
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		var err error
		switch info, _ := os.Stat(path); {
		case info == nil || !info.IsDir():
			err = checkEntry(path, false, 0)
		case depth < loaderDepth && (depth > 0 || slices.Contains(loaderDirectories, entry.Name())):
			err = cmp.Or(checkEntry(path, false, 0), checkEntries(path, depth+1))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkPath looks at a file or directory, and at each directory and link on the way to it.
func checkPath(path string, above bool, links int) error {
	path = filepath.Clean(path)
	if parent := filepath.Dir(path); parent != path {
		if err := checkPath(parent, true, links); err != nil {
			return err
		}
	}
	return checkEntry(path, above, links)
}

// checkEntry is checkPath where the way to the entry is known to be safe.
func checkEntry(path string, above bool, links int) error {
	var info unix.Stat_t
	if unix.Lstat(path, &info) != nil {
		// A link leads to this missing file, so no other user may be able to make the file.
		return checkEntry(filepath.Dir(path), false, links)
	}
	self := uint32(os.Geteuid())
	if err := checkFacts(facts{owner: info.Uid, mode: info.Mode, above: above, self: self}); err != nil {
		return fmt.Errorf("nvidia_path: %s %w", path, err)
	}
	target, err := os.Readlink(path)
	if err != nil || links == maxLinks {
		return nil //nolint:nilerr // it is no link, or the kernel would not follow it
	}
	if parent, _ := filepath.EvalSymlinks(filepath.Dir(path)); !filepath.IsAbs(target) {
		target = filepath.Join(parent, target)
	}
	return checkPath(target, above, links+1)
}

// facts are what the verdict on one file or directory rests on.
type facts struct {
	owner, mode uint32
	above       bool   // it is a directory above the one that is searched
	self        uint32 // this process's user, who is trusted like root
}

func checkFacts(f facts) error {
	// In a directory such as /tmp, others can add a file, but cannot replace a directory of root's.
	sticky := f.above && f.mode&unix.S_ISVTX != 0
	switch {
	case f.owner != 0 && f.owner != f.self:
		return fmt.Errorf("must be owned by root, but is owned by uid %d", f.owner)
	case f.mode&0o022 != 0 && !sticky && f.mode&unix.S_IFMT != unix.S_IFLNK:
		return fmt.Errorf("must be writable by root alone, but has mode %04o", f.mode&0o7777)
	}
	return nil
}
