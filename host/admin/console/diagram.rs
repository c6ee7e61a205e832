//! How streams and pipelines feed each other, drawn from left to right.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::concerns::Health;
use super::readings::Reading;
use crate::config::Config;
use crate::ops::topology::{Edges, Node, Topology};

const BOX_HEIGHT: usize = 46;
const NARROWEST_BOX: usize = 132;
/// No letter of a name is much wider.
const LETTER_WIDTH: usize = 9;
/// Between columns, and between rows.
const GAP: (usize, usize) = (56, 16);
const MARGIN: usize = 6;

/// Gives each node a column, right of all that feed it, and a row near theirs. A loop is cut at a
/// stream, whose edge then points back.
fn arrange<'a>(edges: &Edges<'a>) -> BTreeMap<Node<'a>, (usize, usize)> {
    let mut feeders: BTreeMap<Node<'a>, Vec<Node<'a>>> = BTreeMap::new();
    for (from, to) in edges {
        feeders.entry(*from).or_default();
        feeders.entry(*to).or_default().push(*from);
    }
    let (mut places, mut taken) = (BTreeMap::new(), BTreeSet::new());
    let mut next_free_row = 0;
    while !feeders.is_empty() {
        let is_ready = |(_, from): &(&Node<'_>, &Vec<Node<'_>>)| {
            from.iter().all(|node| places.contains_key(node))
        };
        // Follows each flow to its end before it starts another.
        let fed = feeders.iter().filter(is_ready).find(|(_, from)| !from.is_empty());
        let Some((&node, from)) = fed.or(feeders.iter().find(is_ready)).or(feeders.iter().next())
        else {
            break;
        };
        let from: Vec<(usize, usize)> =
            from.iter().filter_map(|node| places.get(node).copied()).collect();
        let column = from.iter().map(|(column, _)| column + 1).max().unwrap_or(0);
        let mut row = from
            .iter()
            .map(|(_, row)| row)
            .sum::<usize>()
            .checked_div(from.len())
            .unwrap_or(next_free_row);
        while !taken.insert((column, row)) {
            row += 1;
        }
        next_free_row = next_free_row.max(row + 1);
        places.insert(node, (column, row));
        feeders.remove(&node);
    }
    places
}

fn name<'a>(node: &Node<'a>) -> &'a str {
    match *node {
        Node::Stream(name) | Node::Subject(name) | Node::Pipeline(name) | Node::Webhook(name) => {
            name
        }
    }
}

/// A picture for a wide screen, and a list for a narrow one.
pub fn diagram(config: &Config, reading: &Reading) -> Markup {
    let edges = Topology::new(config, &reading.foreign_streams).edges();
    html! {
        div.card.scroll.padded.on-wide tabindex="0" { (picture(&edges, reading)) }
        ol.card.rows.on-narrow #flow { (list(&edges)) }
    }
}

fn list(edges: &Edges<'_>) -> Markup {
    let mut steps = Vec::from_iter(arrange(edges));
    steps.retain(|(node, _)| matches!(node, Node::Pipeline(_) | Node::Webhook(_)));
    steps.sort_by_key(|(_, place)| *place);
    html! { @for (node, _) in steps { li {
        @for (from, _) in edges.iter().filter(|(_, to)| *to == node) { span.tag { (name(from)) } " " }
        @match node {
            Node::Pipeline(name) => { "→ " a href={ "/pipelines/" (name) } { (name) } }
            _ => { "webhook " strong { (name(&node)) } }
        }
        @for (index, (_, to)) in edges.iter().filter(|(from, _)| *from == node).enumerate() {
            @if index == 0 { " →" } " " span.tag { (name(to)) }
        }
    } } }
}

