// Package abi moves values through the exchange of component.wat, in the layout of the component
// model's canonical ABI.
package abi

import (
	"encoding/binary"
	"strings"
	"unsafe"
)

// Base is the address at which the data of a crossing begins.
const Base = 8192

//go:wasmimport exchange put
//go:noescape
func put(from *byte, size uint32)

//go:wasmimport exchange top
func top() uint32

//go:wasmimport exchange to-go
//go:noescape
func toGo(to *byte, from, size uint32)

// Trap ends the call and the instance.
//
//go:wasmimport exchange trap
func Trap()

// An Image is a copy of the exchange from Base on. Its methods take addresses in the exchange.
type Image struct{ data []byte }

// A Span is the address and the length of a string or a list.
type Span struct{ At, Len uint32 }

// New returns an image that begins with size zeros, for a result.
func New(size int) *Image { return &Image{make([]byte, size, size+256)} }

// Take copies what the exchange holds.
func Take() *Image {
	data := make([]byte, top()-Base)
	toGo(unsafe.SliceData(data), Base, uint32(len(data)))
	return &Image{data}
}

// Put replaces what the exchange holds.
func (m *Image) Put() { put(unsafe.SliceData(m.data), uint32(len(m.data))) }

func (m *Image) Byte(at uint32) byte  { return m.data[at-Base] }
func (m *Image) U16(at uint32) uint16 { return binary.LittleEndian.Uint16(m.data[at-Base:]) }
func (m *Image) U32(at uint32) uint32 { return binary.LittleEndian.Uint32(m.data[at-Base:]) }
func (m *Image) U64(at uint32) uint64 { return binary.LittleEndian.Uint64(m.data[at-Base:]) }
func (m *Image) Span(at uint32) Span  { return Span{m.U32(at), m.U32(at + 4)} }

// Bytes is never nil. It shares the image's memory, and an append to it touches no neighbour.
func (m *Image) Bytes(at uint32) []byte {
	span := m.Span(at)
	if span.Len == 0 {
		return []byte{}
	}
	start := span.At - Base
	return m.data[start : start+span.Len : start+span.Len]
}

func (m *Image) String(at uint32) string { return string(m.Bytes(at)) }

// List reads the items of a span, which have size bytes each.
func List[T any](span Span, size uint32, read func(at uint32) T) []T {
	if span.Len == 0 {
		return nil
	}
	items := make([]T, span.Len)
	for index := range span.Len {
		items[index] = read(span.At + index*size)
	}
	return items
}

func (m *Image) SetByte(at uint32, value byte) { m.data[at-Base] = value }

func (m *Image) SetU64(at uint32, value uint64) {
	binary.LittleEndian.PutUint64(m.data[at-Base:], value)
}

func (m *Image) SetSpan(at uint32, span Span) { m.SetU64(at, uint64(span.At)|uint64(span.Len)<<32) }

func (m *Image) AddBytes(value []byte) Span {
	span := Span{Base + uint32(len(m.data)), uint32(len(value))}
	m.data = append(m.data, value...)
	return span
}

// AddString replaces what is not UTF-8, on which the host would trap.
func (m *Image) AddString(value string) Span {
	value = strings.ToValidUTF8(value, "\uFFFD")
	return m.AddBytes(unsafe.Slice(unsafe.StringData(value), len(value)))
}

// AddList writes items of size bytes each.
func AddList[T any](m *Image, items []T, size uint32, write func(at uint32, item T)) Span {
	padding := -len(m.data) & 7
	span := Span{Base + uint32(len(m.data)+padding), uint32(len(items))}
	m.data = append(m.data, make([]byte, padding+len(items)*int(size))...)
	for index, item := range items {
		write(span.At+uint32(index)*size, item)
	}
	return span
}
