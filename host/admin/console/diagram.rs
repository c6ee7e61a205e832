//! How streams and pipelines feed each other, drawn from left to right.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::readings::Reading;
use crate::config::Config;
use crate::model::text;
use crate::ops::topology::{Edges, Node, Topology};

const BOX: (usize, usize) = (172, 46);
const STEP: (usize, usize) = (228, 62);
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

pub fn diagram(config: &Config, reading: &Reading) -> Markup {
    let edges = Topology::new(config, &reading.foreign_streams).edges();
    let places = arrange(&edges);
    let corner = |node: &Node<'_>| {
        let (column, row) = places.get(node).copied().unwrap_or_default();
        (MARGIN + column * STEP.0, MARGIN + row * STEP.1)
    };
    let path = |(from, to): &(Node<'_>, Node<'_>)| {
        let ((x1, y1), (x2, y2)) = (corner(from), corner(to));
        if x2 > x1 {
            let (x1, y1, y2, bend) =
                (x1 + BOX.0, y1 + BOX.1 / 2, y2 + BOX.1 / 2, x2 - (STEP.0 - BOX.0) / 2);
            let straight = x2 - (STEP.0 - BOX.0);
            format!("M{x1} {y1}H{straight}C{bend} {y1} {bend} {y2} {} {y2}H{x2}", x2 - 6)
        } else {
            let (x1, x2, y1, y2) = (x1 + BOX.0 / 2, x2 + BOX.0 / 2, y1 + BOX.1, y2 + BOX.1);
            format!("M{x1} {y1}V{}H{x2}V{y2}", y1.max(y2) + 11)
        }
    };
    let corners = || places.keys().map(corner);
    let width = corners().map(|(x, _)| x).max().unwrap_or(0) + BOX.0 + MARGIN;
    let height = corners().map(|(_, y)| y).max().unwrap_or(0) + BOX.1 + 2 * MARGIN + 2;
    let name = |node: &Node<'_>| match *node {
        Node::Stream(name) | Node::Subject(name) | Node::Pipeline(name) | Node::Webhook(name) => {
            name.to_owned()
        }
    };
    let shape = |node: &Node<'_>, class: &str, caption: &str| {
        let (x, y) = corner(node);
        html! {
            g class={ "node " (class) } {
                title { (name(node)) }
                rect x=(x) y=(y) width=(BOX.0) height=(BOX.1) rx=(if class.starts_with("pipeline") { 8 } else { 23 }) {}
                text.name x=(x + BOX.0 / 2) y=(y + 20) { (text::clip(&name(node), 18)) }
                text.caption x=(x + BOX.0 / 2) y=(y + 36) { (caption) }
            }
        }
    };
    html! {
        svg.diagram width=(width) height=(height) role="group" aria-label="How streams and pipelines feed each other" {
            marker #arrow viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" orient="auto" {
                path d="M0 0 8 4 0 8z" {}
            }
            @for edge in &edges {
                path.edge d=(path(edge)) marker-end="url(#arrow)" { title { (name(&edge.0)) " feeds " (name(&edge.1)) } }
            }
            @for node in places.keys() {
                @match node {
                    Node::Stream(_) => (shape(node, "stream", "stream")),
                    Node::Subject(_) => (shape(node, "subject", "subject")),
                    Node::Webhook(_) => (shape(node, "subject", "webhook")),
                    Node::Pipeline(name) => {
                        @let status = reading.pipelines.iter().find(|status| status.pipeline == *name);
                        @let state = status.map(|status| status.state.to_string()).unwrap_or_default();
                        a href={ "/pipelines/" (name) } { (shape(node, &format!("pipeline {state}"), &state)) }
                    }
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