fn picture(edges: &Edges<'_>, reading: &Reading) -> Markup {
    let places = arrange(edges);
    let mut widths: BTreeMap<usize, usize> = BTreeMap::new();
    for (node, (column, _)) in &places {
        let width = widths.entry(*column).or_insert(NARROWEST_BOX);
        *width = (name(node).chars().count() * LETTER_WIDTH + 24).max(*width);
    }
    // The left, the top and the width.
    let frame = |node: &Node<'_>| {
        let (column, row) = places.get(node).copied().unwrap_or_default();
        let left: usize = widths.range(..column).map(|(_, width)| width + GAP.0).sum();
        let width = widths.get(&column).copied().unwrap_or_default();
        (MARGIN + left, MARGIN + row * (BOX_HEIGHT + GAP.1), width)
    };
    let path = |(from, to): &(Node<'_>, Node<'_>)| {
        let ((x1, y1, w1), (x2, y2, w2)) = (frame(from), frame(to));
        if x2 > x1 {
            let (x1, y1, y2) = (x1 + w1, y1 + BOX_HEIGHT / 2, y2 + BOX_HEIGHT / 2);
            let (straight, bend) = (x2 - GAP.0, x2 - GAP.0 / 2);
            format!("M{x1} {y1}H{straight}C{bend} {y1} {bend} {y2} {} {y2}H{x2}", x2 - 6)
        } else {
            let (x1, x2, y1, y2) = (x1 + w1 / 2, x2 + w2 / 2, y1 + BOX_HEIGHT, y2 + BOX_HEIGHT);
            format!("M{x1} {y1}V{}H{x2}V{y2}", y1.max(y2) + 11)
        }
    };
    let frames = || places.keys().map(frame);
    let width = frames().map(|(x, _, width)| x + width).max().unwrap_or(0) + MARGIN;
    let height = frames().map(|(_, y, _)| y).max().unwrap_or(0) + BOX_HEIGHT + 2 * MARGIN + 2;
    let shape = |node: &Node<'_>, class: &str, caption: &str| {
        let (x, y, width) = frame(node);
        html! {
            g class={ "node " (class) } {
                rect x=(x) y=(y) width=(width) height=(BOX_HEIGHT) rx=(if class.starts_with("pipeline") { 8 } else { 23 }) {}
                text.name x=(x + width / 2) y=(y + 20) { (name(node)) }
                text.caption x=(x + width / 2) y=(y + 36) { (caption) }
            }
        }
    };
    let pipeline = |node: &Node<'_>| {
        let status = reading.pipelines.iter().find(|status| status.pipeline == name(node));
        match status.map(|status| Health::of_pipeline(reading, status)) {
            Some(health) => shape(node, &format!("pipeline {}", health.tone()), &health.label()),
            None => shape(node, "pipeline", ""),
        }
    };
    html! {
        svg.diagram width=(width) height=(height) role="group" aria-label="How streams and pipelines feed each other" {
            marker #arrow viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" orient="auto" {
                path d="M0 0 8 4 0 8z" {}
            }
            @for edge in edges {
                path.edge d=(path(edge)) marker-end="url(#arrow)" { title { (name(&edge.0)) " feeds " (name(&edge.1)) } }
            }
            @for node in places.keys() {
                @match node {
                    Node::Stream(_) => (shape(node, "stream", "stream")),
                    Node::Subject(_) => (shape(node, "subject", "subject")),
                    Node::Webhook(_) => (shape(node, "subject", "webhook")),
                    Node::Pipeline(name) => a href={ "/pipelines/" (name) } { (pipeline(node)) },
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_runs_left_to_right_and_a_loop_ends() {
        let config = r#"
            streams = { A.subjects = ["a.>"], LOOP.subjects = ["loop"] }
            pipelines.first = { handler = "", stream = "A", allow.publish = ["b.x"] }
            pipelines.second = { handler = "", stream = "B", allow.publish_core = ["live"] }
            pipelines.again = { handler = "", stream = "LOOP", allow.publish = ["loop"] }"#;
        let config = Config::parse("".as_ref(), config).unwrap();
        let foreign = BTreeMap::from([("B".into(), vec!["b.>".into()])]);
        let places = arrange(&Topology::new(&config, &foreign).edges());
        let chain = [
            Node::Stream("A"),
            Node::Pipeline("first"),
            Node::Stream("B"),
            Node::Pipeline("second"),
            Node::Subject("live"),
        ];
        assert_eq!(chain.map(|node| places[&node]), [0, 1, 2, 3, 4].map(|column| (column, 0)));
        assert_eq!(
            [Node::Stream("LOOP"), Node::Pipeline("again")].map(|node| places[&node]),
            [(0, 1), (1, 1)]
        );
    }
}
