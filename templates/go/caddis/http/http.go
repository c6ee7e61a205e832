// Package http sends requests to the origins that the pipeline is allowed. Redirects are returned,
// not followed. The sandbox has no sockets, so net/http's own client does not work there.
package http

import (
	"cmp"
	"net/url"
	"strconv"
	"strings"
	"time"

	"caddis"
	"caddis/internal/calls"
	"caddis/internal/codec"
	"caddis/internal/host"
)

// A Request is one whole request. An empty Method means GET.
type Request struct {
	Method, URL string
	Headers     caddis.Headers
	Body        []byte
}

// A Response is one whole answer, with its body decoded.
type Response struct {
	Status  int
	Headers caddis.Headers
	Body    []byte
}

// Get sends a GET request.
func Get(url string, headers ...caddis.Header) (Response, error) {
	return Send(Request{Method: "GET", URL: url, Headers: headers})
}

// PostJSON sends a value as JSON, with a Content-Type unless the headers have one.
func PostJSON(url string, value any, headers ...caddis.Header) (Response, error) {
	body, err := calls.JSON(value)
	if err != nil {
		return Response{}, err
	}
	request := Request{"POST", url, append(caddis.Headers{}, headers...), body}
	if request.Headers.Get("Content-Type") == "" {
		request.Headers.Add("Content-Type", "application/json")
	}
	return Send(request)
}

// Bearer returns an Authorization header.
func Bearer(token string) caddis.Header {
	return caddis.Header{Name: "Authorization", Value: "Bearer " + token}
}

// Send sends a request and waits for the response. With no answer, or the status 429, 502, 503 or
// 504, the error means unavailable, and any response is returned beside it. Every other status is
// no error: see [Response.Err].
func Send(request Request) (Response, error) {
	request.Method = cmp.Or(request.Method, "GET")
	answer, err := host.Get().HTTP(host.Request(request))
	response := Response(answer)
	switch {
	case err != nil:
		return response, calls.Failure("http", request.about(), err)
	case calls.IsOutage(response.Status):
		return response, response.failure(request.about())
	default:
		return response, nil
	}
}

// about names only the host, since any other part of a URL may hold a token.
func (r Request) about() string {
	if parsed, err := url.Parse(r.URL); err == nil {
		return r.Method + " to " + parsed.Host
	}
	return "an HTTP request"
}

// Err returns nil for a status in 2xx, and otherwise a failure with a code such as "http-500".
func (r Response) Err() error {
	if r.Status >= 200 && r.Status <= 299 {
		return nil
	}
	return r.failure("an HTTP request")
}

// JSON parses the body into a pointer. Its error is a retry, since the message is not at fault.
func (r Response) JSON(into any) error {
	if err := codec.Decode(r.Body, into); err != nil {
		return caddis.Retry("http-invalid-body", "the response is not the expected JSON: %w", err)
	}
	return nil
}

func (r Response) failure(about string) error {
	failure := caddis.Retry("http-"+strconv.Itoa(r.Status), "%s got status %d", about, r.Status)
	if calls.IsOutage(r.Status) {
		failure.Outcome = caddis.OutcomeUnavailable
	}
	failure.RetryAfter = r.retryAfter()
	return failure
}

// retryAfter reads Retry-After, as seconds or as a date that is still to come.
func (r Response) retryAfter() time.Duration {
	value := strings.TrimSpace(r.Headers.Get("Retry-After"))
	if seconds, err := strconv.ParseUint(value, 10, 64); err == nil {
		return time.Duration(min(seconds, 1<<32)) * time.Second
	}
	for _, layout := range []string{time.RFC1123, time.RFC850, time.ANSIC} {
		if date, err := time.Parse(layout, value); err == nil {
			return max(date.Sub(host.Get().Now()), 0)
		}
	}
	return 0
}
