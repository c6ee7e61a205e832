// The host as a unit test sees it, with the probe as the handler.
package main

import (
	standard "database/sql"
	"database/sql/driver"
	"fmt"
	"math/big"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"caddis"
	"caddis/caddistest"
	"caddis/config"
	"caddis/http"
	"caddis/kv"
	"caddis/requests"
	"caddis/sql"
)

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v, want %#v", got, want)
	}
}

// ending returns the first output's payload, or the failure's outcome, code and delay.
func ending(outputs []caddis.Output, err error) string {
	if failure := caddis.AsFailure(err); failure != nil {
		outcome := []string{"retry", "unavailable", "reject"}[failure.Outcome]
		return fmt.Sprint(outcome, " ", failure.Code, " ", failure.RetryAfter)
	}
	if len(outputs) == 0 {
		return ""
	}
	return string(outputs[0].Payload)
}

func send(host *caddistest.Host, key, payload string) string {
	return ending(host.Deliver(handle, host.KeyedMessage(key, "in", payload)))
}

func TestEachKeyHasItsOwnValueAndAFailureChangesNothing(t *testing.T) {
	host := caddistest.New(t)
	host.State["a"] = []byte("100")
	equal(t, send(host, "a", `{"do":"add","n":1}`), "101")
	equal(t, send(host, "b", `{"do":"add","n":2}`), "2")
	equal(t, send(host, "a", `{"do":"add","n":-1}`), "reject asked 0s")
	send(host, "b", `{"do":"clear"}`)
	equal(t, host.State, map[string][]byte{"a": []byte("101")})

	message := host.Message("in", "")
	equal(t, message.SetStateBytes(nil), nil)
	equal(t, host.State[""], []byte{})
	equal(t, send(host, "", `{"do":"add"}`), "retry state-invalid 0s")
}

func TestAReminderComesBackUnderItsKey(t *testing.T) {
	host := caddistest.New(t)
	host.Now = time.UnixMilli(5000).Add(1)
	host.State["é 100%+"] = []byte("7")
	send(host, "é 100%+", `{"do":"timers"}`)
	equal(t, ending(handle(host.NextReminder())), `["é 100%+","ü %",1.5,"note",7]`)
	equal(t, []any{len(host.Timers), host.Timers[0].Due.UnixMilli(), host.Cancelled}, []any{1, int64(6001), []string{"cancelled"}})
}

func TestTheLibraryGivesWhatItDoesInTheSandbox(t *testing.T) {
	want := `["2024-07-01T14:00:00+02:00","6afa9046a9579cad",true,true,[true,true,true,true]]`
	equal(t, send(caddistest.New(t), "", `{"do":"library"}`), want)
}

func TestBucketsConfigAndTheLog(t *testing.T) {
	host := caddistest.New(t)
	equal(t, send(host, "", `{"do":"count"}`)+send(host, "", `{"do":"count"}`), "12")
	equal(t, send(host, "", `{"do":"conflict"}`), "retry kv-conflict 0s")
	equal(t, ending(nil, counts.Delete("a b")), "retry kv-invalid 0s")
	equal(t, ending(nil, second(config.Require("n"))), "retry config-missing 0s")
	host.Config["n"] = "many"
	equal(t, ending(nil, second(config.Parse("n", strconv.Atoi, 1))), "retry config-invalid 0s")
	send(host, "", `{"do":"speak"}`)
	equal(t, host.Logs, []string{"info: logged"})
}

func TestOnlyOneWholeJSONValueIsRead(t *testing.T) {
	host := caddistest.New(t)
	for _, payload := range []string{"", `{"do":"none"} 1`, "{\"do\":\"\xff\"}"} {
		equal(t, send(host, "", payload), "reject invalid-json 0s")
	}
	equal(t, send(host, "", "\uFEFF{\"do\":\"none\"}\n"), "")
}

