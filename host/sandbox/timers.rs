//! Checks a timer as the handler sets it, and gives it its ids once the call has ended.

use jiff::Timestamp;

use super::outputs::{Breach, OutputRules, add_trace_if, chosen_id, output_ids};
use crate::model::headers::MAX_BLOCK_BYTES;
use crate::model::{Header, Output, Route, Stamp, Timer, Write, output_id, text};

const MAX_NAME_BYTES: usize = 256;
/// Of the broker's `max_payload`, for what the host stores with a timer.
const ENVELOPE_BYTES: usize = 4 << 10;
const TEN_YEARS_MS: u64 = 3_653 * 86_400_000;
/// A loop that waits this long on each round harms nobody.
const LOOP_BREAKING_MS: u64 = 1_000;

/// A timer that has no id yet, since that depends on the call's other timers.
pub struct Unfinished {
    pub timer: Timer,
    has_chosen_id: bool,
}

impl OutputRules<'_> {
    /// `now_ms` is when the call began, so that a second from the handler's own now is a full one.
    pub(super) fn timer(
        &self,
        output: Output,
        due_ms: u64,
        name: Option<String>,
        now_ms: u64,
    ) -> Result<Unfinished, Breach> {
        let is_reminder = output.subject.is_empty();
        if let Some(name) = &name {
            self.check_name(name)?;
        }
        if is_reminder {
            self.need_key("a reminder")?;
        }
        let due = check_due(due_ms, now_ms).map_err(|problem| ("invalid", problem))?;
        // An output has passed through this pipeline, and a reminder is yet to.
        let hops = match due_ms >= now_ms + LOOP_BREAKING_MS {
            true => u32::from(!is_reminder),
            false => self.next_hop()?,
        };
        let route = if is_reminder { Route::Stored } else { self.route("timer", &output.subject)? };
        let chosen = output.dedupe_id.as_deref();
        let chosen = chosen.map(|chosen| chosen_id(&self.settings.ids, &output.subject, chosen));
        let stamp = Stamp { id: chosen.unwrap_or(self.input.id), hops };
        let output = self.write("timer", output, stamp, route)?;
        self.check_timer_size(&output, name.as_deref()).map_err(|problem| ("invalid", problem))?;
        self.check_size("timer", &output)?;
        let timer = Timer { id: self.input.id, due, name, output };
        Ok(Unfinished { timer, has_chosen_id: chosen.is_some() })
    }

    pub(super) fn check_name(&self, name: &str) -> Result<(), Breach> {
        self.need_key("a timer's name")?;
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(text::is_active) {
            return Ok(());
        }
        let name = self.settings.config.mask.head(name, 100);
        let fix = format!("use 1 to {MAX_NAME_BYTES} bytes, with no control characters");
        Err(("invalid", format!("{name:?} is not a valid name for a timer; {fix}")))
    }

    fn check_timer_size(&self, output: &Write, name: Option<&str>) -> Result<(), String> {
        let is_listed = name.is_some() || output.subject.is_empty();
        let key = self.input.state.as_ref().filter(|_| is_listed).map_or(0, |it| it.key.len());
        // These become headers, in which an escape takes three bytes.
        let texts = 3 * (output.subject.len() + name.map_or(0, str::len) + key);
        let check = |size: usize, limit: usize, what: &str| {
            let most = limit.saturating_sub(ENVELOPE_BYTES);
            (size <= most).then_some(()).ok_or_else(|| {
                format!(
                    "with its subject, name and key the timer needs {size} bytes, and the limit \
                     is {most}, which is 4 KiB less than {what}; make it smaller"
                )
            })
        };
        check(output.size() + texts, self.sizes.max_payload, "the broker's max_payload")?;
        if let Some(most) =
            self.settings.largest_timer.filter(|it| (output.size() + texts) as u64 > it.0)
        {
            return Err(format!(
                "one timer may have {most} in a store of this size; make it smaller, or raise `timers.max_bytes`"
            ));
        }
        let headers = output.size() - output.payload.len();
        check(headers + texts, MAX_BLOCK_BYTES, "NATS's limit for headers")
    }

    pub fn add_trace_to_timers(&self, timers: &mut [Timer], trace: &[Header]) {
        for Timer { output, name, .. } in timers {
            add_trace_if(output, trace, |output| {
                self.sizes.check(output).is_ok()
                    && self.check_timer_size(output, name.as_deref()).is_ok()
            });
        }
    }

    /// A timer's id always derives from the input, so that no other message's can replace it.
    pub(super) fn finish(&self, timers: Vec<Unfinished>) -> Vec<Timer> {
        let (input, base) = (self.input, &self.settings.ids);
        let unnamed = timers.iter().map(|it| &it.timer).filter(|timer| timer.name.is_none());
        let unnamed =
            unnamed.map(|Timer { output, .. }| (&*output.subject, &*output.payload, None));
        let mut ids = output_ids(&output_id::base_of_timers(base), input, unnamed).into_iter();
        let finish = |Unfinished { mut timer, has_chosen_id }| {
            timer.id = match &timer.name {
                Some(name) => output_id::of_named_timer(base, input, name),
                None => ids.next()?,
            };
            if !has_chosen_id {
                timer.output.stamp.as_mut()?.id = timer.id;
            }
            Some(timer)
        };
        timers.into_iter().filter_map(finish).collect()
    }
}

fn check_due(due_ms: u64, now_ms: u64) -> Result<Timestamp, String> {
    const UNIT: &str = "a due time counts milliseconds from the Unix epoch";
    let is_near = |ms: u64| ms.abs_diff(now_ms) <= TEN_YEARS_MS;
    if due_ms < now_ms && !is_near(due_ms) && is_near(due_ms.saturating_mul(1_000)) {
        return Err(format!("the due time {due_ms} is in 1970, and looks like seconds; {UNIT}"));
    }
    let due = i64::try_from(due_ms).ok().filter(|_| due_ms <= now_ms + TEN_YEARS_MS);
    due.and_then(|due| Timestamp::from_millisecond(due).ok()).ok_or_else(|| {
        format!("the due time {due_ms} is more than ten years ahead; choose a nearer one: {UNIT}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_due_time_may_be_past_unless_it_is_plainly_in_seconds() {
        const NOW: u64 = 1_800_000_000_000;
        for due in [0, 60_000, NOW / 2, NOW - 1, NOW + TEN_YEARS_MS] {
            assert_eq!(check_due(due, NOW).unwrap().as_millisecond(), due as i64);
        }
        assert!(check_due(NOW / 1_000 + 60, NOW).unwrap_err().contains("looks like seconds"));
        for due in [NOW + TEN_YEARS_MS + 1, NOW * 1_000, u64::MAX] {
            assert!(check_due(due, NOW).unwrap_err().contains("ten years"));
        }
        check_due(60_000, 120_000).unwrap();
    }
}
