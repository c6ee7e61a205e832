package main

import (
	"testing"

	"caddis"
	"caddis/caddistest"
)

func TestTakesTheGreetingFromConfig(t *testing.T) {
	host := caddistest.New(t)
	host.Config["greeting"] = "Ahoy"

	outputs, err := handle(host.Message("names.new", `{"name": "Ada"}`))
	if err != nil {
		t.Fatal(err)
	}
	if got, want := string(outputs[0].Payload), `{"greeting":"Ahoy, Ada"}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestRejectsAMessageWithoutAName(t *testing.T) {
	host := caddistest.New(t)

	_, err := handle(host.Message("names.new", `{}`))
	if failure := caddis.AsFailure(err); failure == nil || failure.Code != "no-name" {
		t.Errorf("got %v, want the code no-name", err)
	}
}
