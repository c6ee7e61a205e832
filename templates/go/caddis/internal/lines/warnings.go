package main

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/token"
	"os"
	"path/filepath"
	"strings"
)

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
