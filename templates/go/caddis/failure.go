package caddis

import (
	"errors"
	"fmt"
	"runtime"
	"time"
)

// An Outcome is what the host does with a message that has failed.
type Outcome uint8

// The outcomes, in the contract's order.
const (
	OutcomeRetry Outcome = iota
	OutcomeUnavailable
	OutcomeReject
)

// A Failure is an error with an outcome. It keeps that meaning when it is wrapped with %w.
type Failure struct {
	Outcome Outcome
	// Code is a short, stable label to group dead letters by. It may be empty.
	Code string
	// RetryAfter replaces the next delay, up to the pipeline's `max_delay`, unless it is zero.
	// [Failure.After] can also ask for no delay.
	RetryAfter time.Duration
	// Err is the reason.
	Err error

	callers  []uintptr
	hasDelay bool
}

// Retry says that the message may succeed later: the host spends an attempt and backs off. The
// reason is formatted as by [fmt.Errorf].
func Retry(code, format string, args ...any) *Failure {
	return fail(OutcomeRetry, code, fmt.Errorf(format, args...))
}

// Unavailable says that something the handler needs is down: the host waits, and spends no attempt.
func Unavailable(code, format string, args ...any) *Failure {
	return fail(OutcomeUnavailable, code, fmt.Errorf(format, args...))
}

// Reject says that the message can never succeed: the host dead-letters it now.
func Reject(code, format string, args ...any) *Failure {
	return fail(OutcomeReject, code, fmt.Errorf(format, args...))
}

func fail(outcome Outcome, code string, reason error) *Failure {
	return &Failure{Outcome: outcome, Code: code, Err: reason, callers: callers(16)}
}

// AsFailure returns what an error means to the host, or nil for nil and for a nil *Failure.
func AsFailure(err error) *Failure {
	if err == nil {
		return nil
	}
	var failure *Failure
	if own, ok := err.(*Failure); ok {
		return own
	}
	if errors.As(err, &failure) && failure != nil {
		return failure
	}
	return &Failure{Err: err}
}

// After returns a copy with this RetryAfter.
func (f Failure) After(delay time.Duration) *Failure {
	f.RetryAfter, f.hasDelay = delay, true
	return &f
}

func (f *Failure) Error() string { return fmt.Sprint(f.Err) }

func (f *Failure) Unwrap() error { return f.Err }

func callers(most int) []uintptr {
	counters := make([]uintptr, most)
	return counters[:runtime.Callers(2, counters)]
}
