package caddis

import (
	"encoding/hex"
	"time"
	"unicode/utf8"

	"caddis/internal/codec"
	"caddis/internal/host"
)

// A Header is a Name and a Value.
type Header = host.Header

// Headers is a list of them. Get(name) returns the first value of a name in any case, and
// Add(name, value) appends one.
type Headers = host.Headers

// A Message is an input.
type Message struct {
	// ID is the same in every retry and replay: use it as an idempotency key.
	ID      string
	Subject string
	Headers Headers
	Payload []byte
	// Position is nil for a core NATS message.
	Position *Position
	// ReplyTo is set only for a core NATS request. An output with this subject answers it.
	ReplyTo string
	// Attempt counts from 1, and starts again after a replay.
	Attempt int
	// Replays is how often the message has come back from the dead-letter queue.
	Replays int
}

// A Position is where JetStream keeps a message.
type Position struct {
	Stream   string
	Sequence uint64
	StoredAt time.Time
}

// JSON parses the payload into a pointer. Its error rejects the message, with the code
// "invalid-json". A number in an `any` is a json.Number.
func (m Message) JSON(into any) error {
	if err := codec.Decode(m.Payload, into); err != nil {
		return Reject("invalid-json", "the payload is not the expected JSON: %w", err)
	}
	return nil
}

// An Output is a message to publish before the input is acknowledged.
type Output struct {
	Subject string
	Headers Headers
	Payload []byte
	// Outputs that share a subject and a DedupeID are stored once within the stream's duplicate
	// window. If it is empty, it derives from the input.
	DedupeID string
}

// dedupeText keeps apart the ids that differ only in bytes which are not UTF-8.
func (o Output) dedupeText() string {
	if utf8.ValidString(o.DedupeID) {
		return o.DedupeID
	}
	return "\uFFFD" + hex.EncodeToString([]byte(o.DedupeID))
}

// JSON returns an output of compact JSON.
func JSON(subject string, value any) (Output, error) {
	payload, err := codec.Encode(value)
	if err != nil {
		return Output{}, Retry("json-encode", "cannot write JSON: %w", err)
	}
	return Output{Subject: subject, Payload: payload}, nil
}
