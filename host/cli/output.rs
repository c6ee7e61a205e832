//! Writes to standard output, and fails where `println!` would panic.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal as _, Stdout, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::model::text::{self, Line};
use crate::rehearse::difference::Change;

/// How much of a payload a command shows among other things.
pub const SHOWN_PAYLOAD_BYTES: usize = 4_000;

pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// One object on one line.
pub fn json(value: &impl Serialize) -> io::Result<()> {
    write_json(&mut io::stdout(), value)
}

pub fn report(as_json: bool, result: &serde_json::Value, text: String) -> io::Result<()> {
    if as_json { json(result) } else { line(text) }
}

/// As they are, except to a terminal, which would act on escape codes in them.
pub fn bytes(bytes: &[u8]) -> io::Result<()> {
    if io::stdout().is_terminal() {
        return bytes.split(|byte| *byte == b'\n').try_for_each(|it| line(text::escaped(it)));
    }
    io::stdout().write_all(bytes)?;
    io::stdout().flush()
}

/// For output of any length. A terminal gets each line at once, and anything else large blocks.
pub fn bulk() -> BufWriter<Stdout> {
    BufWriter::with_capacity(if io::stdout().is_terminal() { 0 } else { 64 << 10 }, io::stdout())
}

/// JSON leaves some characters as they are that a terminal acts on.
pub fn write_json(writer: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut json = serde_json::to_string(value)?;
    if !json.is_ascii() || json.contains('\x7f') {
        let mut safe = String::new();
        for c in json.chars() {
            match text::is_active(c) {
                true => safe.push_str(&format!("\\u{:04x}", u32::from(c))),
                false => safe.push(c),
            }
        }
        json = safe;
    }
    json.push('\n');
    writer.write_all(json.as_bytes())
}

/// Aligns the columns. Cells may hold any text.
pub fn table(
    header: &[&str],
    rows: impl IntoIterator<Item = impl AsRef<[String]>>,
) -> io::Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(
        rows.into_iter()
            .map(|row| Vec::from_iter(row.as_ref().iter().map(|cell| Line(cell).to_string()))),
    );
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    line(table.trim_fmt())
}

/// A long list, which is printed as several tables so that memory stays small.
pub struct Rows<'a> {
    header: &'a [&'a str],
    rows: Vec<Vec<String>>,
}

impl<'a> Rows<'a> {
    pub fn new(header: &'a [&'a str]) -> Self {
        Self { header, rows: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() == 1_000
    }

    pub fn push(&mut self, row: Vec<String>) -> io::Result<()> {
        if self.is_full() {
            self.flush()?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if self.is_empty() { Ok(()) } else { table(self.header, self.rows.drain(..)) }
    }
}

/// Each place, and under it what the two sides have there.
pub fn changes(changes: &[Change], [old_label, new_label]: [&str; 2]) -> io::Result<()> {
    const MAX_SHOWN: usize = 20;
    for Change { at, old, new } in changes.iter().take(MAX_SHOWN) {
        line(format!("      {}", Line(at)))?;
        for (label, side) in [(old_label, old), (new_label, new)] {
            line(format!("        {label} {}", Line(side.as_deref().unwrap_or("(nothing)"))))?;
        }
    }
    match changes.len().saturating_sub(MAX_SHOWN) {
        0 => Ok(()),
        more => line(format!("      and {more} more")),
    }
}
