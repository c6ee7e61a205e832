// Package requests asks the NATS services that the pipeline is allowed. A request is sent at once,
// even if the handler then fails.
package requests

import (
	"cmp"
	"strconv"

	"caddis"
	"caddis/internal/calls"
	"caddis/internal/codec"
	"caddis/internal/host"
)

// A Reply is a service's answer.
type Reply struct {
	Headers caddis.Headers
	Payload []byte
}

// Send sends a request and waits for the first reply. A reply with a Nats-Service-Error-Code is
// returned beside an error with a code such as "request-404". No reply and the codes 429, 502, 503
// and 504 mean unavailable, and other codes retry.
func Send(subject string, payload []byte, headers ...caddis.Header) (Reply, error) {
	reply, err := host.Get().Request(subject, headers, payload)
	if err != nil {
		return Reply{}, calls.Failure("request", "request on "+subject, err)
	}
	code := reply.Headers.Get("Nats-Service-Error-Code")
	if code == "" {
		return Reply(reply), nil
	}
	reason := cmp.Or(reply.Headers.Get("Nats-Service-Error"), "no reason")
	failure := caddis.Retry("request-"+code, "request on %s: error %s: %s", subject, code, reason)
	if status, err := strconv.Atoi(code); err == nil && calls.IsOutage(status) {
		failure.Outcome = caddis.OutcomeUnavailable
	}
	return Reply(reply), failure
}

// SendJSON is Send with a value as JSON.
func SendJSON(subject string, value any, headers ...caddis.Header) (Reply, error) {
	payload, err := calls.JSON(value)
	if err != nil {
		return Reply{}, err
	}
	return Send(subject, payload, headers...)
}

// JSON parses the payload into a pointer. Its error is a retry, since the message is not at fault.
func (r Reply) JSON(into any) error {
	if err := codec.Decode(r.Payload, into); err != nil {
		return caddis.Retry("request-invalid-reply", "the reply is not the expected JSON: %w", err)
	}
	return nil
}
