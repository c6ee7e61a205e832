// Package codec reads and writes JSON as the libraries of the other languages do.
package codec

import (
	"bytes"
	"encoding/json"
	"errors"
	"unicode/utf8"
)

// Decode skips a byte-order mark. A number in an `any` is a json.Number, which keeps its digits.
func Decode(data []byte, into any) error {
	data = bytes.TrimPrefix(data, []byte("\uFEFF"))
	if !utf8.Valid(data) {
		return errors.New("invalid UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(into); err != nil {
		// The fault is the code's, so it must not reject every message.
		if _, isNoPointer := err.(*json.InvalidUnmarshalError); isNoPointer {
			panic(err)
		}
		return err
	}
	if len(bytes.TrimLeft(data[decoder.InputOffset():], " \t\r\n")) > 0 {
		return errors.New("more follows the value")
	}
	return nil
}

// Encode writes compact JSON, and leaves <, > and & as they are.
func Encode(value any) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	return bytes.TrimSuffix(text.Bytes(), []byte("\n")), nil
}
