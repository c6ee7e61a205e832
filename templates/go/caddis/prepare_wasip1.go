package caddis

import (
	"reflect"

	"caddis/internal/codec"
)

// An allowance bounds how many fields are studied, since an init that allocates several megabytes
// rules out resets.
type allowance struct {
	fields int
	seen   map[reflect.Type]bool
}

// Generated code may have thousands of types, which must not keep out the author's own.
var allowances = map[bool]*allowance{
	false: {1000, map[reflect.Type]bool{}},
	true:  {500, map[reflect.Type]bool{}},
}

// Prepare is for the build. It has encoding/json study the type of a nil pointer, and calls none of
// the type's methods.
func Prepare(pointer any, isGenerated bool) (err error) {
	if allowances[isGenerated].take(reflect.TypeOf(pointer)) {
		_, err = codec.Encode(pointer)
	}
	return err
}

// take counts the fields of every type that this one reaches, since all of those are studied with it.
func (a *allowance) take(of reflect.Type) bool {
	if a.fields < 0 || a.seen[of] {
		return a.fields >= 0
	}
	a.seen[of] = true
	switch of.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		a.take(of.Elem())
	case reflect.Struct:
		for index := range of.NumField() {
			if field := of.Field(index); field.IsExported() || field.Anonymous {
				a.fields--
				a.take(field.Type)
			}
		}
	}
	return a.fields >= 0
}
