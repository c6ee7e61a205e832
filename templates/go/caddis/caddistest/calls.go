package caddistest

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"caddis"
	"caddis/http"
	"caddis/internal/host"
	"caddis/internal/values"
)

// calls answers the library from a Host.
type calls struct {
	// A handler may call from several goroutines.
	sync.Mutex
	fake *Host
	// A deleted key keeps a revision and has a nil value, like JetStream's delete marker.
	slots     map[slot]host.Entry
	revisions map[string]uint64
}

type slot struct{ bucket, key string }

var validKey = regexp.MustCompile(`^[-/=\w]+(\.[-/=\w]+)*$`)

// lock is used as `defer c.lock()()`.
func (c *calls) lock() (unlock func()) {
	c.Lock()
	return c.Unlock
}

func (c *calls) Now() time.Time {
	if c.fake.Now.IsZero() {
		return time.Now()
	}
	return c.fake.Now
}

func (c *calls) Log(level uint32, text string) {
	defer c.lock()()
	c.fake.Logs = append(c.fake.Logs, []string{"trace", "debug", "info", "warn", "error"}[level]+": "+text)
}

func (c *calls) Config(key string) (string, bool) {
	value, ok := c.fake.Config[key]
	return value, ok
}

func (c *calls) entry(bucket, key string) (host.Entry, *host.Error) {
	if !validKey.MatchString(key) {
		detail := "a key holds letters, digits and `- / _ =`, between single dots"
		return host.Entry{}, &host.Error{Kind: host.Invalid, Detail: detail}
	}
	return c.slots[slot{bucket, key}], c.fake.fault("kv")
}

func (c *calls) write(bucket, key string, value []byte, allows func(host.Entry) bool) (uint64, *host.Error) {
	defer c.lock()()
	old, err := c.entry(bucket, key)
	if err != nil {
		return 0, err
	}
	if !allows(old) {
		return 0, &host.Error{Kind: host.Conflict}
	}
	c.revisions[bucket]++
	c.slots[slot{bucket, key}] = host.Entry{Value: value, Revision: c.revisions[bucket]}
	return c.revisions[bucket], nil
}

// own copies bytes, and is never nil.
func own(value []byte) []byte { return append([]byte{}, value...) }

func (c *calls) KVGet(bucket, key string) (*host.Entry, *host.Error) {
	defer c.lock()()
	entry, err := c.entry(bucket, key)
	if err != nil || entry.Value == nil {
		return nil, err
	}
	return &host.Entry{Value: own(entry.Value), Revision: entry.Revision}, nil
}

func (c *calls) KVPut(bucket, key string, value []byte) (uint64, *host.Error) {
	return c.write(bucket, key, own(value), func(host.Entry) bool { return true })
}

func (c *calls) KVCreate(bucket, key string, value []byte) (uint64, *host.Error) {
	return c.write(bucket, key, own(value), func(old host.Entry) bool { return old.Value == nil })
}

func (c *calls) KVUpdate(bucket, key string, value []byte, revision uint64) (uint64, *host.Error) {
	return c.write(bucket, key, own(value), func(old host.Entry) bool { return old.Revision == revision })
}

func (c *calls) KVDelete(bucket, key string, revision *uint64) *host.Error {
	_, err := c.write(bucket, key, nil, func(old host.Entry) bool {
		return revision == nil || old.Revision == *revision
	})
	return err
}

// next takes the first of a queue. An empty one fails the test.
func next[T any](h *Host, area string, queue *[]T, lack string) (answer T, err *host.Error) {
	if err := h.fault(area); err != nil {
		return answer, err
	}
	if len(*queue) == 0 {
		h.t.Error(lack)
		return answer, &host.Error{Kind: host.Other, Detail: lack}
	}
	answer, *queue = (*queue)[0], (*queue)[1:]
	return answer, nil
}

func (c *calls) HTTP(request host.Request) (host.Response, *host.Error) {
	defer c.lock()()
	c.fake.HTTPRequests = append(c.fake.HTTPRequests, http.Request(request))
	lack := "add to Responses an answer for " + request.Method + " " + request.URL
	response, err := next(c.fake, "http", &c.fake.Responses, lack)
	return host.Response(response), err
}

