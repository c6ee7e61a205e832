package main

import (
	"go/ast"
	"strings"
)

// Generated code may have thousands, and an init that allocates several megabytes rules out resets.
const maxPrepared = 100

// A preparer has encoding/json study the project's types during init. It would otherwise do that
// in every call, since a reset makes it forget them.
type preparer struct{ count int }

// prepare takes the file's top-level types that have a `json` tag.
func (p *preparer) prepare(file *ast.File) (insertions []insertion) {
	for _, declaration := range file.Decls {
		group, ok := declaration.(*ast.GenDecl)
		if !ok {
			continue
		}
		for _, spec := range group.Specs {
			named, ok := spec.(*ast.TypeSpec)
			if ok && named.TypeParams == nil && named.Name.Name != "_" && hasJSONTag(named) && p.count < maxPrepared {
				p.count++
				insertions = append(insertions, insertion{group.End(), "; var _ = _caddis.Prepare[" + named.Name.Name + "]()"})
			}
		}
	}
	return insertions
}

func hasJSONTag(named *ast.TypeSpec) (has bool) {
	ast.Inspect(named.Type, func(node ast.Node) bool {
		if field, ok := node.(*ast.Field); ok && field.Tag != nil {
			has = has || strings.Contains(field.Tag.Value, "json:")
		}
		return !has
	})
	return has
}
