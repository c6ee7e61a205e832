package host

import (
	"math"
	"sync"
	"time"

	"caddis/internal/abi"
)

func init() { Installed = component{} }

// component makes the calls that component.wat lowers. Each number that is added to an address is a
// field's offset in the canonical ABI.
type component struct{}

// result is where each call's result is put.
const result = abi.Base

// Exchange is held during a crossing, since any allocation may switch to another goroutine.
var Exchange sync.Mutex

func arguments() *abi.Image { return abi.New(32) }

func cross(arguments *abi.Image, call func()) *abi.Image {
	Exchange.Lock()
	defer Exchange.Unlock()
	arguments.Put()
	call()
	return abi.Take()
}

// The cases of each error variant, in order.
var (
	kvErrors    = []string{Denied, Conflict, Invalid, Unavailable, Other}
	sendErrors  = []string{Denied, Invalid, Unavailable, Other}
	stateErrors = []string{Denied, Invalid, Other}
	sqlErrors   = []string{Denied, Invalid, Refused, Unavailable, Other}
)

// failure reads the error of a result whose payload is at offset, or returns nil.
func failure(m *abi.Image, offset uint32, kinds []string) *Error {
	if m.Byte(result) == 0 {
		return nil
	}
	at := result + offset
	switch kind := kinds[m.Byte(at)]; kind {
	case Conflict:
		return &Error{Kind: kind}
	case Refused:
		return &Error{Kind: kind, SQLState: m.String(at + 4), Detail: m.String(at + 12)}
	default:
		return &Error{Kind: kind, Detail: m.String(at + 4)}
	}
}

func tag(isSome bool) uint32 {
	if isSome {
		return 1
	}
	return 0
}

// ReadHeaders reads the list at an address.
func ReadHeaders(m *abi.Image, at uint32) Headers {
	return abi.List(m.Span(at), 16, func(at uint32) Header {
		return Header{m.String(at), m.String(at + 8)}
	})
}

// AddHeaders writes a list.
func AddHeaders(m *abi.Image, headers Headers) abi.Span {
	return abi.AddList(m, headers, 16, func(at uint32, header Header) {
		m.SetSpan(at, m.AddString(header.Name))
		m.SetSpan(at+8, m.AddString(header.Value))
	})
}

func (component) Now() time.Time { return time.Now() }

//go:wasmimport host log.write
func logWrite(level, text, textLen uint32)

func (component) Log(level uint32, text string) {
	m := arguments()
	t := m.AddString(text)
	cross(m, func() { logWrite(level, t.At, t.Len) })
}

//go:wasmimport host config.get
func configGet(key, keyLen, result uint32)

func (component) Config(key string) (string, bool) {
	m := arguments()
	k := m.AddString(key)
	if m = cross(m, func() { configGet(k.At, k.Len, result) }); m.Byte(result) == 0 {
		return "", false
	}
	return m.String(result + 4), true
}

//go:wasmimport host kv.get
func kvGet(bucket, bucketLen, key, keyLen, result uint32)

func (component) KVGet(bucket, key string) (*Entry, *Error) {
	m := arguments()
	b, k := m.AddString(bucket), m.AddString(key)
	m = cross(m, func() { kvGet(b.At, b.Len, k.At, k.Len, result) })
	if err := failure(m, 8, kvErrors); err != nil || m.Byte(result+8) == 0 {
		return nil, err
	}
	return &Entry{m.Bytes(result + 16), m.U64(result + 24)}, nil
}

func kvWrite(bucket, key string, value []byte, call func(b, k, v abi.Span)) (uint64, *Error) {
	m := arguments()
	b, k, v := m.AddString(bucket), m.AddString(key), m.AddBytes(value)
	m = cross(m, func() { call(b, k, v) })
	if err := failure(m, 8, kvErrors); err != nil {
		return 0, err
	}
	return m.U64(result + 8), nil
}

//go:wasmimport host kv.put
func kvPut(bucket, bucketLen, key, keyLen, value, valueLen, result uint32)

func (component) KVPut(bucket, key string, value []byte) (uint64, *Error) {
	return kvWrite(bucket, key, value, func(b, k, v abi.Span) {
		kvPut(b.At, b.Len, k.At, k.Len, v.At, v.Len, result)
	})
}

//go:wasmimport host kv.create
func kvCreate(bucket, bucketLen, key, keyLen, value, valueLen, result uint32)

func (component) KVCreate(bucket, key string, value []byte) (uint64, *Error) {
	return kvWrite(bucket, key, value, func(b, k, v abi.Span) {
		kvCreate(b.At, b.Len, k.At, k.Len, v.At, v.Len, result)
	})
}

//go:wasmimport host kv.update
func kvUpdate(bucket, bucketLen, key, keyLen, value, valueLen uint32, revision uint64, result uint32)

func (component) KVUpdate(bucket, key string, value []byte, revision uint64) (uint64, *Error) {
	return kvWrite(bucket, key, value, func(b, k, v abi.Span) {
		kvUpdate(b.At, b.Len, k.At, k.Len, v.At, v.Len, revision, result)
	})
}

//go:wasmimport host kv.delete
func kvDelete(bucket, bucketLen, key, keyLen, hasRevision uint32, revision uint64, result uint32)

func (component) KVDelete(bucket, key string, revision *uint64) *Error {
	m, expected := arguments(), uint64(0)
	if revision != nil {
		expected = *revision
	}
	b, k := m.AddString(bucket), m.AddString(key)
	m = cross(m, func() { kvDelete(b.At, b.Len, k.At, k.Len, tag(revision != nil), expected, result) })
	return failure(m, 4, kvErrors)
}

