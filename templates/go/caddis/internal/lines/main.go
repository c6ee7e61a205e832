// Lines is a step of the build, which lets a failure name the author's own line.
//
// It copies the project's sources into the folder that it is given, with an overlay.json for
// `go build -overlay`. In the copies, each error that is made or returned passes through
// caddis.Note, which gives it back unchanged. No line moves. It also warns of calls that
// work in a unit test, and cannot in the sandbox.
package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"go/ast"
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
		noted := withNotes(path)
		if noted == nil {
			return nil
		}
		copies[path] = filepath.Join(folder, fmt.Sprint(len(copies), ".go"))
		return os.WriteFile(copies[path], noted, 0o600)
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

// A noter visits the body of a function with these results.
type noter struct {
	insertions *[]insertion
	results    *ast.FieldList
}

// withNotes returns nil for a file that needs none, or does not parse.
func withNotes(path string) []byte {
	source, _ := os.ReadFile(path)
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, path, source, parser.SkipObjectResolution)
	if err != nil {
		return nil
	}
	warnOfSystemCalls(file, positions)
	var insertions []insertion
	for _, declaration := range file.Decls {
		// Unwrap's line says nothing about a failure.
		function, ok := declaration.(*ast.FuncDecl)
		if ok && function.Body != nil && function.Name.Name != "Unwrap" {
			ast.Walk(noter{&insertions, function.Type.Results}, function.Body)
			continue
		}
		// An error at the top level is made in no call, but a function there runs in one.
		ast.Inspect(declaration, func(node ast.Node) bool {
			literal, ok := node.(*ast.FuncLit)
			if ok {
				ast.Walk(noter{insertions: &insertions}, literal)
			}
			return !ok
		})
	}
	if len(insertions) == 0 {
		return nil
	}
	insertions = append(insertions, insertion{file.Name.End(), `; import _caddis "caddis"`})
	slices.SortStableFunc(insertions, func(a, b insertion) int { return cmp.Compare(a.at, b.at) })
	var noted []byte
	copied := 0
	for _, it := range insertions {
		offset := int(it.at - file.FileStart)
		noted = append(append(noted, source[copied:offset]...), it.text...)
		copied = offset
	}
	return append(noted, source[copied:]...)
}

func (n noter) Visit(node ast.Node) ast.Visitor {
	switch node := node.(type) {
	case *ast.FuncLit:
		n.results = node.Type.Results
	case *ast.GoStmt:
		if function, ok := node.Call.Fun.(*ast.FuncLit); ok {
			*n.insertions = append(*n.insertions, insertion{function.Body.Lbrace + 1, "defer _caddis.ReportPanic();"})
		}
	case *ast.ReturnStmt:
		n.noteReturn(node)
	case *ast.CallExpr:
		if name := nameOf(node.Fun); name == "errors.New" || name == "fmt.Errorf" {
			n.surround(node, "_caddis.Note(", ")")
		}
	}
	return n
}

func (n noter) noteReturn(statement *ast.ReturnStmt) {
	count, given := n.results.NumFields(), statement.Results
	if count == 0 {
		return
	}
	last := n.results.List[len(n.results.List)-1]
	switch {
	case nameOf(last.Type) != "error":
	case len(given) == count:
		if err := given[count-1]; isSentinel(err) {
			n.surround(err, "_caddis.NoteAgain(", ")")
		} else if nameOf(err) != "nil" {
			n.surround(err, "_caddis.Note(", ")")
		}
	case len(given) == 1 && count <= 3:
		n.surround(given[0], fmt.Sprintf("_caddis.Note%d(", count), ")")
	case len(given) == 0 && len(last.Names) > 0:
		if name := last.Names[len(last.Names)-1].Name; name != "_" {
			n.surround(statement, "{ _caddis.Note("+name+"); ", " }")
		}
	}
}

func (n noter) surround(node ast.Node, before, after string) {
	*n.insertions = append(*n.insertions, insertion{node.Pos(), before}, insertion{node.End(), after})
}

// nameOf returns "name" or "package.Name", and "" for any other expression.
func nameOf(expression ast.Expr) string {
	switch it := expression.(type) {
	case *ast.Ident:
		return it.Name
	case *ast.SelectorExpr:
		return nameOf(it.X) + "." + it.Sel.Name
	}
	return ""
}

// isSentinel goes by Go's custom for their names, as in ErrClosed, errEmpty and io.EOF.
func isSentinel(expression ast.Expr) bool {
	name := nameOf(expression)
	name = strings.ToLower(name[strings.LastIndex(name, ".")+1:])
	return name == "eof" || (strings.HasPrefix(name, "err") && name != "err")
}

const (
	noFiles   = "a handler has no files; use //go:embed"
	noSockets = "a handler has no sockets; use caddis/http"
)

var needTheSystem = []struct{ path, names, advice string }{
	{"os", "Open OpenFile ReadFile ReadDir Create WriteFile", noFiles},
	{"os", "Getenv LookupEnv", "a handler has no environment; use caddis/config"},
	{"net", "Dial DialTimeout Listen", noSockets},
	{"net/http", "Get Head Post PostForm Client DefaultClient", noSockets},
}

// warnOfSystemCalls does not fail the build, since the code may expect the error.
func warnOfSystemCalls(file *ast.File, positions *token.FileSet) {
	advice := map[string]string{}
	for _, imported := range file.Imports {
		for _, need := range needTheSystem {
			if imported.Path.Value != `"`+need.path+`"` {
				continue
			}
			local := cmp.Or(imported.Name, ast.NewIdent(filepath.Base(need.path))).Name
			for _, name := range strings.Fields(need.names) {
				advice[local+"."+name] = need.advice
			}
		}
	}
	ast.Inspect(file, func(node ast.Node) bool {
		if use, ok := node.(*ast.SelectorExpr); ok && advice[nameOf(use)] != "" {
			at := positions.Position(use.Pos())
			fmt.Fprintf(os.Stderr, "warning: %s: %s: %s\n", at, nameOf(use), advice[nameOf(use)])
		}
		return true
	})
}
