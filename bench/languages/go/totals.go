// The benchmark's handler: the work of bench/guest, in Go.
package main

import (
	"strings"

	"caddis"
)

type order struct {
	ID    string
	Items []struct {
		Quantity  int64
		UnitCents int64 `json:"unit_cents"`
	}
}

type priced struct {
	ID         string `json:"id"`
	TotalCents int64  `json:"total_cents"`
}

func init() { caddis.Handle(handle) }

func main() {}

func handle(message caddis.Message) ([]caddis.Output, error) {
	var order order
	if err := message.JSON(&order); err != nil {
		return nil, err
	}
	result := priced{ID: order.ID}
	for _, item := range order.Items {
		result.TotalCents += item.Quantity * item.UnitCents
	}
	if !strings.HasSuffix(message.Subject, "transform") {
		return nil, nil
	}
	output, err := caddis.JSON("out.priced", result)
	return []caddis.Output{output}, err
}