//go:wasmimport host http.send
func httpSend(method, methodLen, url, urlLen, headers, headersLen, body, bodyLen, result uint32)

func (component) HTTP(request Request) (Response, *Error) {
	m := arguments()
	v, u := m.AddString(request.Method), m.AddString(request.URL)
	h, b := AddHeaders(m, request.Headers), m.AddBytes(request.Body)
	m = cross(m, func() { httpSend(v.At, v.Len, u.At, u.Len, h.At, h.Len, b.At, b.Len, result) })
	if err := failure(m, 4, sendErrors); err != nil {
		return Response{}, err
	}
	return Response{int(m.U16(result + 4)), ReadHeaders(m, result+8), m.Bytes(result + 16)}, nil
}

//go:wasmimport host state.get
func stateGet(id, idLen, result uint32)

func (component) State(id string) ([]byte, *Error) {
	m := arguments()
	i := m.AddString(id)
	m = cross(m, func() { stateGet(i.At, i.Len, result) })
	if err := failure(m, 4, stateErrors); err != nil || m.Byte(result+4) == 0 {
		return nil, err
	}
	return m.Bytes(result + 8), nil
}

//go:wasmimport host state.set
func stateSet(id, idLen, hasValue, value, valueLen, result uint32)

func (component) SetState(id string, value []byte) *Error {
	m := arguments()
	i, v := m.AddString(id), m.AddBytes(value)
	m = cross(m, func() { stateSet(i.At, i.Len, tag(value != nil), v.At, v.Len, result) })
	return failure(m, 4, stateErrors)
}

//go:wasmimport host timers.set
func timersSet(
	id, idLen, subject, subjectLen, headers, headersLen, payload, payloadLen uint32,
	hasDedupe, dedupe, dedupeLen uint32, dueMs uint64, hasName, name, nameLen, result uint32,
)

func (component) SetTimer(id string, output Output, dueMs uint64, name string) *Error {
	m := arguments()
	i, s, h := m.AddString(id), m.AddString(output.Subject), AddHeaders(m, output.Headers)
	p, d, n := m.AddBytes(output.Payload), m.AddString(output.DedupeID), m.AddString(name)
	m = cross(m, func() {
		timersSet(i.At, i.Len, s.At, s.Len, h.At, h.Len, p.At, p.Len,
			tag(d.Len > 0), d.At, d.Len, dueMs, tag(n.Len > 0), n.At, n.Len, result)
	})
	return failure(m, 4, stateErrors)
}

//go:wasmimport host timers.cancel
func timersCancel(id, idLen, name, nameLen, result uint32)

func (component) CancelTimer(id, name string) *Error {
	m := arguments()
	i, n := m.AddString(id), m.AddString(name)
	return failure(cross(m, func() { timersCancel(i.At, i.Len, n.At, n.Len, result) }), 4, stateErrors)
}

//go:wasmimport host sql.query
func sqlQuery(database, databaseLen, statement, statementLen, values, valuesLen, result uint32)

// The cases of sql.value.
const (
	sqlNull = iota
	sqlBoolean
	sqlInteger
	sqlReal
	sqlText
	sqlBytes
)

func (component) Query(database, statement string, parameters []any) (Rows, *Error) {
	m := arguments()
	d, s := m.AddString(database), m.AddString(statement)
	p := abi.AddList(m, parameters, 16, func(at uint32, value any) { setValue(m, at, value) })
	m = cross(m, func() { sqlQuery(d.At, d.Len, s.At, s.Len, p.At, p.Len, result) })
	if err := failure(m, 8, sqlErrors); err != nil {
		return Rows{}, err
	}
	values := abi.List(m.Span(result+16), 8, func(at uint32) []any {
		return abi.List(m.Span(at), 16, func(at uint32) any { return readValue(m, at) })
	})
	return Rows{abi.List(m.Span(result+8), 8, m.String), values, int64(m.U64(result + 24))}, nil
}

func setValue(m *abi.Image, at uint32, value any) {
	switch value := value.(type) {
	case bool:
		m.SetByte(at, sqlBoolean)
		m.SetByte(at+8, byte(tag(value)))
	case int64:
		m.SetByte(at, sqlInteger)
		m.SetU64(at+8, uint64(value))
	case float64:
		m.SetByte(at, sqlReal)
		m.SetU64(at+8, math.Float64bits(value))
	case string:
		m.SetByte(at, sqlText)
		m.SetSpan(at+8, m.AddString(value))
	case []byte:
		m.SetByte(at, sqlBytes)
		m.SetSpan(at+8, m.AddBytes(value))
	}
}

func readValue(m *abi.Image, at uint32) any {
	switch m.Byte(at) {
	case sqlNull:
		return nil
	case sqlBoolean:
		return m.Byte(at+8) != 0
	case sqlInteger:
		return int64(m.U64(at + 8))
	case sqlReal:
		return math.Float64frombits(m.U64(at + 8))
	case sqlText:
		return m.String(at + 8)
	default:
		return m.Bytes(at + 8)
	}
}

//go:wasmimport host requests.send
func requestsSend(subject, subjectLen, headers, headersLen, payload, payloadLen, result uint32)

func (component) Request(subject string, headers Headers, payload []byte) (Reply, *Error) {
	m := arguments()
	s, h, p := m.AddString(subject), AddHeaders(m, headers), m.AddBytes(payload)
	m = cross(m, func() { requestsSend(s.At, s.Len, h.At, h.Len, p.At, p.Len, result) })
	if err := failure(m, 4, sendErrors); err != nil {
		return Reply{}, err
	}
	return Reply{ReadHeaders(m, result+4), m.Bytes(result + 12)}, nil
}
