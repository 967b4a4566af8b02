package mps

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/trusted"
)

var systemPath = []string{"/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/usr/local/sbin"}

// programs says where NVIDIA's programs and libraries are.
type programs struct {
	control     string
	directories []string // of nvidia_path=; no user can write to any
}

func findPrograms(nvidiaPath []string) (p programs, err error) {
	if p.directories, err = trusted.Directories(nvidiaPath); err != nil {
		return p, err
	}
	if p.control, err = find("nvidia-cuda-mps-control", p.directories); err != nil {
		return p, err
	}
	_, err = find("nvidia-cuda-mps-server", p.directories)
	return p, err
}

func find(name string, directories []string) (string, error) {
	if path, err := trusted.Find(directories, name); path != "" {
		return path, err
	}
	for _, dir := range systemPath {
		if info, err := os.Stat(filepath.Join(dir, name)); err == nil && info.Mode()&0o111 != 0 {
			return filepath.Join(dir, name), nil
		}
	}
	return "", errors.New("cannot find " + name + ": install it, or add its directory to nvidia_path=")
}

// command runs a program as the user, in a session of its own, with nothing that the user has exported.
func (p programs) command(ctx context.Context, user User, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = "/"
	cmd.Env = []string{"PATH=" + strings.Join(slices.Concat(p.directories, systemPath), ":")}
	if len(p.directories) > 0 {
		cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+strings.Join(p.directories, ":"))
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true,
		Credential: &syscall.Credential{Uid: user.UID, Gid: user.GID, Groups: user.Groups},
	}
	return cmd
}

// startUnblocked keeps a child from inheriting the worker's blocked signals.
func startUnblocked(cmd *exec.Cmd) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var none, blocked unix.Sigset_t
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &none, &blocked); err != nil {
		return err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &blocked, nil) }()
	return cmd.Start()
}

// tell has the control program send one line to the daemon. It fails if dir is nil.
func (d Daemon) tell(ctx context.Context, line string, dir *directory, nvidiaPath []string) error {
	if dir == nil {
		return d.notOurs()
	}
	programs, err := findPrograms(nvidiaPath)
	if err != nil {
		return err
	}
	cmd := programs.command(ctx, d.User, programs.control)
	// By descriptor: under job_container/tmpfs, this process's /dev/shm is not the job's.
	cmd.ExtraFiles = []*os.File{dir.File}
	cmd.Env = append(cmd.Env, PipesVar+"=/proc/self/fd/3/"+pipesName)
	cmd.Stdin = strings.NewReader(line + "\n")
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	return cmd.Run()
}
