// The benchmark's work on nats.go, in the shape of the tuned Rust worker: raw pulls, one
// subscription, a ring of pending acks, and no goroutine, channel or timer for any message.
package main

import (
	"fmt"
	"log"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/valyala/fastjson"
)

const (
	maxInFlight = 16_000
	// A server drops a client for which it holds 64 MiB.
	maxBytesInFlight = 16 << 20
)

type worker struct {
	connection *nats.Conn
	inbox      string
	parser     fastjson.Parser
	arena      fastjson.Arena
	output     nats.Msg
	// The reply subjects of outputs, and for each the ack that waits for its confirmation.
	replies, acks []string
	sent, open    int
	// How many messages may be open.
	window int
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func (w *worker) fill() {
	for pull := w.window / 4; w.open+pull <= w.window; w.open += pull {
		request := fmt.Appendf(nil, `{"batch":%d}`, pull)
		check(w.connection.PublishRequest("$JS.API.CONSUMER.MSG.NEXT.IN.p", w.inbox+"pull", request))
	}
}

func (w *worker) ack(subject string) {
	check(w.connection.Publish(subject, nil))
	w.open--
	w.fill()
}

func (w *worker) receive(message *nats.Msg) {
	document := must(w.parser.ParseBytes(message.Data))
	if slot, isConfirmation := strings.CutPrefix(message.Subject, w.inbox); isConfirmation {
		if document.GetUint64("seq") == 0 {
			log.Fatalf("an output was refused: %s", message.Data)
		}
		w.ack(w.acks[must(strconv.Atoi(slot))])
		return
	}
	w.window = min(maxInFlight, maxBytesInFlight/len(message.Data))
	total := 0
	for _, item := range document.GetArray("items") {
		total += item.GetInt("quantity") * item.GetInt("unit_cents")
	}
	if !strings.HasSuffix(message.Subject, "transform") {
		w.ack(message.Reply)
		return
	}
	w.arena.Reset()
	priced := w.arena.NewObject()
	priced.Set("id", document.Get("id"))
	priced.Set("total_cents", w.arena.NewNumberInt(total))

	// The input's sequence and time make the output's id.
	tokens := strings.Split(message.Reply, ".")
	w.output.Header[nats.MsgIdHdr][0] = "p." + tokens[5] + "." + tokens[7]
	w.sent = (w.sent + 1) % len(w.acks)
	w.acks[w.sent] = message.Reply
	w.output.Reply = w.replies[w.sent]
	w.output.Data = priced.MarshalTo(w.output.Data[:0])
	check(w.connection.PublishMsg(&w.output))
}

func main() {
	// One thread is the faster here: the broker needs the other core.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(800)
	w := worker{
		window:     100,
		connection: must(nats.Connect(os.Getenv("NATS_URL"))),
		inbox:      nats.NewInbox() + ".",
		output:     nats.Msg{Subject: "out.priced", Header: nats.Header{nats.MsgIdHdr: {""}}},
		acks:       make([]string, 2*maxInFlight),
	}
	for slot := range w.acks {
		w.replies = append(w.replies, w.inbox+strconv.Itoa(slot))
	}
	messages := make(chan *nats.Msg, 2*maxInFlight)
	must(w.connection.ChanSubscribe(w.inbox+"*", messages))
	w.fill()
	for message := range messages {
		w.receive(message)
	}
}
