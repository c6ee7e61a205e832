// Package caddis has what every handler needs: messages, outputs, failures, state and timers.
//
// A handler is a main package that registers one function:
//
//	func init() { caddis.Handle(handle) }
package caddis

import (
	"fmt"
	"slices"
	"strings"
)

// A Handler returns the outputs to publish before its message is acknowledged. With an error, none
// is published, and the first [Failure] in the error's chain decides the outcome. Any other error
// is a retry.
type Handler func(Message) ([]Output, error)

// A BatchHandler returns one result for each message, in the same order. Its own error is that of
// every message, unless it is the SDK's about one message or key: then the host halves the batch.
type BatchHandler func([]Message) ([]Result, error)

// A Result is how one message of a batch ended.
type Result struct {
	Outputs []Output
	Err     error
}

var registered struct {
	run func([]Message) []Result
	// The author's own function.
	function any
}

// Handle registers the handler. Call it or [HandleBatch] once, in init.
func Handle(handler Handler) {
	register(handler, func(messages []Message) []Result {
		results := make([]Result, len(messages))
		for index, message := range messages {
			outputs, err := handler(message)
			// The next call may reuse the handler's buffers.
			if index < len(messages)-1 {
				outputs = clone(outputs)
			}
			results[index] = Result{outputs, err}
		}
		return results
	})
}

// HandleBatch registers a handler that takes several messages at once. Without the pipeline's
// setting `batch`, each batch has one.
func HandleBatch(handler BatchHandler) {
	register(handler, func(messages []Message) []Result {
		results, err := handler(messages)
		if failure := AsFailure(err); failure != nil {
			if len(messages) > 1 && isAboutOne(failure.Code) {
				// With too few results, the host halves the batch.
				return nil
			}
			return slices.Repeat([]Result{{Err: err}}, len(messages))
		}
		if len(results) != len(messages) {
			panic(fmt.Sprintf("the handler returned %d results for a batch of %d", len(results), len(messages)))
		}
		return results
	})
}

func clone(outputs []Output) []Output {
	copies := slices.Clone(outputs)
	for index, output := range outputs {
		copies[index].Headers = slices.Clone(output.Headers)
		copies[index].Payload = slices.Clone(output.Payload)
	}
	return copies
}

// isAboutOne reports whether a code is the SDK's for a fault in one message, or in one key.
func isAboutOne(code string) bool {
	starts := []string{"state-", "timers-", "invalid-json", "json-encode", "kv-invalid", "kv-conflict"}
	return slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(code, start) })
}

func register(function any, run func([]Message) []Result) {
	if registered.run != nil {
		panic("a handler is registered already")
	}
	registered.run, registered.function = run, function
}
