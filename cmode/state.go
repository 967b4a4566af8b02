package cmode

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

const maxFileSize = 4 << 20

// state is the folder /run/gpu_cmode. docs/design.md describes its files.
type state struct {
	dir string
	// ended has the steps that this process is releasing, by their folders or by "JOB.STEP."
	ended *sync.Map
	// The two calls by which a record changes, so that tests can stop a process at each.
	rename func(from, to string) error
	unlink func(path string) error
}

func newState(dir string) state { return state{dir, new(sync.Map), os.Rename, os.Remove} }

// check returns an error unless the folder is absent or root's alone. After it, nobody
// else can have put a link on any path below.
func (s state) check() error {
	var dir, parent unix.Stat_t
	if err := unix.Lstat(s.dir, &dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", s.dir, err)
	}
	if err := unix.Stat(filepath.Dir(s.dir), &parent); err != nil {
		return fmt.Errorf("%s: %w", filepath.Dir(s.dir), err)
	}
	const cure = "once no job uses a GPU, remove it and run gpu-cmode reset"
	switch {
	case dir.Mode&unix.S_IFMT != unix.S_IFDIR:
		return fmt.Errorf("%s must be a folder, not a link or a file: %s", s.dir, cure)
	case dir.Uid != 0 && int(dir.Uid) != os.Geteuid():
		return fmt.Errorf("%s must be owned by root, but is owned by uid %d: %s", s.dir, dir.Uid, cure)
	case dir.Mode&0o077 != 0:
		return fmt.Errorf("%s must have mode 0700, but has %04o: %s", s.dir, dir.Mode&0o7777, cure)
	case parent.Mode&0o022 != 0 && parent.Mode&unix.S_ISVTX == 0:
		return fmt.Errorf("%s must be writable by root alone, but has mode %04o: chmod 755 it", filepath.Dir(s.dir), parent.Mode&0o7777)
	}
	return nil
}

// create makes the folder if need be, and checks it.
func (s state) create() error {
	if err := os.Mkdir(s.dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := s.check(); err != nil {
		return err
	}
	return os.MkdirAll(s.stepsDir(), 0o700)
}

func (s state) recordPath(device int) string { return fmt.Sprintf("%s/gpu%d", s.dir, device) }

// recorded returns the GPUs that have a record.
func (s state) recorded() ([]int, error) {
	if err := s.check(); err != nil {
		return nil, err
	}
	return numbered(s.dir, "gpu")
}

// lock takes a GPU's lock with flock's flags. The file is never removed: a second file
// of that name would be a second lock.
func (s state) lock(device, flags int) (unlock func(), err error) {
	path := s.recordPath(device) + ".lock"
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	unlock = func() { _ = unix.Close(fd) }
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(fd, flags)
	}
	if err != nil {
		unlock()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return unlock, nil
}

// load returns a GPU's record, or nil if it has none. It needs no lock to see a whole one.
func (s state) load(device int) (*record, error) {
	path := s.recordPath(device)
	data, err := read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var r *record
	if err == nil {
		r, err = parseRecord(data)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w; once no job uses the GPU, remove the file and run gpu-cmode reset", path, err)
	}
	return r, nil
}

func read(path string) ([]byte, error) {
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

// write replaces a file in one step. There is no fsync: /run and the GPUs' modes are
// lost together at a reboot.
func (s state) write(path string, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append(data, '\n'))
	if closeErr := file.Close(); err == nil {
		err = closeErr
	}
	if err == nil {
		err = s.rename(path+".new", path)
	}
	if err != nil {
		_ = os.Remove(path + ".new")
	}
	return err
}

// remove undoes write, and clears away what a killed write left.
func (s state) remove(path string) error {
	_ = os.Remove(path + ".new")
	if err := s.unlink(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
