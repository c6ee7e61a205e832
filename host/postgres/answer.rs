//! Reads the answer to one exchange, within limits.

use std::fmt;
use std::io;

use fallible_iterator::FallibleIterator as _;
use postgres_protocol::Oid;
use postgres_protocol::message::backend::{DataRowBody, ErrorResponseBody, Message};

use super::connection::Connection;
use super::values;
use crate::model::{Room, Rows, SqlValue, text};

/// Room is asked for in steps of this size.
const STEP_BYTES: usize = 64 << 10;
/// For an exchange of the host's own, which may set off a trigger's long error.
const USUAL_BYTES: usize = 1 << 20;
const REASON_BYTES: usize = 1_000;

#[derive(Default)]
pub struct Answer {
    /// Of the statement that was described.
    pub rows: Rows,
    /// How many statements have succeeded.
    pub completed: usize,
    /// Whether one of them says that it has committed.
    pub has_committed: bool,
    /// A statement has more rows than were asked for.
    pub is_cut_short: bool,
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Debug, Default)]
pub struct Refusal {
    pub sqlstate: String,
    pub reason: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("{0}")]
    Refused(Refusal),
    #[error("{0}")]
    Lost(#[from] io::Error),
    #[error("its answer is too large")]
    TooLarge,
}

impl Refusal {
    pub fn of(error: &ErrorResponseBody) -> io::Result<Self> {
        let (mut refusal, mut fields) = (Self::default(), error.fields());
        while let Some(field) = fields.next()? {
            let value = || text::clip(&String::from_utf8_lossy(field.value_bytes()), REASON_BYTES);
            match field.type_() {
                b'C' => refusal.sqlstate = value(),
                b'M' => refusal.reason = value(),
                // Its detail and its hint.
                b'D' | b'H' if refusal.reason.len() < 2 * REASON_BYTES => {
                    refusal.reason = format!("{}; {}", refusal.reason, value());
                }
                _ => {}
            }
        }
        Ok(refusal)
    }

    /// Whether any statement would have met it: the server is going down, is out of room or takes
    /// no writes.
    pub fn is_outage(&self) -> bool {
        let is_of = |class: &&str| self.sqlstate.starts_with(class);
        // A wrong number of parameters is 08P01, and a query that spills too much is 53400.
        ["08", "53", "57P", "58", "25006"].iter().any(is_of)
            && !matches!(&*self.sqlstate, "08P01" | "53400")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl Connection {
    /// Sends what is queued, and reads up to the end of the first exchange that is open.
    pub async fn answer(
        &mut self,
        most_bytes: usize,
        room: Option<&dyn Room>,
    ) -> Result<Answer, Trouble> {
        let mut answer = Answer::default();
        match self.read(&mut answer, most_bytes, room).await {
            Ok(()) => Ok(answer),
            Err(trouble) => {
                self.is_spoilt = true;
                // A server says why it hangs up.
                let last_words = answer.refusal.map(|it| io::Error::other(it.reason).into());
                Err(last_words.unwrap_or(trouble))
            }
        }
    }

    pub async fn short_answer(&mut self) -> Result<Answer, Trouble> {
        self.answer(USUAL_BYTES, None).await
    }

    /// Runs a statement of the host's own, behind any that are queued.
    pub async fn run(&mut self, statement: &str, parameters: &[SqlValue]) -> Result<Rows, Trouble> {
        self.queue(statement, parameters, Some(0));
        self.sync();
        self.short_answer().await?.into_rows()
    }

    async fn read(
        &mut self,
        answer: &mut Answer,
        most_bytes: usize,
        room: Option<&dyn Room>,
    ) -> Result<(), Trouble> {
        let (mut types, mut kept, mut covered) = (Vec::new(), 0_usize, STEP_BYTES);
        let mut is_described = false;
        loop {
            let length = self.peek().await?;
            let needed = kept.saturating_add(length);
            if needed > most_bytes {
                return Err(Trouble::TooLarge);
            }
            if let Some(room) = room.filter(|_| needed > covered) {
                // The message and its values are in memory together.
                room.make(needed - covered + length + STEP_BYTES).await;
                covered = needed + STEP_BYTES;
            }
            match self.next().await? {
                Message::RowDescription(description) => {
                    let columns =
                        description.fields().map(|it| Ok((it.name().to_owned(), it.type_oid())));
                    (answer.rows.columns, types) = columns.unzip()?;
                    is_described = true;
                }
                Message::DataRow(row) if is_described => {
                    let row = decode(&row, &types)?;
                    kept += size_of_val(&row) + row.iter().map(SqlValue::weight).sum::<usize>();
                    answer.rows.rows.push(row);
                }
                Message::CommandComplete(complete) => {
                    let tag = complete.tag()?;
                    let count = tag.rsplit(' ').next().and_then(|count| count.parse().ok());
                    answer.rows.affected = count.unwrap_or(0);
                    answer.has_committed |= tag == "COMMIT";
                    answer.completed += 1;
                }
                Message::PortalSuspended => answer.is_cut_short = true,
                Message::ErrorResponse(error) => answer.refusal = Some(Refusal::of(&error)?),
                Message::ReadyForQuery(_) => return Ok(()),
                _ => {}
            }
        }
    }
}

impl Answer {
    pub fn into_rows(self) -> Result<Rows, Trouble> {
        self.refusal.map_or(Ok(self.rows), |refusal| Err(Trouble::Refused(refusal)))
    }
}

fn decode(row: &DataRowBody, types: &[Oid]) -> io::Result<Vec<SqlValue>> {
    let mut ranges = row.ranges();
    let garbled = || io::Error::other("it sent a row that does not fit its columns");
    let value = |kind: &Oid| match ranges.next()?.ok_or_else(garbled)? {
        Some(range) => Ok(values::decode(*kind, row.buffer().get(range).ok_or_else(garbled)?)),
        None => Ok(SqlValue::Null),
    };
    types.iter().map(value).collect()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    fn read(sent: &[u8], most_bytes: usize) -> Result<Answer, Trouble> {
        let transport = tokio::io::join(io::Cursor::new(sent.to_vec()), tokio::io::sink());
        Connection::new(Box::new(transport)).answer(most_bytes, None).now_or_never().unwrap()
    }

    const ONE_ROW: &[u8] = b"T\0\0\0\x1a\0\x01n\0\0\0\0\0\0\0\0\0\0\x17\0\x04\0\0\0\0\0\0\
        D\0\0\0\x0c\0\x01\0\0\0\x0242C\0\0\0\x0dSELECT 1\0Z\0\0\0\x05T";

    #[test]
    fn refuses_a_long_message_by_its_header() {
        assert_eq!(read(ONE_ROW, 100).unwrap().rows.rows, [[SqlValue::Integer(42)]]);
        assert!(matches!(read(b"D\x7f\xff\xff\xff", 100), Err(Trouble::TooLarge)));
    }

    #[test]
    fn fuzz_any_bytes_from_the_server_give_whole_rows_or_trouble() {
        let refusal = b"E\0\0\0\x0fC23505\0Mx\0\0S\0\0\0\x08a\0b\0Z\0\0\0\x05E";
        crate::fuzz::bytes(&[ONE_ROW, refusal], |sent| {
            if let Ok(Answer { rows, .. }) = read(sent, 1_000) {
                assert!(rows.rows.iter().flatten().map(SqlValue::weight).sum::<usize>() < 2_000);
            }
        });
    }
}
