package caddis

import (
	"fmt"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"

	"caddis/internal/abi"
)

// reason returns an error's text, and where the author's code made it or called for it.
func reason(err error, failure *Failure) string {
	for _, frame := range frames(append(slices.Clip(failure.callers), notedFor(err)...)) {
		if isAuthors(frame) {
			return fmt.Sprintf("%v (at %s)", err, place(frame))
		}
	}
	return fmt.Sprintf("%v (from the handler at %s)", err, place(handlerFrame()))
}

// ReportPanic is for the build, which defers it in goroutines. It ends a call that panicked as a
// trap, since the instance may be spoilt.
func ReportPanic() {
	value := recover()
	if value == nil {
		return
	}
	var stack strings.Builder
	origin := ""
	for _, frame := range frames(callers(24)) {
		if origin == "" && isAuthors(frame) {
			origin = place(frame)
		}
		if !strings.HasPrefix(frame.File, "caddis@") && !strings.HasPrefix(frame.File, "runtime/") {
			fmt.Fprintf(&stack, "%s (%s)\n", frame.Function, place(frame))
		}
	}
	if origin == "" {
		origin = place(handlerFrame())
	}
	os.Stderr.WriteString(stack.String())
	// The host takes the place and the reason from this form.
	fmt.Fprintf(os.Stderr, "the handler panicked at %s:\n%v\n", origin, value)
	abi.Trap()
}

func frames(counters []uintptr) []runtime.Frame {
	var all []runtime.Frame
	for rest, more := runtime.CallersFrames(counters), len(counters) > 0; more; {
		var frame runtime.Frame
		frame, more = rest.Next()
		all = append(all, frame)
	}
	return all
}

func place(frame runtime.Frame) string { return fmt.Sprintf("%s:%d", frame.File, frame.Line) }

func handlerFrame() runtime.Frame {
	if registered.function == nil {
		return runtime.Frame{File: "main", Line: 1}
	}
	function := runtime.FuncForPC(reflect.ValueOf(registered.function).Pointer())
	file, line := function.FileLine(function.Entry())
	return runtime.Frame{File: file, Line: line}
}

// isAuthors reports whether a frame is in the handler's own module. Under -trimpath a file's path
// begins with that of its module, and has a version unless that is the main one.
func isAuthors(frame runtime.Frame) bool {
	root, _, _ := strings.Cut(handlerFrame().File, "/")
	isInModule := strings.HasPrefix(frame.File, root+"/") && !strings.Contains(frame.File, "@")
	return isInModule || strings.HasPrefix(frame.Function, "main.")
}
