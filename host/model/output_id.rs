//! The recipes for the message ids of outputs and timers. `caddis trace` follows them to find what a
//! message has led to.

use super::{Id, IdBuilder, Message, Namespace};

/// What all the ids of one pipeline begin with.
pub fn base(namespace: &Namespace, pipeline: &str) -> IdBuilder {
    IdBuilder::default().bytes(namespace.as_str()).bytes(pipeline)
}

/// Takes the place of the base for timers that have no name.
pub fn base_of_timers(base: &IdBuilder) -> IdBuilder {
    base.clone().bytes("").number(2)
}

/// When finished, it is the id of a call's only output on this subject.
pub fn stem(base: &IdBuilder, input: &Message, subject: &str) -> IdBuilder {
    input.identify(base.clone().bytes(subject).number(1))
}

/// The ids of the first, second and later output with this payload, where a subject has several.
pub fn among_several(stem: IdBuilder, payload: &[u8]) -> impl Fn(u64) -> Id {
    let content = stem.bytes(payload);
    move |occurrence| content.clone().number(occurrence).finish()
}

pub fn of_named_timer(base: &IdBuilder, input: &Message, name: &str) -> Id {
    input.identify(base.clone().bytes("").number(3)).bytes(name).finish()
}
