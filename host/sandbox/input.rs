//! The `message` of `wit/handler.wit`, with borrowed fields. The generated record owns its fields,
//! so each would be copied once more on its way into the guest.

use wasmtime::component::{ComponentType, Lower};

use crate::model::Message;

#[derive(ComponentType, Lower)]
#[component(record)]
pub struct Input<'a> {
    id: String,
    subject: &'a str,
    headers: Vec<Header<'a>>,
    payload: &'a [u8],
    position: Option<Position<'a>>,
    #[component(name = "reply-to")]
    reply_to: Option<&'a str>,
    attempt: u32,
    replays: u32,
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub struct Header<'a> {
    name: &'a str,
    value: &'a str,
}

#[derive(ComponentType, Lower)]
#[component(record)]
pub struct Position<'a> {
    #[component(name = "stream-name")]
    stream_name: &'a str,
    sequence: u64,
    #[component(name = "stored-at-ns")]
    stored_at_ns: u64,
}

impl<'a> Input<'a> {
    pub fn of(message: &'a Message) -> Self {
        let headers = message.headers.iter();
        Self {
            id: message.id.to_string(),
            subject: &message.subject,
            headers: headers.map(|each| Header { name: &each.name, value: &each.value }).collect(),
            payload: &message.payload,
            position: message.position.as_ref().map(|position| Position {
                stream_name: &position.stream,
                sequence: position.sequence,
                stored_at_ns: position.stored_at_ns,
            }),
            reply_to: message.reply_to.as_deref(),
            attempt: message.attempt,
            replays: message.replays,
        }
    }
}
