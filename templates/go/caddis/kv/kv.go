// Package kv reaches the JetStream key-value buckets that the pipeline is allowed. Writes take
// effect at once, even if the handler then fails, and one that ends as unavailable may have happened.
package kv

import (
	"bytes"
	"errors"
	"fmt"

	"caddis"
	"caddis/internal/calls"
	"caddis/internal/codec"
	"caddis/internal/host"
)

// MaxModifyTries is how often [Modify] tries while other writers get in first.
const MaxModifyTries = 64

// ErrConflict is in the chain of a write that found the key, or another revision of it.
var ErrConflict = errors.New("another write came first")

// ErrDelete is what the function given to [Modify] returns to leave the key absent.
var ErrDelete = errors.New("delete the key")

// A Bucket is named as in the config. Its writes return the key's new revision.
type Bucket string

// An Entry is a key's value.
type Entry struct {
	Value    []byte
	Revision uint64
}

// Get returns a key's entry, or nil if it is absent.
func (b Bucket) Get(key string) (*Entry, error) {
	entry, err := host.Get().KVGet(string(b), key)
	return (*Entry)(entry), b.failure(key, err)
}

// Put writes whatever was there.
func (b Bucket) Put(key string, value []byte) (uint64, error) {
	revision, err := host.Get().KVPut(string(b), key, value)
	return revision, b.failure(key, err)
}

// Create writes only if the key is absent or deleted.
func (b Bucket) Create(key string, value []byte) (uint64, error) {
	revision, err := host.Get().KVCreate(string(b), key, value)
	return revision, b.failure(key, err)
}

// Update writes only if the key is still at a revision.
func (b Bucket) Update(key string, value []byte, revision uint64) (uint64, error) {
	revision, err := host.Get().KVUpdate(string(b), key, value, revision)
	return revision, b.failure(key, err)
}

// Delete deletes whatever was there.
func (b Bucket) Delete(key string) error {
	return b.failure(key, host.Get().KVDelete(string(b), key, nil))
}

// DeleteAt deletes only if the key is still at a revision.
func (b Bucket) DeleteAt(key string, revision uint64) error {
	return b.failure(key, host.Get().KVDelete(string(b), key, &revision))
}

// GetJSON parses a key's value into a pointer, and returns false if the key is absent.
func (b Bucket) GetJSON(key string, into any) (found bool, err error) {
	entry, err := b.getJSON(key, into)
	return entry != nil, err
}

// PutJSON is Put with a value as JSON.
func (b Bucket) PutJSON(key string, value any) (uint64, error) {
	encoded, err := calls.JSON(value)
	if err != nil {
		return 0, err
	}
	return b.Put(key, encoded)
}

// Modify changes a JSON value by compare-and-set, and returns the new one. For an absent key,
// change gets the zero value. It runs again whenever another writer got in first.
func Modify[T any](bucket Bucket, key string, change func(value *T) error) (T, error) {
	for tries := 1; ; tries++ {
		var value T
		old, err := bucket.getJSON(key, &value)
		if err == nil {
			err = change(&value)
		}
		switch {
		case err == nil:
			err = bucket.swap(key, old, &value)
		case !errors.Is(err, ErrDelete):
			return value, err
		case old == nil:
			return *new(T), nil
		default:
			value, err = *new(T), bucket.DeleteAt(key, old.Revision)
		}
		if !errors.Is(err, ErrConflict) || tries == MaxModifyTries {
			return value, err
		}
	}
}

func (b Bucket) swap(key string, old *Entry, value any) error {
	encoded, err := calls.JSON(value)
	switch {
	case err != nil:
	case old == nil:
		_, err = b.Create(key, encoded)
	case !bytes.Equal(encoded, old.Value):
		_, err = b.Update(key, encoded, old.Revision)
	}
	return err
}

func (b Bucket) getJSON(key string, into any) (*Entry, error) {
	entry, err := b.Get(key)
	if entry == nil {
		return nil, err
	}
	if err := codec.Decode(entry.Value, into); err != nil {
		return nil, caddis.Retry("kv-invalid", "%s: not the expected JSON: %w", b.about(key), err)
	}
	return entry, nil
}

func (b Bucket) about(key string) string { return fmt.Sprintf("key %q in bucket %q", key, string(b)) }

func (b Bucket) failure(key string, err *host.Error) error {
	switch {
	case err == nil:
		return nil
	case err.Kind == host.Conflict:
		return caddis.Retry("kv-conflict", "%s: %w", b.about(key), ErrConflict)
	default:
		return calls.Failure("kv", b.about(key), err)
	}
}
