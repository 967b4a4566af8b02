// Package trusted finds files and folders that only root can have written.
package trusted

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// LoadError says that a library is not trusted, or cannot be loaded. The folders may be the wrong ones.
type LoadError struct{ Cause error }

func (e LoadError) Error() string { return e.Cause.Error() }
func (e LoadError) Unwrap() error { return e.Cause }

// Find returns the path of name in the first of the folders that has it, or "" if none
// does. It is an error if another user could replace that file.
func Find(folders []string, name string) (string, error) {
	for _, folder := range folders {
		path := filepath.Join(folder, name)
		if target, err := filepath.EvalSymlinks(path); err == nil {
			return target, cmp.Or(checkFile(path), checkFile(target))
		}
	}
	return "", nil
}

// Folders returns a list that is safe in a program's PATH. It is an error if another user could
// add a file to any of the folders. One that is missing is left out, since anyone might make it later.
func Folders(folders []string) (safe []string, err error) {
	for _, folder := range folders {
		target, err := filepath.EvalSymlinks(folder)
		if err != nil {
			continue
		}
		if err := cmp.Or(checkFolder(filepath.Clean(folder)), checkFolder(target)); err != nil {
			return nil, err
		}
		safe = append(safe, target)
	}
	return safe, nil
}

func checkFile(path string) error {
	return cmp.Or(check(path, false), checkFolder(filepath.Dir(path)))
}

// checkFolder looks at a folder and at each folder above it.
func checkFolder(path string) error {
	err := check(path, false)
	for err == nil && path != filepath.Dir(path) {
		path = filepath.Dir(path)
		err = check(path, true)
	}
	return err
}

func check(path string, above bool) error {
	var info unix.Stat_t
	if err := unix.Stat(path, &info); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if err := judge(facts{owner: info.Uid, mode: info.Mode, above: above, self: uint32(os.Geteuid())}); err != nil {
		return fmt.Errorf("nvidia_path: %s %w", path, err)
	}
	return nil
}

// facts are what the verdict on one file or folder rests on.
type facts struct {
	owner, mode uint32
	above       bool   // it is a folder above the one that is searched
	self        uint32 // this process's user, who is trusted like root
}

func judge(f facts) error {
	// In a folder such as /tmp, others can add a file, but cannot replace a folder of root's.
	sticky := f.above && f.mode&unix.S_ISVTX != 0
	switch {
	case f.owner != 0 && f.owner != f.self:
		return fmt.Errorf("must be owned by root, but is owned by uid %d", f.owner)
	case f.mode&0o022 != 0 && !sticky:
		return fmt.Errorf("must be writable by root alone, but has mode %04o", f.mode&0o7777)
	}
	return nil
}
