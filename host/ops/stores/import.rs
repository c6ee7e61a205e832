//! Writes the lines of a backup into a pipeline's state.

use std::collections::BTreeMap;
use std::io::{BufRead, Read as _, Seek};

use anyhow::{Context as _, bail};
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use jiff::Timestamp;

use super::backup::{BadFile, Line};
use super::state::unfit;
use super::{StoreKind, Stores};
use crate::broker::Records;
use crate::broker::provision::Pass;
use crate::config::{Size, StateSettings};
use crate::model::{Blocker, text};
use crate::stored::record::{Name, Record, Stored};

const BATCH: usize = 2_048;
const BATCH_BYTES: usize = 8 << 20;
/// Room for the largest value with every byte escaped.
const MAX_LINE: Size = Size(64 << 20);

/// What a whole reading of a file has found.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub records: u64,
    pub values: u64,
    /// The stream, and the last sequence of it up to which the state is whole.
    pub settled: Option<(String, u64)>,
    /// Timers belong to the pipeline that set them.
    is_own: bool,
}

struct Lines<R> {
    file: R,
    number: u64,
    buffer: Vec<u8>,
    now: Timestamp,
}

impl<R: BufRead + Seek> Lines<R> {
    fn from_start(mut file: R) -> std::io::Result<Self> {
        file.rewind()?;
        Ok(Self { file, number: 0, buffer: Vec::new(), now: Timestamp::now() })
    }

    fn bad(&self, problem: impl Into<String>) -> BadFile {
        BadFile { line: self.number, problem: problem.into() }
    }

    fn next(&mut self) -> anyhow::Result<Option<Line>> {
        loop {
            self.buffer.clear();
            if self.file.by_ref().take(MAX_LINE.0).read_until(b'\n', &mut self.buffer)? == 0 {
                return Ok(None);
            }
            self.number += 1;
            if self.buffer.len() as u64 == MAX_LINE.0 {
                bail!(self.bad(format!("it is over {MAX_LINE}; each key needs a line of its own")));
            }
            let line = self.buffer.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.buffer);
            if !line.trim_ascii().is_empty() {
                return Ok(Some(Line::parse(line, self.now).map_err(|it| self.bad(it))?));
            }
        }
    }
}

impl Stores<'_> {
    /// Reads the whole file and changes nothing, so that a bad one is refused before its first line.
    pub fn examine(self, file: impl BufRead + Seek) -> anyhow::Result<Contents> {
        let settings: StateSettings = self.pipeline.state.unwrap_or_default();
        let (mut lines, mut contents) = (Lines::from_start(file)?, Contents::default());
        let mut is_open = false;
        while let Some(line) = lines.next()? {
            match line {
                Line::Heading(_) if is_open => break,
                Line::Heading(heading) => {
                    is_open = true;
                    let order_key = self.pipeline.order_key().map(ToString::to_string);
                    contents.is_own =
                        heading.pipeline == self.name && Some(heading.order_key) == order_key;
                    contents.settled = Some((heading.stream, heading.settled));
                }
                Line::Key(record) => {
                    if let Some(problem) = unfit(&record.key, record.value.as_ref(), settings) {
                        bail!(lines.bad(problem));
                    }
                    contents.records += 1;
                    contents.values += u64::from(record.value.is_some());
                }
                Line::Receipt(..) => contents.records += 1,
                Line::End => is_open = false,
            }
        }
        if is_open {
            bail!(lines.bad(
                r#"the export stops here, before its last line; take a whole one, or add {"end":true} to import this part"#
            ));
        }
        if contents.values > 0 {
            self.require_values()?;
        }
        Ok(contents)
    }

    /// Hosts that are blocked by a store that has gone go on only once all of the file is in.
    pub async fn import(
        self,
        file: impl BufRead + Seek,
        contents: &Contents,
        progress: impl Fn(u64),
    ) -> anyhow::Result<()> {
        self.make(StoreKind::State, Pass::Remake(StoreKind::State)).await?;
        let (mut lines, records, mut done) = (Lines::from_start(file)?, self.records(), 0);
        loop {
            // Of two lines for one key, the later counts.
            let (mut batch, mut count, mut bytes) = (BTreeMap::new(), 0, 0);
            while count < BATCH && bytes < BATCH_BYTES {
                let (name, mut record) = match lines.next()? {
                    Some(Line::Key(record)) => (self.name_of(&record.key), record),
                    Some(Line::Receipt(id, record)) => (Name::Receipt(id), record),
                    Some(_) => continue,
                    None => break,
                };
                if !contents.is_own {
                    record.timers = Default::default();
                }
                count += 1;
                bytes += record.weight();
                if contents.is_own || matches!(name, Name::Key(_)) {
                    batch.insert(name, record);
                }
            }
            if count == 0 {
                return Ok(self.accept(StoreKind::State).await?);
            }
            self.restore_all(&records, batch).await.with_context(|| {
                format!(
                    "imported {}, then stopped; it is safe to run this again",
                    text::count(done, "line")
                )
            })?;
            done += count as u64;
            progress(done);
        }
    }

    /// Most keys are new, so they are written without being read.
    async fn restore_all(
        self,
        records: &Records,
        batch: BTreeMap<Name, Record>,
    ) -> Result<(), Blocker> {
        let absent = Stored::default();
        let creations = batch.iter().map(async |(name, record)| {
            let is_new = self.commit(records, *name, record, &absent).await?;
            Ok::<_, Blocker>((!is_new).then_some((*name, record)))
        });
        let taken: Vec<_> = stream::iter(creations).buffer_unordered(BATCH).try_collect().await?;
        let keys = taken.into_iter().flatten().filter(|(name, _)| matches!(name, Name::Key(_)));
        let edits = keys.map(|(name, saved)| self.edit(name, move |live| merge(live, saved)));
        stream::iter(edits).buffer_unordered(self.broker.reads_at_once()).try_collect().await
    }
}

/// The value is the file's. The position never goes back, or messages would be applied twice.
fn merge(live: &mut Record, saved: &Record) {
    let reach = |it: &Record| it.applied.as_ref().map(|it| (it.stored_at_ns, it.sequence));
    if reach(saved) > reach(live) {
        live.applied.clone_from(&saved.applied);
        live.timers = saved.timers.clone();
    }
    live.key = saved.key.clone();
    live.value.clone_from(&saved.value);
    live.set_at_ms = saved.set_at_ms;
}
