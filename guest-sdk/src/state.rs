use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bindings::caddis::handler::state::Error as HostError;
use crate::json::{from_json, to_json};
use crate::{Error, ErrorKind, Message, host};

/// One value for the message's order key, in a pipeline with `state`. A change counts only if the
/// message succeeds, and then exactly once.
///
/// ```
/// use caddis_sdk::Message;
///
/// let message = Message::new("payments", "250");
/// let balance: i64 = message.state()?.unwrap_or(0);
/// message.set_state(&(balance + message.json::<i64>()?))?;
/// assert_eq!(message.state()?, Some(250));
/// # Ok::<(), caddis_sdk::Error>(())
/// ```
impl Message {
    /// The key's value, parsed as JSON. Through `?`, one that does not parse means retry with code
    /// `state-invalid`, since the message is not at fault.
    pub fn state<T: DeserializeOwned>(&self) -> Result<Option<T>, Error> {
        let value = self.state_bytes()?.map(|bytes| from_json::<T>(&bytes)).transpose();
        value.map_err(|why| error(HostError::Invalid(format!("not the expected JSON: {why}"))))
    }

    /// Replaces the key's value with JSON.
    pub fn set_state<T: Serialize + ?Sized>(&self, value: &T) -> Result<(), Error> {
        self.set_state_bytes(to_json(value)?)
    }

    /// The key's value as it is stored.
    pub fn state_bytes(&self) -> Result<Option<Vec<u8>>, Error> {
        host::state::get(&self.id).map_err(error)
    }

    /// Replaces the key's value with bytes or text.
    pub fn set_state_bytes(&self, value: impl AsRef<[u8]>) -> Result<(), Error> {
        host::state::set(&self.id, Some(value.as_ref())).map_err(error)
    }

    /// Removes the key's value. Its timers stay.
    pub fn clear_state(&self) -> Result<(), Error> {
        host::state::set(&self.id, None).map_err(error)
    }
}

fn error(error: HostError) -> Error {
    let (kind, code, detail) = match error {
        HostError::Denied(detail) => (ErrorKind::Denied, "state-denied", detail),
        HostError::Invalid(detail) => (ErrorKind::Invalid, "state-invalid", detail),
        HostError::Other(detail) => (ErrorKind::Other, "state-other", detail),
    };
    Error::new(kind, code, format!("the key's state: {detail}"))
}
