//! The statement that the handler and the native worker both run, with a subject and a payload.

pub const INSERT: &str = "INSERT INTO orders (subject, body) VALUES ($1, $2)";