func (c *calls) Request(subject string, headers host.Headers, payload []byte) (host.Reply, *host.Error) {
	defer c.lock()()
	c.fake.Requests = append(c.fake.Requests, Request{subject, headers, own(payload)})
	reply, err := next(c.fake, "requests", &c.fake.Replies, "add to Replies an answer for "+subject)
	return host.Reply(reply), err
}

func (c *calls) State(id string) ([]byte, *host.Error) {
	defer c.lock()()
	if err := c.fake.fault("state"); err != nil {
		return nil, err
	}
	return slices.Clone(c.fake.State[c.fake.keys[id]]), nil
}

func (c *calls) SetState(id string, value []byte) *host.Error {
	defer c.lock()()
	if err := c.fake.fault("state"); err != nil {
		return err
	}
	if value == nil {
		delete(c.fake.State, c.fake.keys[id])
	} else {
		c.fake.State[c.fake.keys[id]] = own(value)
	}
	return nil
}

func checkName(name string) *host.Error {
	if name == "" || len(name) > 256 || strings.ContainsFunc(name, unicode.IsControl) {
		return &host.Error{Kind: host.Invalid, Detail: "a name has 1 to 256 bytes, with no control characters"}
	}
	return nil
}

func (c *calls) dropTimer(key, name string) {
	c.fake.Timers = slices.DeleteFunc(c.fake.Timers, func(timer Timer) bool {
		return name != "" && timer.Key == key && timer.Name == name
	})
}

func (c *calls) SetTimer(id string, output host.Output, dueMs uint64, name string) *host.Error {
	defer c.lock()()
	if err := cmp.Or(c.fake.fault("timers"), checkName(cmp.Or(name, "unnamed"))); err != nil {
		return err
	}
	key, due := c.fake.keys[id], time.UnixMilli(int64(dueMs)).UTC()
	if due.Year() > 9999 {
		return &host.Error{Kind: host.Invalid, Detail: "the due time is too far ahead"}
	}
	c.dropTimer(key, name)
	output.Payload = own(output.Payload)
	c.fake.Timers = append(c.fake.Timers, Timer{key, caddis.At(due).Named(name), caddis.Output(output)})
	slices.SortStableFunc(c.fake.Timers, func(one, other Timer) int { return one.Due.Compare(other.Due) })
	return nil
}

func (c *calls) CancelTimer(id, name string) *host.Error {
	defer c.lock()()
	if err := cmp.Or(c.fake.fault("timers"), checkName(name)); err != nil {
		return err
	}
	c.dropTimer(c.fake.keys[id], name)
	c.fake.Cancelled = append(c.fake.Cancelled, name)
	return nil
}

func (c *calls) Query(database, text string, args []any) (host.Rows, *host.Error) {
	defer c.lock()()
	if err := c.fake.fault("sql"); err != nil {
		return host.Rows{}, err
	}
	answer := Answer{Affected: 1}
	fits := func(answer Answer) bool { return strings.Contains(text, answer.Part) }
	if index := slices.IndexFunc(c.fake.Answers, fits); index >= 0 {
		answer = c.fake.Answers[index]
		c.fake.Answers = slices.Concat(c.fake.Answers[:index], c.fake.Answers[index+1:])
	}
	if answer.SQLState != "" {
		return host.Rows{}, &host.Error{Kind: host.Refused, SQLState: answer.SQLState, Detail: "the statement is refused"}
	}
	rows := make([][]any, len(answer.Rows))
	for index, row := range answer.Rows {
		if len(row) != len(answer.Columns) {
			panic("an Answer's row needs one value for each of its Columns")
		}
		for _, given := range row {
			value, err := values.Encode(given)
			if err != nil {
				panic(err)
			}
			rows[index] = append(rows[index], value)
		}
	}
	c.fake.Statements = append(c.fake.Statements, Statement{database, text, args})
	affected := max(answer.Affected, int64(len(answer.Rows)))
	return host.Rows{Columns: answer.Columns, Values: rows, Affected: affected}, nil
}
