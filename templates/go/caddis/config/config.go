// Package config reads the pipeline's `config` table.
package config

import (
	"caddis"
	"caddis/internal/host"
)

// Lookup returns a value, and whether it is set.
func Lookup(key string) (string, bool) { return host.Get().Config(key) }

// Get returns a value, or the fallback if it is not set.
func Get(key, fallback string) string {
	if value, ok := Lookup(key); ok {
		return value
	}
	return fallback
}

// Require returns a value. An unset key is a retry with the code "config-missing".
func Require(key string) (string, error) {
	if value, ok := Lookup(key); ok {
		return value, nil
	}
	return "", caddis.Retry("config-missing", "`%s` is not set in the pipeline's config", key)
}

// Parse returns a value through a function such as strconv.Atoi, or the fallback if it is not set.
// The function's error is a retry with the code "config-invalid".
func Parse[T any](key string, parse func(string) (T, error), fallback T) (T, error) {
	text, ok := Lookup(key)
	if !ok {
		return fallback, nil
	}
	value, err := parse(text)
	if err != nil {
		return value, caddis.Retry("config-invalid", "`%s` in the pipeline's config: %w", key, err)
	}
	return value, nil
}