func TestStatusesAndFaultsHaveTheirOutcomes(t *testing.T) {
	host := caddistest.New(t)
	wait := caddis.Headers{{Name: "retry-after", Value: "30"}}
	host.Responses = []http.Response{{Status: 429, Headers: wait}, {Status: 500}}
	host.Replies = []requests.Reply{{Headers: caddis.Headers{{Name: "Nats-Service-Error-Code", Value: "503"}}}}
	host.Answers = []caddistest.Answer{{Part: "once"}, {Part: "once", SQLState: "23505"}, {Part: "child", SQLState: "23503"}}
	equal(t, send(host, "", `{"do":"fetch"}`), "unavailable http-429 30s")
	equal(t, send(host, "", `{"do":"fetch"}`), "retry http-500 0s")
	equal(t, send(host, "", `{"do":"ask"}`), "unavailable request-503 0s")
	equal(t, send(host, "", `{"do":"insert","then":"insert into child"}`), "retry sql-23503 0s")
	equal(t, len(host.Statements), 0)

	for _, area := range []string{"kv", "http", "requests", "sql"} {
		host.Faults[area] = caddistest.Unavailable
	}
	host.Faults["state"], host.Faults["timers"] = caddistest.Denied, caddistest.Denied
	for word, want := range map[string]string{
		"count": "unavailable kv-unavailable", "fetch": "unavailable http-unavailable",
		"ask": "unavailable request-unavailable", "insert": "unavailable sql-unavailable",
		"add": "retry state-denied", "timers": "retry timers-denied",
	} {
		equal(t, send(host, "", `{"do":"`+word+`"}`), want+" 0s")
	}
}

func TestEachValueIsScannedAsItWasSent(t *testing.T) {
	host := caddistest.New(t)
	for name, value := range values() {
		if name == "list" {
			continue // Only PostgreSQL puts its space back.
		}
		equal(t, second(database.Exec("select $1", value)), nil)
		sent := host.Statements[len(host.Statements)-1].Args
		back := reflect.New(reflect.TypeOf(value))
		equal(t, sql.Row{Columns: []string{name}, Values: sent}.Scan(back.Interface()), nil)
		equal(t, back.Elem().Interface(), value)
	}
	for _, value := range []any{nil, int64(300), "a"} {
		err := sql.Row{Columns: []string{"n"}, Values: []any{value}}.Scan(new(int8))
		equal(t, ending(nil, err), "retry sql-invalid-row 0s")
	}
}

func TestAColumnIsScannedAsDatabaseSQLWould(t *testing.T) {
	host, moment := caddistest.New(t), time.Unix(7, 0).UTC()
	host.Answers = []caddistest.Answer{{
		Columns: make([]string, 5),
		Rows:    [][]any{{map[string]int{"b": 2}, []byte("hi"), `\x41`, moment, 1e6}},
	}}
	var (
		object = map[string]int{"a": 1}
		text   string
		bytes  []byte
		at     standard.NullTime
		whole  int64
	)
	row, _ := database.First("select")
	equal(t, row.Values[3], "1970-01-01 00:00:07Z")
	equal(t, row.Scan(&object, &text, &bytes, &at, &whole), nil)
	equal(t, []any{object, text, string(bytes), at.Time, whole}, []any{map[string]int{"b": 2}, "hi", `\x41`, moment, int64(1e6)})
}

type tags []string

func (t tags) Value() (driver.Value, error) { return strings.Join(t, ","), nil }

func TestAnArgumentWritesItselfOrIsRefused(t *testing.T) {
	host := caddistest.New(t)
	equal(t, second(database.Exec("select", *big.NewInt(7), tags(nil), []tags{{"a", "b"}})), nil)
	equal(t, host.Statements[0].Args, []any{"7", "", `{"a,b"}`})
	type day time.Time
	equal(t, ending(nil, second(database.Exec("select", day{}))), "retry sql-invalid 0s")
}

func TestModifyCanLeaveAKeyAbsent(t *testing.T) {
	send(caddistest.New(t), "", `{"do":"count"}`)
	for range 2 {
		equal(t, second(kv.Modify(counts, "n", func(*int) error { return kv.ErrDelete })), nil)
		entry, _ := counts.Get("n")
		equal(t, entry == nil, true)
	}
}

func TestSlipsShowAsTheyWouldOnTheHost(t *testing.T) {
	host := caddistest.New(t)
	message := host.Message("in", "{}")
	for _, name := range []string{"", "a\n", "\x80"} {
		equal(t, ending(nil, message.CancelTimer(name)), "retry timers-invalid 0s")
	}
	host.Responses = []http.Response{{Status: 200}}
	equal(t, second(http.Send(http.Request{})), nil)
	equal(t, host.HTTPRequests[0].Method, "GET")

	defer func() { equal(t, strings.Contains(fmt.Sprint(recover()), "non-pointer"), true) }()
	t.Error(message.JSON(order{}))
}
