// Package entropy keeps random numbers from repeating, though the host puts the instance back after
// each call as it was at the end of init.
//
// Go seeds its generator once, as it starts. So `caddis wrap` turns the calls of that generator into
// calls of Draw and Scatter. Both may run before this package's own init.
package entropy

import (
	"math/rand/v2"
	"sync"
	"unsafe"
)

//go:wasmimport wasi_snapshot_preview1 random_get
//go:noescape
func random(to *byte, size uint32) uint32

//go:wasmimport entropy hash-seed
func hashSeed() uint64

var drawn struct {
	sync.Mutex
	generator *rand.ChaCha8
}

// Draw serves math/rand. It asks the host for a seed when it is first used, and the host never
// resets an instance that asked during init. So no number that init has kept is used twice.
//
//go:noinline
func Draw() uint64 {
	drawn.Lock()
	defer drawn.Unlock()
	if drawn.generator == nil {
		var seed [32]byte
		random(unsafe.SliceData(seed[:]), uint32(len(seed)))
		drawn.generator = rand.NewChaCha8(seed)
	}
	return drawn.generator.Uint64()
}

var scattered uint64

// Scatter serves the runtime, for hash seeds and the order of maps. It is SplitMix64.
//
//go:noinline
//go:nosplit
func Scatter() uint64 {
	if scattered == 0 {
		scattered = hashSeed()
	}
	scattered += 0x9e3779b97f4a7c15
	mixed := (scattered ^ scattered>>30) * 0xbf58476d1ce4e5b9
	mixed = (mixed ^ mixed>>27) * 0x94d049bb133111eb
	return mixed ^ mixed>>31
}

// Renew must begin each call.
func Renew() { scattered = 0 }

func init() {
	// The runtime has not used Scatter, so its calls were not turned, as when a build strips the
	// functions' names. Drawing a number rules out resets. It also keeps both functions linked.
	if scattered == 0 {
		Draw()
		Scatter()
	}
}
