package caddis

import (
	"time"
	// The sandbox has no files from which time.LoadLocation could read.
	_ "time/tzdata"

	"caddis/internal/abi"
	"caddis/internal/entropy"
	"caddis/internal/host"
)

// Sizes in the canonical ABI. Each number that is added to an address is a field's offset there.
const (
	messageSize = 88
	outputSize  = 36
	resultSize  = 48
)

//go:wasmexport handle
func exportHandle(message uint32) uint32 {
	return call(abi.Span{At: message, Len: 1}).At
}

//go:wasmexport handle-batch
func exportHandleBatch(messages, count uint32) uint32 {
	call(abi.Span{At: messages, Len: count})
	return abi.Base
}

// Between calls the exchange is the host's, so that a goroutine which is left over cannot
// overwrite a result or the next arguments.
var isExchangeHeld bool

// call leaves the list of results in the exchange, with its span at abi.Base.
func call(messages abi.Span) abi.Span {
	defer ReportPanic()
	entropy.Renew()
	forgetNotes()
	if !isExchangeHeld {
		host.Exchange.Lock()
	}
	in := abi.Take()
	host.Exchange.Unlock()
	if registered.run == nil {
		panic("no handler is registered: call caddis.Handle in init, since main never runs")
	}
	results := registered.run(abi.List(messages, messageSize, func(at uint32) Message {
		return readMessage(in, at)
	}))
	out := abi.New(8)
	span := abi.AddList(out, results, resultSize, func(at uint32, result Result) {
		setResult(out, at, result)
	})
	out.SetSpan(abi.Base, span)
	host.Exchange.Lock()
	isExchangeHeld = true
	out.Put()
	return span
}

func readMessage(m *abi.Image, at uint32) Message {
	message := Message{
		ID:      m.String(at),
		Subject: m.String(at + 8),
		Headers: host.ReadHeaders(m, at+16),
		Payload: m.Bytes(at + 24),
		Attempt: int(m.U32(at + 76)),
		Replays: int(m.U32(at + 80)),
	}
	if m.Byte(at+32) != 0 {
		storedAt := time.Unix(0, int64(m.U64(at+56))).UTC()
		message.Position = &Position{m.String(at + 40), m.U64(at + 48), storedAt}
	}
	if m.Byte(at+64) != 0 {
		message.ReplyTo = m.String(at + 68)
	}
	return message
}

func setResult(m *abi.Image, at uint32, result Result) {
	failure := AsFailure(result.Err)
	if failure == nil {
		m.SetSpan(at+8, abi.AddList(m, result.Outputs, outputSize, func(at uint32, output Output) {
			setOutput(m, at, output)
		}))
		return
	}
	m.SetByte(at, 1)
	m.SetByte(at+8, byte(failure.Outcome))
	m.SetSpan(at+16, m.AddString(failure.Code))
	m.SetSpan(at+24, m.AddString(reason(result.Err, failure)))
	if failure.RetryAfter > 0 || failure.hasDelay {
		m.SetByte(at+32, 1)
		m.SetU64(at+40, uint64(max(failure.RetryAfter.Milliseconds(), 0)))
	}
}

func setOutput(m *abi.Image, at uint32, output Output) {
	m.SetSpan(at, m.AddString(output.Subject))
	m.SetSpan(at+8, host.AddHeaders(m, output.Headers))
	m.SetSpan(at+16, m.AddBytes(output.Payload))
	if output.DedupeID != "" {
		m.SetByte(at+24, 1)
		m.SetSpan(at+28, m.AddString(output.dedupeText()))
	}
}
