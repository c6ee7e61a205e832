//! Shows how a long job is going, on standard error: in place on a terminal, and as a line now and
//! then in a CI job's log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish};
use parking_lot::Mutex;

const FIRST_LINE_AFTER: Duration = Duration::from_secs(1);
const LINE_EVERY: Duration = Duration::from_secs(10);

pub struct Meter {
    spinner: ProgressBar,
    /// The step, and when its next line is due.
    step: Mutex<(&'static str, Instant)>,
}

impl Default for Meter {
    fn default() -> Self {
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        Self { spinner, step: Mutex::new(("", Instant::now())) }
    }
}

impl Meter {
    pub fn show(&self, step: &'static str, detail: String) {
        if !self.spinner.is_hidden() {
            self.spinner.set_message(format!("{step}: {detail}"));
            return self.spinner.tick();
        }
        let (shown, due) = &mut *self.step.lock();
        if std::mem::replace(shown, step) != step {
            *due = Instant::now() + FIRST_LINE_AFTER;
        } else if Instant::now() >= *due {
            *due = Instant::now() + LINE_EVERY;
            eprintln!("{step}: {detail}");
        }
    }
}
