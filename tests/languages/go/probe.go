// Does what the payload's `do` says, as the probes in the other languages do.
package main

import (
	"crypto/hmac"
	cryptorand "crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"caddis"
	"caddis/config"
	"caddis/http"
	"caddis/kv"
	"caddis/log"
	"caddis/requests"
	"caddis/sql"
)

const (
	counts   = kv.Bucket("counts")
	database = sql.Database("main")
)

type order struct {
	Do, URL, Subject, Then string
	N                      int
	Price                  float64
	Kept                   json.RawMessage
	Items                  []map[string]any
	Cases                  [][3]string
}

func init() {
	// A native test has no host yet.
	if runtime.GOOS != "wasip1" || config.Get("batch", "") == "" {
		caddis.Handle(handle)
		return
	}
	caddis.HandleBatch(func(messages []caddis.Message) ([]caddis.Result, error) {
		results := make([]caddis.Result, len(messages))
		for index, message := range messages {
			var order order
			if err := message.JSON(&order); err != nil {
				return nil, err
			}
			switch order.Do {
			case "share":
				return nil, caddis.Retry("asked", "for all") // fails: share
			case "spoil":
				panic("the batch is spoilt") // fails: spoil
			case "overfill":
				return nil, message.SetState(10_000) // fails: overfill
			case "list":
				results[index].Err = errors.New("only listed") // fails: list
			default:
				outputs, err := handle(message)
				size := text("out.size", strconv.Itoa(len(messages)))
				results[index] = caddis.Result{Outputs: append(outputs, size), Err: err}
			}
		}
		return results, nil
	})
}

func main() {}

func text(subject, payload string, headers ...caddis.Header) caddis.Output {
	return caddis.Output{Subject: subject, Headers: headers, Payload: []byte(payload)}
}

// answer fails with the first of the errors, if there is one.
func answer(subject string, value any, errs ...error) ([]caddis.Output, error) {
	output, err := caddis.JSON(subject, value)
	return []caddis.Output{output}, errors.Join(append(errs, err)...)
}

func second[T any](_ T, err error) error { return err }

func readNumber(text string) (int, error) {
	return strconv.Atoi(text) // fails: foreign
}

func closeQuietly() error { return os.ErrClosed }

// problems cannot be the key of a map.
type problems []string

func (p problems) Error() string { return strings.Join(p, ", ") }

func returnBare() (err error) {
	err = problems{"one", "two"}
	return // fails: bare
}

var reused = []caddis.Output{text("", "0", caddis.Header{Name: "N"})}

