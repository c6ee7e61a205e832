//! Which statements a handler may send.
//!
//! The protocol takes one statement at a time, and inside a transaction block neither `DO` nor
//! `CALL` can commit. So only a statement's first words can end the transaction.

use crate::model::{SqlError, SqlValue};

const MAX_BYTES: usize = 16 << 20;
/// The protocol counts them in 16 bits.
const MAX_PARAMETERS: usize = u16::MAX as usize;

pub fn check(statement: &str, parameters: &[SqlValue]) -> Result<(), SqlError> {
    let (first, rest) = next_word(statement.as_bytes());
    let is = |word: &[u8], known: &[&str]| {
        known.iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()))
    };
    let controls = ["begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release"];
    let problem = if is(first, &controls)
        || is(first, &["prepare"]) && is(next_word(rest).0, &["transaction"])
    {
        "a handler cannot begin or end a transaction, or use savepoints; Caddis commits when the \
         call succeeds, and undoes a refused statement by itself"
    } else if is(first, &["copy"]) {
        "COPY is not available; insert many rows with `unnest` and array parameters"
    } else if statement.contains('\0') {
        "the statement has a NUL character; pass such data as a parameter of bytes"
    } else if parameters.len() > MAX_PARAMETERS {
        "a statement may have 65,535 parameters; pass arrays in their place"
    } else if statement.len() + parameters.iter().map(SqlValue::weight).sum::<usize>() > MAX_BYTES {
        "the statement and its parameters take more than 16 MiB; split it"
    } else {
        return Ok(());
    };
    Err(SqlError::Invalid(problem.into()))
}

/// The first run of letters outside comments, and what follows it. It passes over more than the
/// server would, which at worst refuses a statement that is a syntax error anyway.
fn next_word(mut text: &[u8]) -> (&[u8], &[u8]) {
    let mut depth = 0_usize;
    loop {
        text = match text {
            [b'/', b'*', rest @ ..] => {
                depth += 1;
                rest
            }
            [b'*', b'/', rest @ ..] if depth > 0 => {
                depth -= 1;
                rest
            }
            [b'-', b'-', ..] if depth == 0 => {
                &text[memchr::memchr2(b'\n', b'\r', text).unwrap_or(text.len())..]
            }
            [first, rest @ ..] if depth > 0 || !first.is_ascii_alphabetic() => rest,
            _ => break,
        };
    }
    let is_end = |byte: &u8| !byte.is_ascii_alphabetic() && *byte != b'_';
    text.split_at(text.iter().position(is_end).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_end_of_a_transaction_behind_anything_that_the_server_skips() {
        for statement in [
            "COMMIT",
            "\x0b\x0c ;; End/**/work",
            "/* a /* nested */ select */rollback to x",
            "-- select\rABORT",
            "--\n/*/ select */ commit and chain",
            "prepare /* x */ TRANSACTION'a'",
            "release caddis",
            "copy t from stdin",
            "select '\0'",
        ] {
            assert!(check(statement, &[]).is_err(), "{statement}");
        }
        for statement in [
            "select 'commit'",
            "/* commit */ (select 1)",
            "prepare transaction_a as select 1",
            "",
            "/*",
        ] {
            assert_eq!(check(statement, &[]), Ok(()), "{statement}");
        }
    }

    #[test]
    fn bounds_the_parameters() {
        assert_eq!(check("", &vec![SqlValue::Null; MAX_PARAMETERS]), Ok(()));
        assert!(check("", &vec![SqlValue::Null; MAX_PARAMETERS + 1]).is_err());
        assert!(check("", &[SqlValue::Bytes(vec![0; MAX_BYTES])]).is_err());
    }
}
