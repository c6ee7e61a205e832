package caddis

import (
	"caddis/internal/codec"
	"caddis/internal/host"
)

// State parses the value of the message's order key into a pointer. If the key has none, it leaves
// the pointer's target alone and returns false. The pipeline needs the setting `state`.
func (m Message) State(into any) (found bool, err error) {
	value, err := m.StateBytes()
	if value == nil {
		return false, err
	}
	if err := codec.Decode(value, into); err != nil {
		return false, Retry("state-invalid", "the key's state: not the expected JSON: %w", err)
	}
	return true, nil
}

// SetState replaces the key's value with JSON. That counts only if the message succeeds.
func (m Message) SetState(value any) error {
	encoded, err := JSON("", value)
	if err != nil {
		return err
	}
	return m.SetStateBytes(encoded.Payload)
}

// StateBytes returns the key's value as it is stored, or nil if it has none.
func (m Message) StateBytes() ([]byte, error) {
	value, err := host.Get().State(m.ID)
	return value, stateFailure(err)
}

// SetStateBytes replaces the key's value. Nil stands for no bytes, which are a value too.
func (m Message) SetStateBytes(value []byte) error {
	if value == nil {
		value = []byte{}
	}
	return stateFailure(host.Get().SetState(m.ID, value))
}

// ClearState removes the key's value. Its timers stay.
func (m Message) ClearState() error { return stateFailure(host.Get().SetState(m.ID, nil)) }

func stateFailure(err *host.Error) error {
	if err == nil {
		return nil
	}
	return Retry("state-"+err.Kind, "the key's state: %s", err.Detail)
}
