package worker

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// socket leads to a hook, whose side is in spank/channel.c. A message is one line.
type socket int

func socketOf(out io.Writer) socket {
	file, ok := out.(*os.File)
	if !ok {
		return -1
	}
	return socket(file.Fd())
}

func (s socket) send(line string, fds ...int) error {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	for {
		if err := unix.Sendmsg(int(s), []byte(line), rights, nil, unix.MSG_NOSIGNAL); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (s socket) Write(line []byte) (int, error) { return len(line), s.send(string(line)) }

// receive returns the next line and the socket that came with it, or "" at the end.
func (s socket) receive() (line string, from socket) {
	// The first call waits, and tells the size.
	size, err := 0, error(unix.EINTR)
	for errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNRESET) {
		size, _, err = unix.Recvfrom(int(s), nil, unix.MSG_PEEK|unix.MSG_TRUNC)
	}
	if err != nil || size == 0 {
		return "", -1
	}
	text, control := make([]byte, size), make([]byte, unix.CmsgSpace(4))
	n, controlSize := 0, 0
	for err = unix.EINTR; errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNRESET); {
		n, controlSize, _, _, err = unix.Recvmsg(int(s), text, control, unix.MSG_CMSG_CLOEXEC)
	}
	if err != nil {
		return "", -1
	}
	from = -1
	if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) == 1 {
		if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 1 {
			from = socket(fds[0])
		}
	}
	return string(text[:n]), from
}

func (s socket) close() { _ = unix.Close(int(s)) }