func handle(message caddis.Message) ([]caddis.Output, error) {
	var sum int
	if reminder, ok := message.Reminder(); ok {
		_, err := message.State(&sum)
		due := float64(reminder.Due.UnixMilli()) / 1000
		return answer("kept.reminded", []any{reminder.Key, reminder.Name, due, string(message.Payload), sum}, err)
	}
	var order order
	if err := message.JSON(&order); err != nil { // fails: json
		return nil, err
	}
	switch order.Do {
	case "none":
		return nil, nil
	case "many":
		first := text("out.many", "a", caddis.Header{Name: "Kind", Value: "first"})
		return []caddis.Output{first, text("out.many", "b")}, nil
	case "retry":
		return nil, caddis.Retry("asked", "as asked").After(time.Second) // fails: retry
	case "reject":
		return nil, fmt.Errorf("wrapped: %w", caddis.Reject("asked", "as asked")) // fails: reject
	case "long":
		return nil, caddis.Reject("", "%s", strings.Repeat("so long ", 999)) // fails: long
	case "plain":
		return nil, errors.New("the kettle is empty") // fails: plain
	case "foreign":
		number, err := readNumber("x")
		return answer("out.never", number, fmt.Errorf("wrapped: %w", err))
	case "sentinel":
		if closeQuietly() != nil {
			return nil, os.ErrClosed // fails: sentinel
		}
		return nil, nil
	case "binary":
		first, second := text("out.binary", "1"), text("out.binary", "2")
		first.DedupeID, second.DedupeID = "\x80", "\x81"
		var none *caddis.Failure
		return []caddis.Output{first, second, first}, none
	case "reuse":
		digit := strconv.Itoa(order.N)
		reused[0].Subject, reused[0].Headers[0].Value, reused[0].Payload[0] = "out.reused"+digit, digit, digit[0]
		return reused, nil
	case "bare":
		return nil, returnBare()
	case "crash":
		return answer("out.never", order.Items[7]) // fails: crash
	case "later":
		go func() {
			panic("it failed later") // fails: later
		}()
		time.Sleep(time.Second)
		return nil, nil
	case "count":
		count, err := kv.Modify(counts, "n", func(n *int) error { *n++; return nil })
		return answer("out.count", count, err)
	case "conflict":
		return nil, errors.Join(second(counts.Put("once", nil)), second(counts.Create("once", nil))) // fails: conflict
	case "modify":
		return nil, second(kv.Modify(counts, "no key", func(*int) error { return nil })) // fails: modify
	case "fetch":
		response, err := http.PostJSON(order.URL, map[string]int{"q": 1})
		if err != nil {
			return nil, err
		}
		return []caddis.Output{text("out.fetched", string(response.Body))}, response.Err()
	case "speak":
		log.Infof("logged")
		fmt.Println("printed")
		return nil, nil
	case "random":
		return answer("out.random", []any{rand.Uint64(), cryptorand.Text(), time.Now().UnixNano()})
	case "numbers":
		var kept json.RawMessage
		err := errors.Join(second(counts.PutJSON("numbers", order.Kept)), second(counts.GetJSON("numbers", &kept)))
		slices.Reverse(order.Items)
		id := order.Items[0]["id"].(json.Number)
		float, _ := id.Float64()
		return answer("out.numbers", []any{kept, order.Items, []any{order.Price * 2, id.String(), float / 1e18}}, err)
	case "fields":
		position, pairs := message.Position, [][2]string{}
		for _, header := range message.Headers {
			pairs = append(pairs, [2]string{header.Name, header.Value})
		}
		var replyTo *string
		if message.ReplyTo != "" {
			replyTo = &message.ReplyTo
		}
		isRecent := time.Since(position.StoredAt).Abs() < 10*time.Minute
		outputs, err := answer("out.fields", []any{
			len(message.ID), position.Stream, position.Sequence, isRecent, replyTo, message.Attempt, message.Replays, pairs,
		})
		outputs[0].Headers = message.Headers
		once := caddis.Output{Subject: "out.é", DedupeID: "once"}
		return append(outputs, once, once), err
	case "library":
		return library()
	case "hoard":
		for hoard := [][]byte{}; ; {
			hoard = append(hoard, make([]byte, 32<<20))
		}
	case "add":
		if _, err := message.State(&sum); err != nil { // fails: state
			return nil, err
		}
		if err := message.SetState(sum + order.N); err != nil { // fails: set-state
			return nil, err
		}
		if order.N < 0 {
			return nil, caddis.Reject("asked", "as asked") // fails: negative
		}
		stored, err := message.StateBytes()
		return []caddis.Output{{Subject: "kept.sum", Payload: stored}}, err
	case "clear":
		return nil, message.ClearState()
	case "timers":
		return nil, errors.Join(
			message.Remind(caddis.After(0).Named("cancelled"), nil), // fails: timers
			message.CancelTimer("cancelled"),
			message.Remind(caddis.At(time.UnixMilli(1500)).Named("ü %"), []byte("note")),
			message.Schedule(caddis.After(time.Second), text("kept.later", "é", caddis.Header{Name: "Kind", Value: "late"})),
		)
	case "round-trip":
		var results []any
		for _, given := range order.Cases {
			results = append(results, roundTrip(given[0], given[1], given[2]))
		}
		return answer("kept.values", results)
	case "insert":
		count, err := database.Exec("insert into once values ($1)", message.ID)
		_, again := database.Exec("insert into once values ($1)", message.ID)
		var refusal *sql.Refusal
		if !sql.IsUniqueViolation(again) || !errors.As(again, &refusal) {
			return nil, fmt.Errorf("no unique violation: %w", again)
		}
		return answer("kept.inserted", []any{count, refusal.SQLState}, err, second(database.Exec(order.Then))) // fails: sql
	case "ask":
		reply, err := requests.SendJSON(order.Subject, []int{1}, caddis.Header{Name: "Shop", Value: "é"}) // fails: ask
		if err != nil {
			return nil, err
		}
		err = reply.JSON(&sum)
		return answer("kept.reply", []any{sum, reply.Headers.Get("kind")}, err)
	case "echo":
		return answer("out.echo", []string{message.Subject, message.Headers.Get("x-who"), config.Get("greeting", "")})
	default:
		return nil, caddis.Reject("unknown-word", "cannot do %s", order.Do)
	}
}

