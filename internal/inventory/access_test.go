package inventory

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

func TestOnlyAWholeAndClearAnswerIsBelieved(t *testing.T) {
	files := Files{Devices: []int{0, 5}, Others: []string{"/dev/kfd"}}
	ended := Access{Err: errors.New("the task has ended")}
	for name, c := range map[string]struct {
		answer Answer
		want   Access
	}{
		"one of two":       {Answer{unix.EPERM, nil, unix.EPERM}, Access{Usable: []int{5}, Denied: []int{0}}},
		"another vendor's": {Answer{unix.EPERM, unix.EPERM, nil}, Access{Denied: []int{0, 5}, OtherVendor: true}},
		"a file has gone":  {Answer{nil, unix.ENOENT, nil}, Access{Err: fmt.Errorf("/dev/nvidia5: %w", unix.ENOENT)}},
		"not the cgroup":   {Answer{unix.EACCES, nil, nil}, Access{Err: fmt.Errorf("/dev/nvidia0: %w", unix.EACCES)}},
		"no answer":        {nil, ended},
		"too short":        {Answer{nil, nil}, ended},
		"too long":         {Answer{nil, nil, nil, nil}, ended},
	} {
		assert.Equal(t, c.want, files.Access(c.answer), name)
	}
}
