//! Inserts one row for each message.

mod insert;

use caddis_sdk::sql::Database;
use caddis_sdk::{Message, Result};

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<()> {
    Database::new("main").execute(insert::INSERT, &[&message.subject, &message.text()?])?;
    Ok(())
}
