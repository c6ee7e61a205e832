// Package sql runs statements in the PostgreSQL databases that the pipeline is allowed. A call's
// statements are one transaction, which commits only if the handler succeeds. A statement that the
// database refuses is undone alone, so the handler may go on.
package sql

import (
	"errors"
	"fmt"
	"strings"

	"caddis"
	"caddis/internal/calls"
	"caddis/internal/host"
	"caddis/internal/values"
)

// A Database is named as in the config. The args of its methods are $1, $2 and so on.
type Database string

// A Row has nil, bool, int64, float64, string and []byte among its Values. A column of any other
// type is a string, in PostgreSQL's notation.
type Row struct {
	Columns []string
	Values  []any
}

// JSON marks V as a json or jsonb value. That is needed only where V is not a map or a struct. For
// [Row.Scan], V is a pointer.
type JSON = values.JSON

// A Refusal is in the chain of a statement that the database refused.
type Refusal struct{ SQLState, Reason string }

func (r *Refusal) Error() string { return r.Reason }

// IsUniqueViolation reports whether a unique index or a primary key refused a statement.
func IsUniqueViolation(err error) bool {
	var refusal *Refusal
	return errors.As(err, &refusal) && refusal.SQLState == "23505"
}

// Exec runs a statement, and returns how many rows it changed.
func (d Database) Exec(statement string, args ...any) (int64, error) {
	rows, err := d.run(statement, args)
	return rows.Affected, err
}

// Query runs a statement, and returns its rows.
func (d Database) Query(statement string, args ...any) ([]Row, error) {
	result, err := d.run(statement, args)
	var rows []Row
	for _, row := range result.Values {
		rows = append(rows, Row{result.Columns, row})
	}
	return rows, err
}

// First runs a statement, and returns its first row, or nil if it has none.
func (d Database) First(statement string, args ...any) (*Row, error) {
	rows, err := d.Query(statement, args...)
	if len(rows) == 0 {
		return nil, err
	}
	return &rows[0], nil
}

// Scan copies the columns into one pointer each. A column that may be null needs a pointer to a
// pointer, a slice, a map, or a Scanner such as database/sql's Null.
func (r Row) Scan(into ...any) error {
	if len(into) != len(r.Values) {
		return caddis.Retry("sql-invalid-row", "the row has %d columns, not %d", len(r.Values), len(into))
	}
	for index, value := range r.Values {
		if err := scan(value, into[index]); err != nil {
			return caddis.Retry("sql-invalid-row", "column %q: %w", r.Columns[index], err)
		}
	}
	return nil
}

func (d Database) run(statement string, args []any) (host.Rows, error) {
	about, parameters := fmt.Sprintf("database %q", string(d)), make([]any, len(args))
	for index, arg := range args {
		var err error
		if parameters[index], err = values.Encode(arg); err != nil {
			return host.Rows{}, caddis.Retry("sql-invalid", "%s: $%d: %w", about, index+1, err)
		}
	}
	rows, err := host.Get().Query(string(d), statement, parameters)
	switch {
	case err == nil:
		return rows, nil
	case err.Kind != host.Refused:
		return rows, calls.Failure("sql", about, err)
	}
	failure := caddis.Retry("sql-"+err.SQLState, "%s: %w", about, &Refusal{err.SQLState, err.Detail})
	if isBadData(err.SQLState) {
		failure.Outcome = caddis.OutcomeReject
	}
	return rows, failure
}

// isBadData reports a value that does not fit, or a broken constraint. A foreign key is left out,
// since another message may yet add or remove the row that it is about.
func isBadData(state string) bool {
	isAboutData := strings.HasPrefix(state, "22") || strings.HasPrefix(state, "23")
	return isAboutData && state != "23001" && state != "23503"
}
