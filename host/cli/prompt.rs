//! What a command shows and asks on a terminal, apart from its result.

use std::io::{self, IsTerminal as _};

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::config::ConfigError;

pub fn ask(deed: &str) -> anyhow::Result<()> {
    if !io::stdin().is_terminal() {
        bail!(ConfigError::plain(
            &format!("this would {deed}, and there is no terminal to ask on"),
            "add --yes to go ahead"
        ));
    }
    eprint!("This will {deed}. Go ahead? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        matches!(&*answer.trim().to_lowercase(), "y" | "yes"),
        "cancelled; nothing was changed"
    );
    Ok(())
}

/// A bar on standard error, if that is a terminal. It goes when it is dropped.
pub fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style)
}
