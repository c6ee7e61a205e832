// The {{name}} handler.
package main

import (
	"caddis"
	"caddis/config"
)

func init() { caddis.Handle(handle) }

// Go requires a main, but the host never calls it.
func main() {}

type Person struct {
	Name string `json:"name"`
}

func handle(message caddis.Message) ([]caddis.Output, error) {
	var person Person
	if err := message.JSON(&person); err != nil {
		return nil, err
	}
	if person.Name == "" {
		return nil, caddis.Reject("no-name", "the message has no name")
	}
	greeting := config.Get("greeting", "Hello") + ", " + person.Name
	output, err := caddis.JSON("greetings.new", map[string]string{"greeting": greeting})
	return []caddis.Output{output}, err
}
