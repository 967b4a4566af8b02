// Package trusted finds files that only root can have written.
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
			return target, cmp.Or(check(path), check(target))
		}
	}
	return "", nil
}

// check looks at a file and at each folder above it.
func check(file string) error {
	for path := file; ; path = filepath.Dir(path) {
		var info unix.Stat_t
		if err := unix.Stat(path, &info); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		// In a folder such as /tmp, others can add a file, but cannot replace a folder of root's.
		sticky := info.Mode&unix.S_ISVTX != 0 && len(path) < len(filepath.Dir(file))
		switch {
		case info.Uid != 0 && int(info.Uid) != os.Geteuid():
			return fmt.Errorf("nvidia_path: %s must be owned by root, but is owned by uid %d", path, info.Uid)
		case info.Mode&0o022 != 0 && !sticky:
			return fmt.Errorf("nvidia_path: %s must be writable by root alone, but has mode %04o", path, info.Mode&0o7777)
		case path == filepath.Dir(path):
			return nil
		}
	}
}
