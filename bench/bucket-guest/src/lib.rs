//! Makes one bucket call for each message.

mod call;

use caddis_sdk::kv::Bucket;
use caddis_sdk::{Message, Result};

use call::{BUCKET, Call};

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<()> {
    let Call { is_put, key, bytes } = Call::of(&message.subject, &message.payload);
    let bucket = Bucket::new(BUCKET);
    if is_put {
        bucket.put(key, vec![b'x'; bytes])?;
    } else {
        assert_eq!(bucket.get(key)?.map(|entry| entry.value.len()), Some(bytes));
    }
    Ok(())
}
