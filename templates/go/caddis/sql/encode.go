package sql

import (
	"database/sql/driver"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"caddis/internal/codec"
)

// encode turns an argument into one of the types that a Row has. PostgreSQL reads text as whatever
// type the statement needs.
func encode(value reflect.Value) (any, error) {
	if !value.IsValid() || (canBeNil(value) && value.IsNil()) {
		return nil, nil
	}
	switch it := value.Interface().(type) {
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
	case isArray(value):
		return encodeArray(value)
	case kind == reflect.Slice || kind == reflect.Array:
		bytes := make([]byte, value.Len())
		for index := range bytes {
			bytes[index] = byte(value.Index(index).Uint())
		}
		return bytes, nil
	default:
		return encodeJSON(value.Interface())
	}
}

func canBeNil(value reflect.Value) bool {
	kind := value.Kind()
	return kind == reflect.Pointer || kind == reflect.Interface || kind == reflect.Slice || kind == reflect.Map
}

// isArray reports a list of anything but bytes.
func isArray(value reflect.Value) bool {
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
		switch text := asText(encoded); {
		case encoded == nil:
			items[index] = "NULL"
		case isArray(item):
			// One more dimension takes no quotes.
			items[index] = text
		default:
			items[index] = `"` + strings.ReplaceAll(strings.ReplaceAll(text, `\`, `\\`), `"`, `\"`) + `"`
		}
	}
	return "{" + strings.Join(items, ",") + "}", nil
}

// asText writes a value as PostgreSQL reads it.
func asText(value any) string {
	if bytes, ok := value.([]byte); ok {
		return fmt.Sprintf(`\x%x`, bytes)
	}
	return fmt.Sprint(value)
}