// library uses the parts of the standard library that lean on the system, and the rest of a bucket.
func library() ([]caddis.Output, error) {
	berlin, err := time.LoadLocation("Europe/Berlin")
	if err != nil {
		return nil, err
	}
	mac := hmac.New(sha256.New, []byte("key"))
	mac.Write([]byte("text"))
	_, noFile := os.ReadFile("no-such-file")

	// Calls to the host from goroutines, among collections and sleeps.
	var group sync.WaitGroup
	began, isWhole := time.Now(), make([]bool, 4)
	for index := range isWhole {
		group.Add(1)
		go func() {
			defer group.Done()
			key, value := fmt.Sprint("large", index), slices.Repeat([]byte{byte(index)}, 300_000)
			revision, _ := counts.Put(key, value)
			time.Sleep(20 * time.Millisecond)
			runtime.GC()
			entry, _ := counts.Get(key)
			isStale := errors.Is(counts.DeleteAt(key, revision+100), kv.ErrConflict)
			deleted := counts.Delete(key)
			gone, _ := counts.Get(key)
			isWhole[index] = reflect.DeepEqual(entry, &kv.Entry{Value: value, Revision: revision}) &&
				isStale && deleted == nil && gone == nil
		}()
	}
	group.Wait()
	return answer("out.library", []any{
		time.Date(2024, 7, 1, 12, 0, 0, 0, time.UTC).In(berlin).Format(time.RFC3339),
		fmt.Sprintf("%x", mac.Sum(nil)[:8]),
		errors.Is(noFile, os.ErrNotExist),
		time.Since(began) >= 20*time.Millisecond,
		isWhole,
	})
}

func pointer[T any](value T) *T { return &value }

func values() map[string]any {
	moment := time.Date(2024, 2, 29, 10, 34, 56, 780e6, time.UTC)
	return map[string]any{
		"least":        int64(math.MinInt64),
		"most":         int64(math.MaxInt64),
		"odd":          9007199254740993,
		"small":        int16(-7),
		"unsigned":     uint64(math.MaxUint64),
		"decimal":      json.Number("-12345678901234567890.1234567890"),
		"long":         "1234567890.1234567",
		"real":         float32(0.1),
		"infinite":     math.Inf(-1),
		"text":         "é'\"\\{😀}\n",
		"no text":      "",
		"bytes":        []byte{0, 255, 92},
		"no bytes":     []byte{},
		"yes":          true,
		"no":           false,
		"time":         moment,
		"microseconds": moment.Add(12 * time.Microsecond),
		"date":         time.Date(1969, 7, 20, 0, 0, 0, 0, time.UTC),
		"uuid":         "0af76519-16cd-43dd-8448-eb211c80319c",
		"object":       map[string]any{"id": json.Number("1800000000000000001"), "é": []any{nil}},
		"list":         json.RawMessage(`[1.5, "a"]`),
		"integers":     []*int64{pointer[int64](math.MinInt64), nil, pointer[int64](7)},
		"texts":        []string{"NULL", "", "a,b", `"{\} `},
		"grid":         [][]float64{{1.5, math.Inf(1)}, {-2, 1e300}},
		"booleans":     []bool{true, false},
		"blobs":        [][]byte{{0, 255}, {}},
		"times":        []time.Time{moment},
		"nothing":      []int64{},
		"null":         (*int64)(nil),
	}
}

func roundTrip(name, goingIn, comingOut string) []any {
	value := values()[name]
	arrived, err := database.First(goingIn, value)
	back := reflect.New(reflect.TypeOf(value))
	row, queried := database.First(comingOut)
	if err = errors.Join(err, queried); err == nil {
		err = row.Scan(back.Interface())
	}
	if err != nil {
		return []any{name, err.Error()}
	}
	return []any{name, arrived.Values[0], reflect.DeepEqual(back.Elem().Interface(), value)}
}
