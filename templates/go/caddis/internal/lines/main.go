// Lines is a step of the build, which lets a failure name the author's own line.
//
// It copies the project's sources into the folder that it is given, with an overlay.json for
// `go build -overlay`. In the copies, each error that is made or returned passes through
// caddis.Note, which gives it back unchanged. No line moves. It also has the project's JSON types
// prepared during init, and warns of calls that work in a unit test but cannot in the sandbox.
package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

func main() {
	if err := writeOverlay(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func writeOverlay(folder string) error {
	copies := map[string]string{}
	err := filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		// The compiler reports what it needs and cannot read.
		if err != nil || path == "." {
			return nil
		}
		if entry.IsDir() && !isOwnFolder(path) {
			return filepath.SkipDir
		}
		if !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return nil
		}
		edited := edit(path)
		if edited == nil {
			return nil
		}
		copies[path] = filepath.Join(folder, fmt.Sprint(len(copies), ".go"))
		return os.WriteFile(copies[path], edited, 0o600)
	})
	if err != nil {
		return err
	}
	overlay, err := json.Marshal(map[string]any{"Replace": copies})
	return cmp.Or(err, os.WriteFile(filepath.Join(folder, "overlay.json"), overlay, 0o600))
}

// isOwnFolder reports whether a folder belongs to the project's module.
func isOwnFolder(path string) bool {
	_, noModule := os.Stat(filepath.Join(path, "go.mod"))
	name := filepath.Base(path)
	return noModule != nil && name[0] != '.' && name != "vendor" && name != "node_modules"
}

type insertion struct {
	at   token.Pos
	text string
}

// edit returns nil for a file that needs no change, or does not parse.
func edit(path string) []byte {
	source, _ := os.ReadFile(path)
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, path, source, parser.SkipObjectResolution|parser.ParseComments)
	if err != nil {
		return nil
	}
	warnOfSystemCalls(file, positions)
	insertions := append(notesFor(file), preparationsFor(file)...)
	if len(insertions) == 0 {
		return nil
	}
	insertions = append(insertions, insertion{file.Name.End(), `; import _caddis "caddis"`})
	slices.SortStableFunc(insertions, func(a, b insertion) int { return cmp.Compare(a.at, b.at) })
	var edited []byte
	copied := 0
	for _, it := range insertions {
		offset := int(it.at - file.FileStart)
		edited = append(append(edited, source[copied:offset]...), it.text...)
		copied = offset
	}
	return append(edited, source[copied:]...)
}
