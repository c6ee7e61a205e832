// Package log writes lines to the host's log. Its functions format as [fmt.Sprintf] does.
package log

import (
	"fmt"

	"caddis/internal/host"
)

// Tracef logs at the level trace.
func Tracef(format string, args ...any) { host.Get().Log(0, fmt.Sprintf(format, args...)) }

// Debugf logs at the level debug.
func Debugf(format string, args ...any) { host.Get().Log(1, fmt.Sprintf(format, args...)) }

// Infof logs at the level info.
func Infof(format string, args ...any) { host.Get().Log(2, fmt.Sprintf(format, args...)) }

// Warnf logs at the level warn.
func Warnf(format string, args ...any) { host.Get().Log(3, fmt.Sprintf(format, args...)) }

// Errorf logs at the level error.
func Errorf(format string, args ...any) { host.Get().Log(4, fmt.Sprintf(format, args...)) }
