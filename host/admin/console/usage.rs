//! What a pipeline's calls use, against the limits that they ran under.

use std::time::Duration;

use maud::{Markup, html};

use super::widgets::plain;
use crate::config::Size;
use crate::model::{HostStatus, Measure, Usage, text};

type Member<'a> = (&'a str, Usage);

fn limits(usage: &Usage) -> [f64; 3] {
    [usage.fuel, usage.memory_bytes, usage.seconds].map(|measure| measure.limit)
}

/// Hosts with different limits get a table each.
pub fn section(hosts: &[HostStatus]) -> Markup {
    let (mut groups, mut silent): (Vec<Vec<Member<'_>>>, Vec<&str>) = (Vec::new(), Vec::new());
    for host in hosts.iter().filter(|host| host.handler_digest.is_some()) {
        let Some(usage) = host.usage.filter(|usage| usage.fuel.limit > 0.0) else {
            silent.push(&host.host);
            continue;
        };
        match groups.iter_mut().find(|group| limits(&group[0].1) == limits(&usage)) {
            Some(group) => group.push((&host.host, usage)),
            None => groups.push(vec![(&host.host, usage)]),
        }
    }
    html! { @if !groups.is_empty() || !silent.is_empty() {
        section #usage {
            h2 { "Use against limits" }
            @for group in &groups { (table(group, groups.len() > 1)) }
            @if !silent.is_empty() {
                p.notice.warning {
                    "Calls on " (plain(&silent.join(", "))) " are left out. A host measures them only if its config has "
                    code { "[admin]" } "."
                }
            }
        }
    } }
}

fn table(group: &[Member<'_>], names_hosts: bool) -> Markup {
    let total =
        |of: &dyn Fn(&Usage) -> u64| group.iter().map(|it| of(&it.1)).fold(0, u64::saturating_add);
    let calls = total(&|usage| usage.calls);
    let row = |label: &str, of: fn(&Usage) -> Measure, show: fn(f64) -> String| {
        let measures = || group.iter().map(|(_, usage)| of(usage));
        let [most, limit] = [|it: Measure| it.most, |it: Measure| it.limit]
            .map(|figure: fn(Measure) -> f64| measures().map(figure).fold(0.0, f64::max));
        let mean = measures().map(|it| it.sum).sum::<f64>() / calls as f64;
        let over = total(&|usage| of(usage).over);
        let known = |value| if calls > 0 { show(value) } else { "–".into() };
        // A call that is refused memory ends with far less than its limit.
        let share = if over > 0 { 1.0 } else { most / limit };
        html! { tr {
            th scope="row" { (label) }
            td.number data-label="Mean" { (known(mean)) }
            td.number data-label="Highest" { @if over > 0 { span.bad { "too much" } } @else { (known(most)) } }
            td.number data-label="Limit" { (show(limit)) }
            td.wide {
                meter value=(share) hidden[calls == 0] low="0.6" high="0.9" optimum="0" aria-label={ (label) ": the highest, as a share of the limit" } {}
                @if over > 0 { span.bad { (text::count(text::grouped(over), "call")) " went over" } }
            }
        } }
    };
    let time =
        |seconds| format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default());
    html! { div.card {
        table.stack {
            thead { tr { th { "Each call" } th.number { "Mean" } th.number { "Highest" } th.number { "Limit" } td {} } }
            tbody {
                (row("Fuel", |usage| usage.fuel, |fuel| text::grouped(fuel as u64)))
                (row("Memory", |usage| usage.memory_bytes, |bytes| Size(bytes as u64).to_string()))
                (row("Time", |usage| usage.seconds, time))
            }
        }
        p.quiet.footnote {
            "Over " (text::count(text::grouped(calls), "call"))
            @if names_hosts { " on " (plain(&Vec::from_iter(group.iter().map(|it| it.0)).join(", "))) }
            " since the handler or its limits last changed. Fuel counts instructions."
        }
    } }
}
