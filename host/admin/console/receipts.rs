//! What an action on a pipeline did, for the page that follows it.

use std::collections::VecDeque;

use axum::response::Redirect;
use jiff::Timestamp;
use maud::{Markup, html};
use parking_lot::Mutex;
use serde::Deserialize;

use super::App;
use super::filter::decode;
use super::widgets::{self, Tone, with_code};
use crate::model::Id;

const MAX_KEPT: usize = 100;

/// The address holds only an id, so that no link can make the console claim something.
#[derive(Default)]
pub struct Receipts(Mutex<VecDeque<Receipt>>);

struct Receipt {
    id: String,
    at: Timestamp,
    tone: Tone,
    text: String,
}

#[derive(Deserialize)]
struct Query {
    done: String,
}

/// Leads back to the pipeline's page, which then shows the text.
pub fn issue(app: &App, pipeline: &str, tone: Tone, text: String) -> Redirect {
    let (id, mut kept) = (Id::random().to_string(), app.receipts.0.lock());
    let redirect = Redirect::to(&format!("/pipelines/{pipeline}?done={id}"));
    kept.push_front(Receipt { id, at: Timestamp::now(), tone, text });
    kept.truncate(MAX_KEPT);
    app.readings.outdate();
    redirect
}

impl Receipts {
    /// It has its time, since someone else may have undone it.
    pub fn show(&self, query: &str) -> Markup {
        let (query, kept) = (decode::<Query>(query.as_bytes()).ok(), self.0.lock());
        let receipt = query.and_then(|query| kept.iter().find(|it| it.id == query.done));
        html! { @if let Some(Receipt { at, tone, text, .. }) = receipt {
            p #receipt class={ "notice " (tone) } {
                span role="status" { (with_code(text)) } " " span.when { (widgets::ago(*at)) }
            }
        } }
    }
}
