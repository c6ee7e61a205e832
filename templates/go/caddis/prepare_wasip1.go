package caddis

import "caddis/internal/codec"

// Prepare is for the build. It has encoding/json study a type, and calls none of the type's methods.
func Prepare[T any]() error {
	_, err := codec.Encode((*T)(nil))
	return err
}
