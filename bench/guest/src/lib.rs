//! The benchmark's handler.

mod work;

use caddis_sdk::{Message, Output, Result};

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Option<Output>> {
    let output = work::total(&message.subject, &message.payload)?;
    Ok(output.map(|payload| Output::new(work::OUTPUT_SUBJECT, payload)))
}

#[caddis_sdk::batch_handler]
fn handle_batch(messages: Vec<Message>) -> Vec<Result<Option<Output>>> {
    messages.into_iter().map(handle).collect()
}
