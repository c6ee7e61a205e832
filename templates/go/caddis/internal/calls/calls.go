// Package calls has what the packages that reach outside a handler share.
package calls

import (
	"caddis"
	"caddis/internal/host"
)

// Failure gives the host's refusal its outcome, and a code such as "kv-denied".
func Failure(area, about string, err *host.Error) *caddis.Failure {
	failure := caddis.Retry(area+"-"+err.Kind, "%s: %s", about, err.Detail)
	if err.Kind == host.Unavailable {
		failure.Outcome = caddis.OutcomeUnavailable
	}
	return failure
}

// IsOutage reports whether a status says that the service is down or overloaded.
func IsOutage(status int) bool { return status == 429 || (status >= 502 && status <= 504) }

// JSON encodes a value, or fails with the code "json-encode".
func JSON(value any) ([]byte, error) {
	output, err := caddis.JSON("", value)
	return output.Payload, err
}
