//! The host's side of `caddis:handler/requests`.

use super::bindings::{requests, types};
use super::state::State;

impl requests::Host for State {
    async fn send(
        &mut self,
        subject: String,
        _headers: Vec<types::Header>,
        _payload: Vec<u8>,
    ) -> Result<requests::Reply, requests::Error> {
        Err(requests::Error::Denied(self.calls.deny("subject", "request", &subject).to_string()))
    }
}
