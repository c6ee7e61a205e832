//! The benchmark's handler.

mod work;

use caddis_sdk::{Message, Output, Result};

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Option<Output>> {
    let output = work::total(&message.subject, &message.payload)?;
    let subject = message.reply_to.as_deref().unwrap_or(work::OUTPUT_SUBJECT);
    Ok(output.map(|payload| Output::new(subject, payload)))
}

#[caddis_sdk::batch_handler]
fn handle_batch(messages: Vec<Message>) -> Vec<Result<Option<Output>>> {
    messages.into_iter().map(handle).collect()
}
