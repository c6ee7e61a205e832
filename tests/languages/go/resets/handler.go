// A handler that shows what a call can see of earlier ones. The config's `init` says what init keeps.
package main

import (
	secure "crypto/rand"
	"fmt"
	"hash/maphash"
	older "math/rand"
	"math/rand/v2"
	"time"
	_ "unsafe"

	"caddis"
	"caddis/config"
)

var (
	calls int
	kept  *rand.Rand
)

// Some popular packages draw their numbers like this.
//
//go:linkname cheaprand runtime.cheaprand
func cheaprand() uint32

func init() {
	caddis.Handle(handle)
	var seed [32]byte
	switch config.Get("init", "nothing") {
	case "nothing":
		return
	case "the time":
		copy(seed[:], fmt.Sprint(time.Now().UnixNano()))
	case "math/rand":
		copy(seed[:], fmt.Sprint(older.Int()))
	case "math/rand/v2":
		copy(seed[:], fmt.Sprint(rand.Int()))
	case "maphash":
		copy(seed[:], fmt.Sprint(new(maphash.Hash).Sum64()))
	case "a seed":
		copy(seed[:], fmt.Sprint(maphash.String(maphash.MakeSeed(), "a")))
	case "crypto/rand":
		copy(seed[:], secure.Text())
	}
	kept = rand.New(rand.NewChaCha8(seed))
}

func main() {}

type tagged struct {
	A, B, C, D int `json:",omitempty"`
}

// encode writes an empty object, from a type that the build can prepare or from one that it cannot.
func encode(kind string) ([]caddis.Output, error) {
	var value any = tagged{}
	if kind == "local" {
		type local tagged
		value = local{}
	}
	output, err := caddis.JSON("out.seen", value)
	return []caddis.Output{output}, err
}

func handle(message caddis.Message) ([]caddis.Output, error) {
	calls++
	var text string
	if err := message.JSON(&text); err != nil {
		return nil, err
	}
	if text == "local" || text == "top-level" {
		return encode(text)
	}
	keys, order := map[int]bool{}, []int{}
	for key := range 100 {
		keys[key] = true
	}
	for key := range keys {
		order = append(order, key)
	}
	drawn := []any{older.Int(), rand.Int(), secure.Text(), new(maphash.Hash).Sum64(), order, [2]uint32{cheaprand(), cheaprand()}}
	if kept != nil {
		drawn = append(drawn, kept.Int())
	}
	output, err := caddis.JSON("out.seen", map[string]any{"calls": calls, "drawn": drawn, "length": len(text)})
	return []caddis.Output{output}, err
}
