//! A fake NATS service. Each request takes the next queued answer, and panics if there is none.

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::Header;
use crate::bindings::caddis::handler::requests::Error;
use crate::requests::{Reply, Request};

thread_local! {
    pub(super) static SENT: RefCell<Vec<Request>> = RefCell::default();
    pub(super) static ANSWERS: RefCell<VecDeque<Result<Reply, Error>>> = RefCell::default();
}

/// Queues a reply.
pub fn respond(reply: Reply) {
    queue(Ok(reply));
}

/// Queues silence: the request is recorded, and no reply comes.
pub fn no_answer() {
    queue(Err(Error::Unavailable("no answer".to_owned())));
}

/// Queues a refusal, as for a subject that `allow` does not list.
pub fn deny() {
    queue(Err(Error::Denied("the subject is not allowed".to_owned())));
}

/// Every request so far, oldest first.
pub fn sent() -> Vec<Request> {
    SENT.with_borrow(Clone::clone)
}

fn queue(answer: Result<Reply, Error>) {
    ANSWERS.with_borrow_mut(|answers| answers.push_back(answer));
}

pub(crate) fn send(subject: &str, headers: &[Header], payload: &[u8]) -> Result<Reply, Error> {
    let request = Request { headers: headers.to_vec(), ..Request::new(subject, payload) };
    SENT.with_borrow_mut(|sent| sent.push(request));
    ANSWERS.with_borrow_mut(VecDeque::pop_front).unwrap_or_else(|| {
        panic!("no answer is queued for {subject}: call `testing::requests::respond` first")
    })
}
