// Package caddis has what every handler needs: messages, outputs, failures, state and timers.
//
// A handler is a main package that registers one function:
//
//	func init() { caddis.Handle(handle) }
package caddis

import (
	"fmt"
	"slices"
)

// A Handler returns the outputs to publish before its message is acknowledged. With an error, none
// is published, and the first [Failure] in the error's chain decides the outcome. Any other error
// is a retry.
type Handler func(Message) ([]Output, error)

// A BatchHandler returns one result for each message, in the same order. Its own error is that of
// every message.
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
			results[index].Outputs, results[index].Err = handler(message)
		}
		return results
	})
}

// HandleBatch registers a handler that takes several messages at once. Without the pipeline's
// setting `batch`, each batch has one.
func HandleBatch(handler BatchHandler) {
	register(handler, func(messages []Message) []Result {
		results, err := handler(messages)
		if AsFailure(err) != nil {
			return slices.Repeat([]Result{{Err: err}}, len(messages))
		}
		if len(results) != len(messages) {
			panic(fmt.Sprintf("the handler returned %d results for a batch of %d", len(results), len(messages)))
		}
		return results
	})
}

func register(function any, run func([]Message) []Result) {
	if registered.run != nil {
		panic("a handler is registered already")
	}
	registered.run, registered.function = run, function
}
