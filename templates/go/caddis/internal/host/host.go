// Package host has the calls that a host answers. A component has the real one, and a test a fake.
package host

import (
	"strings"
	"time"
)

// A Header is one name and value.
type Header struct{ Name, Value string }

// Headers keep their order, and may repeat a name.
type Headers []Header

// Get returns the first value of this name, in any case, or "" if there is none.
func (h Headers) Get(name string) string {
	for _, header := range h {
		if strings.EqualFold(header.Name, name) {
			return header.Value
		}
	}
	return ""
}

// Add appends a header.
func (h *Headers) Add(name, value string) { *h = append(*h, Header{name, value}) }

// These have the fields of the public types, which convert to and from them.
type (
	Output struct {
		Subject  string
		Headers  Headers
		Payload  []byte
		DedupeID string
	}
	Entry struct {
		Value    []byte
		Revision uint64
	}
	Request struct {
		Method, URL string
		Headers     Headers
		Body        []byte
	}
	Response struct {
		Status  int
		Headers Headers
		Body    []byte
	}
	Reply struct {
		Headers Headers
		Payload []byte
	}
)

// Rows hold nil, bool, int64, float64, string and []byte, as parameters do.
type Rows struct {
	Columns  []string
	Values   [][]any
	Affected int64
}

// The kinds of Error, as the contract names them.
const (
	Denied      = "denied"
	Conflict    = "conflict"
	Invalid     = "invalid"
	Refused     = "refused"
	Unavailable = "unavailable"
	Other       = "other"
)

// An Error is a call's refusal. Only the kind Refused has an SQLState.
type Error struct{ Kind, Detail, SQLState string }

// The headers of a reminder.
const (
	KeyHeader  = "Caddis-Key"
	NameHeader = "Caddis-Timer-Name"
	DueHeader  = "Caddis-Due-At"
)

// Calls follows the contract. A nil value, an empty name and a nil revision stand for its `none`.
type Calls interface {
	Now() time.Time
	Log(level uint32, text string)
	Config(key string) (string, bool)
	KVGet(bucket, key string) (*Entry, *Error)
	KVPut(bucket, key string, value []byte) (uint64, *Error)
	KVCreate(bucket, key string, value []byte) (uint64, *Error)
	KVUpdate(bucket, key string, value []byte, revision uint64) (uint64, *Error)
	KVDelete(bucket, key string, revision *uint64) *Error
	HTTP(request Request) (Response, *Error)
	State(id string) ([]byte, *Error)
	SetState(id string, value []byte) *Error
	SetTimer(id string, output Output, dueMs uint64, name string) *Error
	CancelTimer(id, name string) *Error
	Query(database, statement string, parameters []any) (Rows, *Error)
	Request(subject string, headers Headers, payload []byte) (Reply, *Error)
}

// Installed is nil in a native program, outside a test.
var Installed Calls

// Get returns the installed host.
func Get() Calls {
	if Installed == nil {
		panic("there is no host outside Caddis: begin the test with caddistest.New(t)")
	}
	return Installed
}
