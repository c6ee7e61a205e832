//! Brokers as people have them: what `check` passes runs, and what it refuses can be mended as it says.

mod advice;
mod job;
mod limits;
mod matrix;
mod stores;

use crate::support::*;

/// Both commands refuse for this reason. Returns what `check` said.
#[track_caller]
fn both_refuse(project: &Project, reason: &str) -> String {
    let check = project.caddis("check");
    check.fails(2, &[reason]);
    let mut host = project.spawn("run");
    assert_eq!(host.exit_code(), Some(2));
    assert_has(host.log(), reason);
    check.all()
}

/// `check` passes, and a host runs and leaves nothing for the next start to do.
#[track_caller]
fn both_accept(project: &Project) -> Process {
    project.caddis("check").succeeded();
    let host = project.run();
    wait_until("p to run", || project.status("p")["state"] == "running");
    assert_lacks(project.caddis("check").text(), "will update");
    host
}

/// The first piece of code in the advice that begins like this.
#[track_caller]
fn quoted<'a>(advice: &'a str, start: &str) -> &'a str {
    let found = advice.split('`').find(|piece| piece.starts_with(start));
    found.unwrap_or_else(|| panic!("no `{start}…` in:\n{advice}"))
}
