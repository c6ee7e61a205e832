//! A fake HTTP service. Each request takes the next queued answer, and panics if there is none.

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::bindings::caddis::handler::http::Error;
use crate::http::{Request, Response};

#[derive(Default)]
pub(super) struct Exchanges {
    requests: Vec<Request>,
    answers: VecDeque<Result<Response, Error>>,
}

thread_local! {
    pub(super) static EXCHANGES: RefCell<Exchanges> = RefCell::default();
}

/// Queues a response.
pub fn respond(response: Response) {
    queue(Ok(response));
}

/// Queues silence: the request is recorded, and no answer comes.
pub fn no_answer() {
    queue(Err(Error::Unavailable("no answer".to_owned())));
}

/// Queues a refusal, as for an origin that `allow` does not list.
pub fn deny() {
    queue(Err(Error::Denied("the origin is not allowed".to_owned())));
}

/// Every request so far, oldest first.
pub fn requests() -> Vec<Request> {
    EXCHANGES.with_borrow(|exchanges| exchanges.requests.clone())
}

fn queue(answer: Result<Response, Error>) {
    EXCHANGES.with_borrow_mut(|exchanges| exchanges.answers.push_back(answer));
}

pub(crate) fn send(request: &Request) -> Result<Response, Error> {
    let answer = EXCHANGES.with_borrow_mut(|exchanges| {
        exchanges.requests.push(request.clone());
        exchanges.answers.pop_front()
    });
    answer.unwrap_or_else(|| {
        panic!(
            "no answer is queued for {} {}: call `testing::http::respond` first",
            request.method, request.url
        )
    })
}
