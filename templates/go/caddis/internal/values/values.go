// Package values turns Go's values into those that cross to a database.
package values

import (
	"database/sql/driver"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"caddis/internal/codec"
)

// JSON is the package sql's type of that name.
type JSON struct{ V any }

// Encode turns an argument into one of the types that a Row has. PostgreSQL reads text as whatever
// type the statement needs.
func Encode(value any) (any, error) { return encode(reflect.ValueOf(value)) }

// withMethods returns a value, or a pointer to its copy if only that can write itself.
func withMethods(value reflect.Value) any {
	if writesItself(value.Type()) || !writesItself(reflect.PointerTo(value.Type())) {
		return value.Interface()
	}
	pointer := reflect.New(value.Type())
	pointer.Elem().Set(value)
	return pointer.Interface()
}

func writesItself(kind reflect.Type) bool {
	return kind.Implements(reflect.TypeFor[driver.Valuer]()) ||
		kind.Implements(reflect.TypeFor[encoding.TextMarshaler]())
}

// isNull leaves a nil slice or map to its Value method, as database/sql does.
func isNull(value reflect.Value) bool {
	if !value.IsValid() {
		return true
	}
	_, isValuer := value.Interface().(driver.Valuer)
	return CanBeNil(value) && value.IsNil() && (!isValuer || value.Kind() == reflect.Pointer)
}

func encode(value reflect.Value) (any, error) {
	if isNull(value) {
		return nil, nil
	}
	switch it := withMethods(value).(type) {
	case JSON:
		return encodeJSON(it.V)
	case json.RawMessage:
		return encodeJSON(it)
	case *time.Time:
		return encode(value.Elem())
	case time.Time:
		return it.UTC().Format("2006-01-02 15:04:05.999999Z07:00"), nil
	case time.Duration:
		return fmt.Sprintf("%d microseconds", it.Microseconds()), nil
	case driver.Valuer:
		inner, err := it.Value()
		if err != nil {
			return nil, err
		}
		return encode(reflect.ValueOf(inner))
	case encoding.TextMarshaler:
		text, err := it.MarshalText()
		return string(text), err
	}
	switch kind := value.Kind(); {
	case kind == reflect.Pointer || kind == reflect.Interface:
		return encode(value.Elem())
	case kind == reflect.Bool:
		return value.Bool(), nil
	case value.CanInt():
		return value.Int(), nil
	case value.CanUint() && value.Uint() <= math.MaxInt64:
		return int64(value.Uint()), nil
	case value.CanUint():
		return strconv.FormatUint(value.Uint(), 10), nil
	case kind == reflect.Float32:
		// Widened directly, 0.1 would become 0.10000000149011612.
		return strconv.ParseFloat(strconv.FormatFloat(value.Float(), 'g', -1, 32), 64)
	case kind == reflect.Float64:
		return value.Float(), nil
	case kind == reflect.String && !utf8.ValidString(value.String()):
		return nil, errors.New("the string is not UTF-8; pass it as []byte")
	case kind == reflect.String:
		return value.String(), nil
	case IsArray(value):
		return encodeArray(value)
	case kind == reflect.Slice || kind == reflect.Array:
		bytes := make([]byte, value.Len())
		for index := range bytes {
			bytes[index] = byte(value.Index(index).Uint())
		}
		return bytes, nil
	case isOpaque(value):
		return nil, fmt.Errorf("%s has no exported field; convert it, or give it a Value method", value.Type())
	default:
		return encodeJSON(value.Interface())
	}
}

// isOpaque reports a struct that would be written as {}, whatever it holds.
func isOpaque(value reflect.Value) bool {
	if _, ok := value.Interface().(json.Marshaler); ok || value.Kind() != reflect.Struct {
		return false
	}
	fields := reflect.VisibleFields(value.Type())
	return len(fields) > 0 && !slices.ContainsFunc(fields, reflect.StructField.IsExported)
}

// CanBeNil reports a value of a type that can stand for null.
func CanBeNil(value reflect.Value) bool {
	kind := value.Kind()
	return kind == reflect.Pointer || kind == reflect.Interface || kind == reflect.Slice || kind == reflect.Map
}

// IsArray reports a list of anything but bytes.
func IsArray(value reflect.Value) bool {
	isList := value.Kind() == reflect.Slice || value.Kind() == reflect.Array
	return isList && value.Type().Elem().Kind() != reflect.Uint8
}

func encodeJSON(value any) (any, error) {
	text, err := codec.Encode(value)
	return string(text), err
}

func encodeArray(list reflect.Value) (any, error) {
	items := make([]string, list.Len())
	for index := range items {
		item := list.Index(index)
		if item.Kind() == reflect.Interface {
			item = item.Elem()
		}
		encoded, err := encode(item)
		if err != nil {
			return nil, err
		}
		switch text := AsText(encoded); {
		case encoded == nil:
			items[index] = "NULL"
		case IsArray(item) && !writesItself(reflect.PointerTo(item.Type())):
			// One more dimension takes no quotes.
			items[index] = text
		default:
			items[index] = `"` + strings.ReplaceAll(strings.ReplaceAll(text, `\`, `\\`), `"`, `\"`) + `"`
		}
	}
	return "{" + strings.Join(items, ",") + "}", nil
}

// AsText writes a value as PostgreSQL reads it.
func AsText(value any) string {
	if bytes, ok := value.([]byte); ok {
		return fmt.Sprintf(`\x%x`, bytes)
	}
	// With an exponent, a whole number would not be read as an integer.
	if number, ok := value.(float64); ok && math.Abs(number) >= 1 && math.Abs(number) < 1e21 {
		return strconv.FormatFloat(number, 'f', -1, 64)
	}
	return fmt.Sprint(value)
}
