//! Small charts of the recent past.

use std::collections::BTreeMap;
use std::time::Instant;

use maud::{Markup, html};

use super::readings::{Point, Reading};
use super::widgets::{self, figure};
use crate::ops::status::{Pace, PipelineStatus};

/// A chart is this many units wide, and keeps the highest value within each.
const WIDTH: f64 = 100.0;
const HEIGHT: f64 = 30.0;

#[derive(Clone, Copy)]
pub enum Series {
    Waiting,
    Settled,
    Failed,
    Dead,
}

impl Series {
    fn of(self, point: &Point) -> f64 {
        match self {
            Self::Waiting => point.waiting,
            Self::Settled => point.settled_per_second,
            Self::Failed => point.failed_per_second,
            Self::Dead => point.dead,
        }
    }

    fn class(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Settled => "settled",
            Self::Failed | Self::Dead => "failed",
        }
    }
}

/// The sum over these pipelines.
pub fn chart(reading: &Reading, pipelines: &[&PipelineStatus], series: Series) -> Markup {
    let mut sums: BTreeMap<Instant, f64> = BTreeMap::new();
    for point in pipelines.iter().filter_map(|status| reading.past.get(&status.pipeline)).flatten()
    {
        *sums.entry(point.at).or_default() += series.of(point);
    }
    let ends = sums.keys().next().zip(sums.keys().next_back());
    let Some((&first, &last)) = ends.filter(|(first, last)| first < last) else {
        return html! { svg.chart aria-hidden="true" {} };
    };
    let mut columns: BTreeMap<u32, f64> = BTreeMap::new();
    for (at, value) in sums {
        let column = columns
            .entry(((at - first).div_duration_f64(last - first) * WIDTH) as u32)
            .or_default();
        *column = column.max(value);
    }
    let most = columns.values().copied().fold(0.0, f64::max);
    let height = |value: &f64| HEIGHT - 1.0 - value / most.max(1.0) * (HEIGHT - 3.0);
    let line: String =
        columns.iter().map(|(x, value)| format!("{x},{:.1} ", height(value))).collect();
    let label = format!(
        "At most {} in the last {}",
        widgets::rate(Some(most)),
        widgets::span((last - first).as_secs())
    );
    html! {
        svg class={ "chart " (if most > 0.0 { series.class() } else { "flat" }) } role="img"
            viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
            title { (label) }
            polygon points={ "0," (HEIGHT) " " (line) (WIDTH) "," (HEIGHT) } {}
            polyline points=(line) {}
        }
    }
}

/// The four headline figures, summed over these pipelines.
pub fn figures(reading: &Reading, pipelines: &[&PipelineStatus]) -> Markup {
    let total =
        |of: fn(&PipelineStatus) -> u64| reading.known(pipelines.iter().map(|s| of(s)).sum());
    // A consumer that cannot be read is not an empty one.
    let is_partial = pipelines.iter().any(|status| status.unacked.is_none());
    let waiting = match total(PipelineStatus::waiting) {
        Some(0) if is_partial => widgets::count(None),
        Some(known) if is_partial => format!("{}+", widgets::count(Some(known))),
        whole => widgets::count(whole),
    };
    let rate = |of: fn(Pace) -> f64| {
        widgets::rate(pipelines.iter().filter_map(|s| s.pace.map(of)).reduce(|a, b| a + b))
    };
    html! {
        dl.figures {
            (figure("Waiting", &waiting, chart(reading, pipelines, Series::Waiting)))
            (figure("Settled a second", &rate(|pace| pace.out_per_second), chart(reading, pipelines, Series::Settled)))
            (figure("Failures a second", &rate(|pace| pace.failed_per_second), chart(reading, pipelines, Series::Failed)))
            (figure("Dead letters", &widgets::count(total(|status| status.dead)), chart(reading, pipelines, Series::Dead)))
        }
    }
}
