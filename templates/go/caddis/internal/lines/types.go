package main

import (
	"fmt"
	"go/ast"
	"strings"
)

// preparationsFor has encoding/json study, during init, the file's top-level types that have a `json`
// tag. It would otherwise do that in every call, since a reset makes it forget them.
func preparationsFor(file *ast.File) (insertions []insertion) {
	isGenerated := ast.IsGenerated(file)
	for _, declaration := range file.Decls {
		group, ok := declaration.(*ast.GenDecl)
		if !ok {
			continue
		}
		for _, spec := range group.Specs {
			named, ok := spec.(*ast.TypeSpec)
			if ok && named.TypeParams == nil && named.Name.Name != "_" && hasJSONTag(named) {
				call := fmt.Sprintf("_caddis.Prepare((*%s)(nil), %t)", named.Name.Name, isGenerated)
				insertions = append(insertions, insertion{group.End(), "; var _ = " + call})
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
