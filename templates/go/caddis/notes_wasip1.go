package caddis

import (
	"reflect"
	"runtime"
	"sync"
)

// The build puts calls to this file's functions into the author's code: see internal/lines.

const (
	maxNotes = 20_000
	// A chain of errors may be a loop.
	maxLinks = 100
)

// notes has the place at which each of this call's errors was first seen.
var notes struct {
	sync.Mutex
	places map[any]uintptr
}

// Note is for the build. It notes its caller's line, unless the error has one.
func Note(err error) error { return note(err, false) }

// NoteAgain is for the build. It replaces the line of an error that many lines return.
func NoteAgain(err error) error { return note(err, true) }

// Note2 is Note for a call with two results.
func Note2[A any](a A, err error) (A, error) { return a, note(err, false) }

// Note3 is Note for a call with three results.
func Note3[A, B any](a A, b B, err error) (A, B, error) { return a, b, note(err, false) }

func note(err error, replaces bool) error {
	if err != nil {
		keep(keyOf(err), replaces)
	}
	return err
}

func keep(key any, replaces bool) {
	notes.Lock()
	defer notes.Unlock()
	if _, isNoted := notes.places[key]; isNoted && !replaces {
		return
	}
	// The latest errors are the likeliest to be returned.
	if notes.places == nil || len(notes.places) >= maxNotes {
		notes.places = map[any]uintptr{}
	}
	var caller [1]uintptr
	runtime.Callers(4, caller[:])
	notes.places[key] = caller[0]
}

// keyOf is an error's type, if a map would panic on its value.
func keyOf(err error) any {
	if reflect.ValueOf(err).Comparable() {
		return err
	}
	return reflect.TypeOf(err)
}

// notedFor returns the place of the innermost error in a chain that has one.
func notedFor(err error) (places []uintptr) {
	for links := 0; err != nil && links < maxLinks; links++ {
		notes.Lock()
		if place, isNoted := notes.places[keyOf(err)]; isNoted {
			places = []uintptr{place}
		}
		notes.Unlock()
		err = unwrap(err)
	}
	return places
}

// unwrap follows the first of joined errors.
func unwrap(err error) error {
	switch wrapper := err.(type) {
	case interface{ Unwrap() error }:
		return wrapper.Unwrap()
	case interface{ Unwrap() []error }:
		if joined := wrapper.Unwrap(); len(joined) > 0 {
			return joined[0]
		}
	}
	return nil
}

func forgetNotes() {
	notes.Lock()
	defer notes.Unlock()
	notes.places = nil
}
