//! PostgreSQL's notation for times.
//!
//! `humantime` knows only the years from 1970 to 9999. The calendar repeats every 400 years, so
//! each time is moved by whole cycles to where it does know it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

const CYCLE_YEARS: i128 = 400;
const CYCLE_MICROS: i128 = 146_097 * 86_400 * 1_000_000;

/// In UTC, to the microsecond, which is all that PostgreSQL keeps.
pub fn write(time: SystemTime) -> String {
    let micros = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_micros() as i128,
        Err(before) => -(before.duration().as_micros() as i128),
    };
    let moved = UNIX_EPOCH + Duration::from_micros(micros.rem_euclid(CYCLE_MICROS) as u64);
    let text = humantime::format_rfc3339_micros(moved).to_string();
    let (year, rest) = text.split_at(4);
    let year = year.parse().unwrap_or(0) + micros.div_euclid(CYCLE_MICROS) * CYCLE_YEARS;
    format!("{year:04}{rest}")
}

/// The time since the epoch: serde has no form for a `SystemTime` before it. No offset means UTC.
pub fn read(text: &str) -> Option<Duration> {
    let (year, rest) = text.split_once('-')?;
    let (day, clock) = rest.split_once([' ', 'T']).unwrap_or((rest, "00:00:00"));
    let (clock, offset) = clock.split_at(clock.find(['+', '-']).unwrap_or(clock.len()));
    let mut offset_seconds = 0;
    for (part, unit) in offset.get(1..).iter().flat_map(|it| it.split(':')).zip([3_600, 60, 1]) {
        offset_seconds += i128::from(part.parse::<u8>().ok()?) * unit;
    }
    if offset.starts_with('-') {
        offset_seconds = -offset_seconds;
    }
    let years = i128::from(year.parse::<u32>().ok()?) - 2000;
    let moved = format!("{}-{day} {clock}", 2000 + years.rem_euclid(CYCLE_YEARS));
    let moved = humantime::parse_rfc3339_weak(&moved).ok()?.duration_since(UNIX_EPOCH).ok()?;
    let shift = years.div_euclid(CYCLE_YEARS) * CYCLE_MICROS - offset_seconds * 1_000_000;
    Some(Duration::from_micros((moved.as_micros() as i128 + shift).try_into().ok()?))
}
