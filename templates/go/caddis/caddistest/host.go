// Package caddistest has an in-memory host, so that a handler's unit tests run under plain `go test`.
// It leaves limits and grants to `caddis test`.
package caddistest

import (
	"fmt"
	"maps"
	"net/url"
	"slices"
	"testing"
	"time"

	"caddis"
	"caddis/http"
	"caddis/internal/host"
	"caddis/requests"
)

// A Host is arranged and inspected through its fields. Every bucket exists and starts empty: fill
// and read it through kv.Bucket.
type Host struct {
	Config map[string]string
	// Logs has lines such as "info: text".
	Logs []string
	// Now is the time from which caddis.After counts, unless it is zero.
	Now time.Time

	// State has each order key's value.
	State map[string][]byte
	// Timers has those that wait, the soonest first. They never fire by themselves.
	Timers    []Timer
	Cancelled []string

	// Each HTTP request takes the first of Responses, and each NATS request the first of Replies.
	Responses    []http.Response
	HTTPRequests []http.Request
	Replies      []requests.Reply
	Requests     []Request

	// Each statement takes the first of Answers that fits it. With none, it returns no rows and
	// changes one. The fake runs no SQL.
	Answers []Answer
	// Statements has those that succeeded.
	Statements []Statement

	// Faults makes every call of an interface fail. Its keys are "kv", "http", "state", "timers",
	// "sql" and "requests".
	Faults map[string]Fault

	t testing.TB
	// Order keys by message id.
	keys map[string]string
}

// A Fault is a way in which the host refuses a call.
type Fault string

// State and timers are never unavailable on a real host.
const (
	Denied      Fault = host.Denied
	Unavailable Fault = host.Unavailable
)

// A Timer waits under an order key. A reminder's output has no subject.
type Timer struct {
	Key string
	caddis.Timer
	Output caddis.Output
}

// A Request was sent to a NATS service.
type Request struct {
	Subject string
	Headers caddis.Headers
	Payload []byte
}

// An Answer is for one statement whose text has Part in it.
type Answer struct {
	Part    string
	Columns []string
	// Rows holds values as a statement's arguments would.
	Rows [][]any
	// Affected is the count of changed rows, if there are no Rows.
	Affected int64
	// SQLState makes it a refusal, such as "23505" for a unique violation.
	SQLState string
}

// A Statement has its Args as the host would receive them, with the types of sql.Row.
type Statement struct {
	Database, Text string
	Args           []any
}

// New installs an empty host until the test ends. There is one host at a time, so the test cannot
// be parallel.
func New(t testing.TB) *Host {
	// This makes t.Parallel fail, with a reason.
	t.Setenv("CADDISTEST", "1")
	fake := &Host{
		Config: map[string]string{},
		State:  map[string][]byte{},
		Faults: map[string]Fault{},
		t:      t,
		keys:   map[string]string{},
	}
	before := host.Installed
	host.Installed = &calls{fake: fake, slots: map[slot]host.Entry{}, revisions: map[string]uint64{}}
	t.Cleanup(func() { host.Installed = before })
	return fake
}

// Message returns a first attempt with a new ID, under the order key "".
func (h *Host) Message(subject, payload string) caddis.Message {
	return h.KeyedMessage("", subject, payload)
}

// KeyedMessage returns a first attempt with a new ID, under an order key.
func (h *Host) KeyedMessage(key, subject, payload string) caddis.Message {
	id := fmt.Sprintf("%032x", len(h.keys)+1)
	h.keys[id] = key
	return caddis.Message{ID: id, Subject: subject, Payload: []byte(payload), Attempt: 1}
}

// Deliver calls a handler as the host does: a failure undoes its state, timers and statements.
func (h *Host) Deliver(handler caddis.Handler, message caddis.Message) ([]caddis.Output, error) {
	state, timers := maps.Clone(h.State), slices.Clone(h.Timers)
	cancelled, statements := h.Cancelled, h.Statements
	outputs, err := handler(message)
	if caddis.AsFailure(err) != nil {
		h.State, h.Timers, h.Cancelled, h.Statements = state, timers, cancelled, statements
		return nil, err
	}
	return outputs, nil
}

// NextReminder takes the soonest reminder from Timers, as the message that the handler would get.
// The test fails if none waits.
func (h *Host) NextReminder() caddis.Message {
	h.t.Helper()
	index := slices.IndexFunc(h.Timers, func(timer Timer) bool { return timer.Output.Subject == "" })
	if index < 0 {
		h.t.Fatal("no reminder waits")
	}
	timer := h.Timers[index]
	h.Timers = slices.Delete(h.Timers, index, index+1)
	message := h.KeyedMessage(timer.Key, "", string(timer.Output.Payload))
	message.Headers = slices.Clone(timer.Output.Headers)
	message.Headers.Add(host.KeyHeader, url.PathEscape(timer.Key))
	message.Headers.Add(host.DueHeader, timer.Due.UTC().Format(time.RFC3339Nano))
	if timer.Name != "" {
		message.Headers.Add(host.NameHeader, url.PathEscape(timer.Name))
	}
	return message
}

func (h *Host) fault(area string) *host.Error {
	fault, ok := h.Faults[area]
	if !ok {
		return nil
	}
	return &host.Error{Kind: string(fault), Detail: "the test has set a fault"}
}
