package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/timed"
)

// ourLine returns one line of a text as lineOf writes it, or "" if that line does not list our plugin.
func (s *site) ourLine(line string) string {
	if plugin, ok := slurmconf.PluginIn(strings.TrimSuffix(line, "\n")); ok && s.isOurs(plugin) {
		return lineOf(plugin)
	}
	return ""
}

// withLine puts a line in the place of our old one, whose comment stays. With no old one, it adds the line at the end.
// It goes by the text, and not by a line's number: an editor takes no lock, and may have changed the file.
func (s *site) withLine(text, old, line string) (string, error) {
	lines := strings.Split(text, "\n")
	at := slices.IndexFunc(lines, func(each string) bool { return s.ourLine(each) != "" })
	switch {
	case at < 0 && old == "" && (text == "" || strings.HasSuffix(text, "\n")):
		return text + line + "\n", nil
	case at < 0 && old == "":
		return text + "\n" + line + "\n", nil
	case at < 0 || s.ourLine(lines[at]) != old:
		return "", errors.New("another program has just changed the plugin's line: run the command again")
	}
	if start := strings.IndexByte(lines[at], '#'); start >= 0 {
		line += " " + lines[at][start:]
	}
	indent := lines[at][:len(lines[at])-len(strings.TrimLeft(lines[at], " \t"))]
	lines[at] = indent + line
	return strings.Join(lines, "\n"), nil
}

func (s *site) withoutOurLines(text string) (rest string, removed []string) {
	for line := range strings.Lines(text) {
		if ours := s.ourLine(line); ours != "" {
			removed = append(removed, ours)
		} else {
			rest += line
		}
	}
	return rest, removed
}

// lockTimeout is long enough for a thousand hosts that run enable at once.
const lockTimeout = time.Minute

// lockStack keeps every other gpu-cmode, on any host, from changing plugstack.conf until this process ends. It is a
// POSIX lock, which works over NFS. The lock's file stays, since a second file of that name would be a second lock.
func (s *site) lockStack(timeout time.Duration) error {
	if strings.HasPrefix(s.path, "/run/slurm/conf/") {
		return errors.New("this host has only a copy of the configuration: run the command where slurmctld runs")
	}
	// The name is hidden, so that no "include *" matches it. Anyone who could read the file could hold the lock.
	path := filepath.Join(filepath.Dir(followLinks(s.path)), ".gpu-cmode.lock")
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err == nil {
		late := fmt.Errorf("another gpu-cmode has held it for %gs", timeout.Seconds())
		_, err = timed.Run(timeout, late, func() (any, error) {
			return nil, unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK})
		})
	}
	if err != nil {
		return fmt.Errorf("cannot lock %s: %w", path, err)
	}
	return nil
}

// editFile changes plugstack.conf, or a file that it includes.
func editFile(path string, edit func(text string) (string, error)) error {
	target := followLinks(path)
	if target == followLinks(installedSnippet()) {
		return fmt.Errorf("%s leads to the package's own file, which an upgrade replaces: "+
			"remove that link, or put a copy in its place", path)
	}
	old, err := os.ReadFile(target)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	text, err := edit(string(old))
	if err != nil || text == string(old) {
		return err
	}
	return replaceFile(target, text)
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
		return overwrite(path, text) // after a rename, the other hard links would keep the old text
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
			_ = unix.Setxattr(file.Name(), name, value[:size], 0) // NFS shows an SELinux label, but cannot set one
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

// overwrite writes over the old text before it truncates, so the file is never empty.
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
