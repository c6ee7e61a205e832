package sql

import (
	"encoding"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"time"

	"caddis/internal/codec"
	"caddis/internal/values"
)

// scanner is database/sql's Scanner.
type scanner interface{ Scan(value any) error }

func scan(value, into any) error {
	if marked, ok := into.(JSON); ok {
		if value == nil {
			value = "null"
		}
		return decode(values.AsText(value), marked.V)
	}
	pointer := reflect.ValueOf(into)
	if pointer.Kind() != reflect.Pointer || pointer.IsNil() {
		return fmt.Errorf("%T is not a pointer to a variable", into)
	}
	if own, ok := into.(scanner); ok {
		return scanOwn(value, own)
	}
	target := pointer.Elem()
	if value == nil {
		if !values.CanBeNil(target) {
			return fmt.Errorf("it is null, which %s cannot hold", target.Type())
		}
		target.SetZero()
		return nil
	}
	if reflect.TypeOf(value).AssignableTo(target.Type()) && target.Type() != reflect.TypeFor[json.RawMessage]() {
		target.Set(reflect.ValueOf(value))
		return nil
	}
	if target.Kind() == reflect.Pointer {
		target.Set(reflect.New(target.Type().Elem()))
		return scan(value, target.Interface())
	}
	if bytes, ok := value.([]byte); ok {
		value = string(bytes)
	}
	return parse(values.AsText(value), into, target)
}

// scanOwn offers text also as a time and as bytes, since a Scanner expects what its usual driver gives.
func scanOwn(value any, own scanner) error {
	err := own.Scan(value)
	text, isText := value.(string)
	if err == nil || !isText {
		return err
	}
	if moment, notTime := parseTime(text); notTime == nil && own.Scan(moment) == nil {
		return nil
	}
	if own.Scan([]byte(text)) == nil {
		return nil
	}
	return err
}

// decode first empties the target, which may hold an earlier row.
func decode(text string, into any) error {
	if pointer := reflect.ValueOf(into); pointer.Kind() == reflect.Pointer && !pointer.IsNil() {
		pointer.Elem().SetZero()
	}
	return codec.Decode([]byte(text), into)
}

// parse reads PostgreSQL's notation. After an error the target holds no value of use.
func parse(text string, into any, target reflect.Value) (err error) {
	switch into := into.(type) {
	case *time.Time:
		*into, err = parseTime(text)
		return err
	case *json.RawMessage:
		*into = []byte(text)
		return nil
	case encoding.TextUnmarshaler:
		return into.UnmarshalText([]byte(text))
	}
	switch kind := target.Kind(); {
	case kind == reflect.String:
		target.SetString(text)
		return nil
	case kind == reflect.Bool:
		value, err := strconv.ParseBool(text)
		target.SetBool(value)
		return err
	case target.CanInt():
		value, err := strconv.ParseInt(text, 10, target.Type().Bits())
		target.SetInt(value)
		return err
	case target.CanUint():
		value, err := strconv.ParseUint(text, 10, target.Type().Bits())
		target.SetUint(value)
		return err
	case target.CanFloat():
		value, err := strconv.ParseFloat(text, target.Type().Bits())
		target.SetFloat(value)
		return err
	case kind == reflect.Slice && values.IsArray(target):
		return parseArray(text, target)
	case kind == reflect.Slice:
		target.SetBytes([]byte(text))
		return nil
	default:
		return decode(text, into)
	}
}

// parseTime reads a date or a timestamp. No offset means UTC.
func parseTime(text string) (time.Time, error) {
	const clock = " 15:04:05"
	for _, rest := range []string{clock + "Z07", clock + "Z07:00", clock + "Z07:00:00", clock, ""} {
		if value, err := time.Parse(time.DateOnly+rest, text); err == nil {
			return value.UTC(), nil
		}
	}
	return time.Time{}, fmt.Errorf("%q is not a time", text)
}

func parseArray(text string, target reflect.Value) error {
	items, ok := splitArray(text)
	if !ok {
		return errors.New("it is not an array; for a JSON one, scan into sql.JSON")
	}
	target.Set(reflect.MakeSlice(target.Type(), len(items), len(items)))
	for index, item := range items {
		if err := scan(asBytes(item, target.Type().Elem()), target.Index(index).Addr().Interface()); err != nil {
			return fmt.Errorf("item %d: %w", index, err)
		}
	}
	return nil
}

// asBytes decodes an item of a bytea array, which alone arrives in hex, if bytes are wanted.
func asBytes(item any, wanted reflect.Type) any {
	for wanted.Kind() == reflect.Pointer {
		wanted = wanted.Elem()
	}
	text, _ := item.(string)
	digits, isHex := strings.CutPrefix(text, `\x`)
	if !isHex || wanted.Kind() != reflect.Slice || wanted.Elem().Kind() != reflect.Uint8 {
		return item
	}
	if bytes, err := hex.DecodeString(digits); err == nil {
		return bytes
	}
	return item
}

// splitArray returns the items of the outermost dimension, as nil or text. An inner array keeps its
// notation.
func splitArray(text string) (items []any, ok bool) {
	// Bounds come first if an index does not start at 1, as in [0:1]={7,8}.
	if strings.HasPrefix(text, "[") {
		_, text, _ = strings.Cut(text, "=")
	}
	if !strings.HasPrefix(text, "{") || !strings.HasSuffix(text, "}") {
		return nil, false
	}
	if text == "{}" {
		return nil, true
	}
	text = text[1:len(text)-1] + ","
	start, depth, isQuoted := 0, 0, false
	for at := 0; at < len(text); at++ {
		switch char := text[at]; {
		case char == '\\':
			at++
		case char == '"':
			isQuoted = !isQuoted
		case isQuoted:
		case char == '{':
			depth++
		case char == '}':
			depth--
		case char == ',' && depth == 0:
			items, start = append(items, unquote(text[start:at])), at+1
		}
	}
	return items, start == len(text)
}

func unquote(item string) any {
	switch {
	case item == "NULL":
		return nil
	case strings.HasPrefix(item, `"`):
		return strings.NewReplacer(`\\`, `\`, `\"`, `"`).Replace(item[1 : len(item)-1])
	default:
		return item
	}
}
