package caddis

import (
	"net/url"
	"time"
	"unicode/utf8"

	"caddis/internal/host"
)

// A Timer says when an output or a reminder is due. The pipeline needs the setting `timers`.
type Timer struct {
	Due time.Time
	// A timer with a Name replaces the key's timer of that name, and can be cancelled.
	Name string
}

// At returns a timer for a time, which may have passed.
func At(due time.Time) Timer { return Timer{Due: due} }

// After returns a timer that counts from now.
func After(delay time.Duration) Timer { return At(host.Get().Now().Add(delay)) }

// Named returns a copy with this Name.
func (t Timer) Named(name string) Timer { return Timer{t.Due, name} }

// A Reminder is a timer that has come back.
type Reminder struct {
	// Key is the order key of the message that set it.
	Key string
	Timer
}

// Schedule publishes an output later, if the message succeeds.
func (m Message) Schedule(timer Timer, output Output) error {
	if !utf8.ValidString(timer.Name) {
		return timerFailure(notText)
	}
	output.DedupeID = output.dedupeText()
	// Rounded up, so that it is never early.
	due := max(timer.Due.Add(time.Millisecond-1).UnixMilli(), 0)
	return timerFailure(host.Get().SetTimer(m.ID, host.Output(output), uint64(due), timer.Name))
}

// Remind has this pipeline called later with a payload, under the message's order key.
func (m Message) Remind(timer Timer, payload []byte) error {
	return m.Schedule(timer, Output{Payload: payload})
}

// CancelTimer cancels the key's timer of this name, if there is one.
func (m Message) CancelTimer(name string) error {
	if !utf8.ValidString(name) {
		return timerFailure(notText)
	}
	return timerFailure(host.Get().CancelTimer(m.ID, name))
}

// Reminder reports whether the message is a reminder, and which.
func (m Message) Reminder() (Reminder, bool) {
	// Any publisher can set the headers, but none can leave the subject empty.
	if m.Subject != "" {
		return Reminder{}, false
	}
	due, err := time.Parse(time.RFC3339, m.Headers.Get(host.DueHeader))
	// The host has escaped these itself.
	key, _ := url.PathUnescape(m.Headers.Get(host.KeyHeader))
	name, _ := url.PathUnescape(m.Headers.Get(host.NameHeader))
	return Reminder{key, Timer{due, name}}, err == nil
}

// With its bad bytes replaced, such a name might be that of another timer.
var notText = &host.Error{Kind: host.Invalid, Detail: "its name is not UTF-8"}

func timerFailure(err *host.Error) error {
	if err == nil {
		return nil
	}
	return Retry("timers-"+err.Kind, "a timer: %s", err.Detail)
}
