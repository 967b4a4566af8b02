// Package crash lets a process say why it has panicked. The worker has no standard error, and
// Go can recover only in the goroutine that panics, so every goroutine starts here.
package crash

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
)

const (
	maxValue  = 200 // characters
	maxFrames = 12
)

var reporter atomic.Pointer[func(line string)]

// ReportTo names the function that gets a panic's lines. Without one, a panic takes its usual course.
func ReportTo(report func(line string)) { reporter.Store(&report) }

// Go is the go statement, with Guard.
func Go(work func()) {
	go func() {
		defer Guard()
		work()
	}()
}

// Guard reports a panic and ends the process. It must be deferred.
func Guard() {
	report := reporter.Load()
	if report == nil {
		return
	}
	value := recover()
	if value == nil {
		return
	}
	(*report)(fmt.Sprintf("panic: %.*s", maxValue, fmt.Sprint(value)))
	const skipped = 3 // Callers, Guard and the runtime's panic
	callers := make([]uintptr, maxFrames)
	frames := runtime.CallersFrames(callers[:runtime.Callers(skipped, callers)])
	for frame, _ := frames.Next(); frame.PC != 0; frame, _ = frames.Next() {
		(*report)(fmt.Sprintf("panic: in %s, %s:%d", frame.Function, filepath.Base(frame.File), frame.Line))
	}
	os.Exit(2)
}
