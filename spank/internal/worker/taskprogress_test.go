package worker

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWorkerJudgesAndLeavesByWhatItKnowsOfTheTasks(t *testing.T) {
	for name, c := range map[string]struct {
		named, asked, ended []int
		placed              bool
		complete, allGone   bool
	}{
		"a hook that names no process":    {asked: []int{0, 1}, placed: true, complete: true},
		"a slow launch":                   {named: []int{0, 1}},
		"a slow launch that lost a task":  {named: []int{0, 1}, ended: []int{0}},
		"a task that has yet to ask":      {named: []int{0, 1}, asked: []int{0}, placed: true},
		"a task that died before it asks": {named: []int{0, 1}, asked: []int{0}, ended: []int{1}, placed: true, complete: true},
		"tasks that ask before placement": {asked: []int{0, 1}},
		"a launch that failed":            {named: []int{0, 0}, ended: []int{0}, allGone: true},
		"tasks that ran":                  {named: []int{0, 1}, asked: []int{0, 1}, ended: []int{1, 0}, placed: true, complete: true, allGone: true},
	} {
		r := newTaskProgress(2)
		r.placed = c.placed
		for _, task := range c.named {
			r.name(task)
		}
		for _, task := range c.asked {
			r.heard[task] = true
		}
		for _, task := range c.ended {
			r.processEnded(task)
		}
		assert.Equal(t, []bool{c.complete, c.allGone}, []bool{r.complete(), r.allGone()}, name)
	}
}
