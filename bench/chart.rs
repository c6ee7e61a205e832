//! Draws the throughput medians as bars, for the manual.

use std::sync::Mutex;

use crate::comparison::Comparison;
use crate::support::SCRATCH;

static BARS: Mutex<Vec<(String, &str, f64)>> = Mutex::new(Vec::new());

pub fn add(group: &str, comparison: &Comparison) {
    let bars = comparison.workers.iter().map(|&it| (group.into(), it.name(), comparison.pace(it)));
    BARS.lock().unwrap().extend(bars);
}

pub fn save() {
    let bars = BARS.lock().unwrap();
    if bars.is_empty() {
        return;
    }
    let (mut shapes, mut y) = (String::new(), 0);
    for group in bars.chunk_by(|a, b| a.0 == b.0) {
        // Each group has its own scale, or the bars for Python would be too short to compare.
        let most = group.iter().map(|bar| bar.2).fold(0.0, f64::max);
        y += 34;
        shapes += &format!(
            "<text x='12' y='{y}' font-weight='bold'>{}, thousands of messages a second</text>\n",
            group[0].0
        );
        for (_, name, per_second) in group {
            y += 26;
            let (width, colour) = (
                400.0 * per_second / most,
                if name.starts_with("Caddis") { "#1f7a6d" } else { "#a5adb5" },
            );
            shapes += &format!(
                "<text x='12' y='{y}'>{name}</text><rect x='165' y='{}' width='{width:.0}' height='19' fill='{colour}'/><text x='{:.0}' y='{y}'>{:.0}</text>\n",
                y - 14,
                width + 171.0,
                per_second / 1e3
            );
        }
    }
    let frame = format!(
        "xmlns='http://www.w3.org/2000/svg' width='620' height='{}' font-family='sans-serif' font-size='14'",
        y + 22
    );
    let path = format!("{SCRATCH}/throughput.svg");
    std::fs::write(
        &path,
        format!("<svg {frame}>\n<rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"),
    )
    .unwrap();
    println!("\nThe chart is at {path}");
}
