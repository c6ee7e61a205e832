//! Draws the way of each message that a search has found, as a tree.

use maud::{Markup, html};

use super::widgets::{self, plain, with_code};
use crate::ops::trace::{Report, Step, Traced};

pub fn draw(report: &Report) -> Markup {
    html! {
        @if report.is_stopped {
            p.notice.warning role="status" { "The search was stopped before the end, so there may be more." }
        } @else if report.has_failed {
            p.notice.warning role="status" { "The search failed before the end, so there may be more." }
        } @else if report.messages.is_empty() {
            section.card.empty role="status" {
                h2 { "No message matches" }
                p { (report.extent()) " The whole value must be the same, in the same case." }
            }
        }
        @for notice in &report.notices { p.notice { "Note: " (with_code(notice)) "." } }
        @for found in report.matches() { section.card.padded.way { (message(report, found)) } }
    }
}

fn heading(message: &Traced) -> Markup {
    html! {
        p {
            strong { (plain(&message.stream)) " " (message.seq) }
            @if let Some(subject) = &message.subject { code { (plain(subject)) } }
            @if let Some(time) = message.stored_at { span.quiet { (widgets::clock(time)) } }
            @if message.is_gone { span.tag { "no longer in its stream" } }
        }
    }
}

fn message(report: &Report, message: &Traced) -> Markup {
    html! {
        div.message {
            (heading(message))
            @if !message.preview.is_empty() { pre { (message.preview) } }
        }
        @if let Some(lack) = message.lack_of_steps() { ul { li.quiet { (lack) } } }
        @if !message.steps.is_empty() {
            ul { @for each in &message.steps { li { (step(report, each)) } } }
        }
    }
}

fn step(report: &Report, step: &Step) -> Markup {
    html! {
        div.step {
            p {
                a href={ "/pipelines/" (step.pipeline) } { (step.pipeline) }
                span class={ "state " (step.state) } { (step.state) }
            }
            @if let Some(letter) = &step.letter {
                p {
                    a href={ "/letters/" (letter.seq) } { "Dead letter " (letter.seq) }
                    span { (widgets::failure(&letter.cause, &letter.code)) }
                    span { (plain(&letter.reason)) }
                }
            }
            @for note in &step.notes { p.quiet { (plain(note)) } }
        }
        @if !step.outputs.is_empty() || !step.timers.is_empty() {
            ul {
                @for timer in &step.timers { li { (plain(&timer.describe())) } }
                @for output in report.outputs(step) { li {
                    @if output.is_match() {
                        div.message { (heading(output)) p.quiet { "It matches too, and has a card of its own." } }
                    } @else {
                        (message(report, output))
                    }
                } }
            }
        }
    }
}
