//! What a guest logs and prints: bounded, masked, attributed and rate-limited.

use std::io;
use std::num::NonZero;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::Bytes;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use memchr::memmem;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tracing::Level;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};

use super::Handler;
use crate::model::text::Line;
use crate::model::{Id, Mask};

const LINE_BYTES: usize = 4 << 10;
const TAIL_BYTES: usize = 4 << 10;
const PANIC_MARK: &str = " panicked at ";

const MAX_KEPT_LINES: usize = 1_000;

#[derive(Clone, Debug, serde::Serialize)]
pub struct LogLine {
    pub level: String,
    pub text: String,
}

const LINES: Quota =
    Quota::per_second(NonZero::new(100).unwrap()).allow_burst(NonZero::new(1_000).unwrap());

/// Limits how many lines a pipeline's guests log.
pub struct LogRate {
    lines: DefaultDirectRateLimiter,
    /// So that the notices about dropped lines are no flood themselves.
    notices: DefaultDirectRateLimiter,
    dropped: AtomicU64,
}

impl Default for LogRate {
    fn default() -> Self {
        Self {
            lines: RateLimiter::direct(LINES),
            notices: RateLimiter::direct(Quota::per_second(NonZero::<u32>::MIN)),
            dropped: AtomicU64::new(0),
        }
    }
}

impl LogRate {
    fn admit(&self, pipeline: &str) -> bool {
        if self.lines.check().is_err() {
            if self.dropped.fetch_add(1, Relaxed) == 0 {
                tracing::warn!(pipeline, "the handler logs too much; dropping lines");
            }
            return false;
        }
        if self.dropped.load(Relaxed) > 0 && self.notices.check().is_ok() {
            let dropped = self.dropped.swap(0, Relaxed);
            tracing::warn!(pipeline, "dropped {dropped} of the handler's log lines");
        }
        true
    }
}

/// What one sandbox's guest says. Clones share it.
#[derive(Clone)]
pub struct Transcript(Arc<Shared>);

struct Shared {
    handler: Arc<Handler>,
    call: Mutex<Said>,
}

#[derive(Default)]
struct Said {
    message_id: Option<Id>,
    /// The end of everything logged and printed.
    tail: Vec<u8>,
    /// The end of what was printed. It is logged when the call ends, since a secret may be printed
    /// in pieces.
    printed: Vec<u8>,
    /// The start of Rust's last panic report.
    panic: Option<Vec<u8>>,
}

impl Transcript {
    pub fn new(handler: Arc<Handler>) -> Self {
        Self(Arc::new(Shared { handler, call: Mutex::default() }))
    }

    pub fn mask(&self) -> &Mask {
        &self.0.handler.settings.config.mask
    }

    /// A batch's lines carry the id of its first message.
    pub fn begin_call(&self, message_id: Option<Id>) {
        *self.0.call.lock() = Said { message_id, ..Said::default() };
    }

    pub fn log(&self, level: Level, text: &str) {
        let text = self.mask().head(text, LINE_BYTES);
        let mut said = self.0.call.lock();
        self.keep_end(&mut said.tail, format!("{level} {text}\n").as_bytes());
        self.emit(level, said.message_id, &text);
    }

    /// A line of the host's own, which a guest cannot imitate: the guest's all begin `handler:`.
    pub fn deny(&self, denial: &str) {
        let (handler, mut said) = (&self.0.handler, self.0.call.lock());
        self.keep_end(&mut said.tail, format!("{denial}\n").as_bytes());
        let (pipeline, id) =
            (&*handler.settings.pipeline, said.message_id.map(tracing::field::display));
        if handler.settings.is_rehearsal {
            self.keep_line(Level::WARN, denial);
        } else if handler.denial_rate.admit(pipeline) {
            tracing::warn!(pipeline, id, "{}", Line(denial));
        }
    }

    fn print(&self, bytes: &[u8]) {
        let said = &mut *self.0.call.lock();
        self.keep_end(&mut said.tail, bytes);
        self.keep_end(&mut said.printed, bytes);
        let mut report = bytes;
        if let Some(at) = memmem::rfind(bytes, PANIC_MARK.as_bytes()) {
            (said.panic, report) = (Some(Vec::new()), &bytes[at + PANIC_MARK.len()..]);
        }
        if let Some(panic) = &mut said.panic {
            let room = (LINE_BYTES + self.mask().margin()).saturating_sub(panic.len());
            panic.extend_from_slice(&report[..report.len().min(room)]);
        }
    }

    fn keep_end(&self, kept: &mut Vec<u8>, more: &[u8]) {
        let most = TAIL_BYTES + self.mask().margin() + 1;
        kept.extend_from_slice(&more[more.len().saturating_sub(most)..]);
        if kept.len() > 2 * most {
            kept.drain(..kept.len() - most);
        }
    }

    /// Logs what the call printed.
    pub fn end_call(&self) {
        let said = self.0.call.lock();
        if !said.printed.is_empty() {
            let printed = self.mask().tail(&said.printed, TAIL_BYTES);
            // A panic is reported as the failure that it is.
            let before_panic = |line: &&str| said.panic.is_none() || !line.contains(PANIC_MARK);
            for line in printed.lines().take_while(before_panic).filter(|line| !line.is_empty()) {
                self.emit(Level::INFO, said.message_id, line);
            }
        }
    }

    pub fn tail(&self) -> String {
        self.mask().tail(&self.0.call.lock().tail, TAIL_BYTES)
    }

    /// The place and the text of a Rust panic.
    pub fn panic(&self) -> Option<(String, String)> {
        let report = self.mask().head(self.0.call.lock().panic.as_ref()?, LINE_BYTES);
        let (place, rest) = report.split_once(":\n")?;
        let text = rest.rsplit_once("\nnote: run with").map_or(rest, |(text, _)| text);
        Some((place.to_owned(), text.trim_end().to_owned()))
    }

    fn keep_line(&self, level: Level, text: &str) {
        let mut kept = self.0.handler.kept_log.lock();
        let (level, text) = match kept.len() {
            ..MAX_KEPT_LINES => (level, text),
            MAX_KEPT_LINES => (Level::WARN, "the handler logs too much; dropping the rest"),
            _ => return,
        };
        kept.push(LogLine { level: level.as_str().to_lowercase(), text: text.into() });
    }

    fn emit(&self, level: Level, message_id: Option<Id>, text: &str) {
        let handler = &self.0.handler;
        if handler.settings.is_rehearsal {
            return self.keep_line(level, text);
        }
        let (pipeline, id) = (&*handler.settings.pipeline, message_id.map(tracing::field::display));
        macro_rules! emit_at {
            ($($level:ident),*) => {$(
                if level == Level::$level
                    && tracing::enabled!(target: "guest", Level::$level)
                    && handler.log_rate.admit(pipeline)
                {
                    tracing::event!(target: "guest", Level::$level, pipeline, id, "handler: {}", Line(text));
                }
            )*};
        }
        emit_at!(TRACE, DEBUG, INFO, WARN, ERROR);
    }
}

impl IsTerminal for Transcript {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Transcript {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

#[async_trait::async_trait]
impl Pollable for Transcript {
    async fn ready(&mut self) {}
}

impl OutputStream for Transcript {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.print(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    /// Also bounds `write-zeroes`.
    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}

impl AsyncWrite for Transcript {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.print(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
