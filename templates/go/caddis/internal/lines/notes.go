package main

import (
	"fmt"
	"go/ast"
	"strings"
)

// A noter visits the body of a function with these results.
type noter struct {
	insertions *[]insertion
	results    *ast.FieldList
}

// notesFor passes each error that the file makes or returns through caddis.Note.
func notesFor(file *ast.File) []insertion {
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
	return insertions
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
