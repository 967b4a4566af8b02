package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// withLine puts a line in the place of the one with that number, whose comment stays. Number 0 adds it at the end.
func withLine(text string, number int, line string) string {
	if number == 0 {
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		return text + line + "\n"
	}
	lines := strings.Split(text, "\n")
	old := lines[number-1]
	if start := strings.IndexByte(old, '#'); start >= 0 {
		line += " " + old[start:]
	}
	indent := old[:len(old)-len(strings.TrimLeft(old, " \t"))]
	lines[number-1] = indent + line
	return strings.Join(lines, "\n")
}

func withoutLine(text string, number int) string {
	return strings.Join(slices.Delete(strings.SplitAfter(text, "\n"), number-1, number), "")
}

// editFile changes plugstack.conf, or a file that it includes.
func (s *site) editFile(path string, edit func(text string) string) error {
	if strings.HasPrefix(s.path, "/run/slurm/conf/") {
		return errors.New("this host has only a copy of the configuration: run the command where slurmctld runs")
	}
	target := followLinks(path)
	if target == followLinks(installedSnippet()) {
		return fmt.Errorf("%s leads to the package's own file, which an upgrade replaces: remove that link, or put a copy in its place", path)
	}
	old, err := os.ReadFile(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return replaceFile(target, edit(string(old)))
}

// followLinks also follows a link to a file that does not exist yet.
func followLinks(path string) string {
	const maxLinks = 40
	for range maxLinks {
		if parent, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
			path = filepath.Join(parent, filepath.Base(path))
		}
		target, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(target) {
			target = filepath.Join(filepath.Dir(path), target)
		}
		path = target
	}
	return path
}

// replaceFile lets no srun see half a file. It keeps the owner, the mode, the ACL and the SELinux label.
func replaceFile(path, text string) error {
	info := unix.Stat_t{Mode: 0o644, Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())} // every user's srun reads it
	if err := unix.Stat(path, &info); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s: %w", path, err)
	}
	if info.Nlink > 1 {
		return overwrite(path, text) // a rename would part the file from its other names
	}
	// The name is hidden, so that no "include *" matches it.
	file, err := os.CreateTemp(filepath.Dir(path), ".gpu-cmode.*")
	if err != nil {
		return err
	}
	defer func() { _ = file.Close(); _ = os.Remove(file.Name()) }()
	if _, err := file.WriteString(text); err != nil {
		return err
	}
	if err := file.Chown(int(info.Uid), int(info.Gid)); err != nil {
		return err
	}
	if err := file.Chmod(fs.FileMode(info.Mode).Perm()); err != nil {
		return err
	}
	for _, name := range []string{"system.posix_acl_access", "security.selinux"} {
		value := make([]byte, 1<<16)
		if size, err := unix.Getxattr(path, name, value); err == nil {
			_ = unix.Setxattr(file.Name(), name, value[:size], 0) // NFS shows a label, but takes none
		}
	}
	if err := file.Sync(); err != nil {
		return err
	}
	err = os.Rename(file.Name(), path)
	if errors.Is(err, unix.EBUSY) {
		return overwrite(path, text) // it is a mount of its own, as in a container
	}
	return err
}

// overwrite makes one write, and so leaves no empty file at any time.
func overwrite(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if _, err := file.WriteString(text); err != nil {
		return err
	}
	if err := file.Truncate(int64(len(text))); err != nil {
		return err
	}
	return file.Sync()
}
