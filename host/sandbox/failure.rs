//! Names the cause of a call that did not return.

use std::fmt::Write as _;

use wasmtime::component::ResourceTableError;
use wasmtime::{FrameInfo, FrameSymbol, PoolConcurrencyLimitError, Trap, WasmBacktrace};
use wasmtime_wasi::I32Exit;

use super::limiter::OverLimit;
use super::place::without_build_folders;
use super::state::State;
use crate::model::{Cause, Failure, HostFault, Mask};

pub const CODE_BYTES: usize = 128;
pub const REASON_BYTES: usize = 2 << 10;
const MAX_FRAMES: usize = 20;
const FRAME_BYTES: usize = 200;

pub fn explain(error: &wasmtime::Error, state: &State) -> Result<Failure, HostFault> {
    if let Some(fault) = error.downcast_ref::<HostFault>() {
        return Err(fault.clone());
    }
    let trace = error.downcast_ref::<WasmBacktrace>();
    let is_system =
        error.root_cause().is::<rustix::io::Errno>() || error.is::<wasmtime::OutOfMemory>();
    if error.is::<PoolConcurrencyLimitError>() || (is_system && trace.is_none()) {
        return Err(HostFault(format!("the host cannot make a sandbox: {error:#}")));
    }
    let mask = state.calls.transcript.mask();
    let (cause, code, reason) = classify(error, trace.is_some(), state);
    let mut failure = Failure::new(cause, code, bounded_reason(mask, &reason));
    failure.guest_output = state.calls.transcript.tail();
    if let Some((place, _)) = state.calls.transcript.panic() {
        failure.backtrace = format!("panicked at {}\n", mask.head(place, FRAME_BYTES));
    }
    let frames = trace.map(WasmBacktrace::frames).unwrap_or_default().iter().flat_map(places);
    let name_of =
        |name: &str| format!("{:#}", rustc_demangle::demangle(&mask.head(name, 5 * FRAME_BYTES)));
    let frames: Vec<_> =
        frames.take(10 * MAX_FRAMES).map(|(name, place)| (name_of(&name), place)).collect();
    // The frames that report a panic say nothing about its cause.
    let machinery = frames
        .iter()
        .rposition(|(name, _)| name.starts_with("core::panicking::"))
        .map_or(0, |last| last + 1);
    for (depth, (name, place)) in frames[machinery..].iter().take(MAX_FRAMES).enumerate() {
        writeln!(failure.backtrace, "{depth:2}: {}", mask.head(name, FRAME_BYTES)).ok();
        if let Some(place) = place {
            writeln!(failure.backtrace, "      at {}", mask.tail(place.as_bytes(), FRAME_BYTES))
                .ok();
        }
    }
    Ok(failure)
}

/// The SDKs end a reason with the author's line, in brackets. A long one is cut before those.
pub fn bounded_reason(mask: &Mask, reason: &str) -> String {
    let reason = &*without_build_folders(reason);
    if reason.len() <= REASON_BYTES || !reason.ends_with(')') {
        return mask.head(reason, REASON_BYTES);
    }
    let end = mask.tail(reason.as_bytes(), FRAME_BYTES);
    let place = end.rfind(" (").map_or("", |start| &end[start..]);
    mask.head(reason, REASON_BYTES.saturating_sub(place.len())) + place
}

/// Rust gives `file:line:column`, and Go `file:line`.
fn without_column(place: &str) -> &str {
    let has_line = |start: &&str| start.ends_with(|c: char| c.is_ascii_digit());
    place.rsplit_once(':').map(|(start, _)| start).filter(has_line).unwrap_or(place)
}

/// A frame's function, after those inlined in it, each with its source line where that is known.
fn places(frame: &FrameInfo) -> Vec<(String, Option<String>)> {
    let own = frame
        .func_name()
        .map_or_else(|| format!("<function {}>", frame.func_index()), String::from);
    let place = |symbol: &FrameSymbol| Some(format!("{}:{}", symbol.file()?, symbol.line()?));
    let Some((outermost, inlined)) = frame.symbols().split_last() else { return vec![(own, None)] };
    let inlined =
        inlined.iter().map(|symbol| (symbol.name().unwrap_or("<inlined>").into(), place(symbol)));
    inlined.chain([(own, place(outermost))]).collect()
}

fn classify(
    error: &wasmtime::Error,
    is_inside_guest: bool,
    state: &State,
) -> (Cause, &'static str, String) {
    let limits = &state.settings().limits;
    let root = error.root_cause().to_string();
    let over_memory = |how: &str| {
        (
            Cause::Memory,
            "",
            format!("the handler went over its memory limit of {}: {how}", limits.memory),
        )
    };
    if let Some(over) = error.downcast_ref::<OverLimit>() {
        return over_memory(&over.to_string());
    }
    if let Some(I32Exit(status)) = error.downcast_ref() {
        return (
            Cause::Trap,
            "exit",
            format!("the handler exited with status {status} in place of returning"),
        );
    }
    if matches!(error.downcast_ref(), Some(ResourceTableError::Full))
        || root.contains("handle limit exceeded")
    {
        return (Cause::Memory, "handles", "the handler holds too many handles".into());
    }
    // wasmtime keeps this error's type private.
    if root.contains("hostcalls has been exhausted") {
        return match is_inside_guest {
            true => (
                Cause::Memory,
                "argument",
                "the handler passed too much data in one call to the host".into(),
            ),
            false => (
                Cause::Output,
                "too-large",
                "the handler returned more data than one call may".into(),
            ),
        };
    }
    match (error.downcast_ref::<Trap>(), state.calls.transcript.panic()) {
        (Some(Trap::OutOfFuel), _) => {
            (Cause::Fuel, "", format!("the handler used all of its {} fuel", limits.fuel))
        }
        (Some(Trap::Interrupt), _) => {
            (Cause::Timeout, "", format!("the handler ran for more than {}", limits.timeout))
        }
        _ if state.limiter.was_refused => over_memory("a memory or table could not grow"),
        (Some(Trap::UnreachableCodeReached), Some((place, text))) => {
            (Cause::Trap, "panic", format!("{text} (at {})", without_column(&place)))
        }
        (Some(Trap::StackOverflow), _) => (Cause::Trap, "stack-overflow", root),
        _ => (Cause::Trap, "", root),
    }
}
