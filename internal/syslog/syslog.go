// Package syslog writes lines to the system's log. Unlike log/syslog it never
// waits, and it keeps package net out of every srun.
package syslog

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Send writes one line to the log of the host whose "/" is at root.
func Send(root, line string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	const daemonNotice = 3<<3 | 5
	message := fmt.Sprintf("<%d>gpu_cmode: %s", daemonNotice, line)
	return unix.Sendto(fd, []byte(message), unix.MSG_DONTWAIT, &unix.SockaddrUnix{Name: root + "/dev/log"})
}
