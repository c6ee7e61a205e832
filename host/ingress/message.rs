//! The message that a request becomes.

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use super::Hook;
use crate::config::Key;
use crate::flow::key;
use crate::model::{Header, Id, IdBuilder, Route, Write, headers, webhook};

impl Hook {
    pub(super) fn message(&self, sent: &HeaderMap, body: Bytes) -> Write {
        let mut all = Vec::with_capacity(sent.len() + 2);
        // First, since older servers miss the id if its name stands in any value before it.
        all.extend(self.id(sent, &body).map(|id| Header::new(headers::MESSAGE_ID, id.to_string())));
        all.push(Header::new(webhook::NAME, &self.name));
        for (name, value) in sent.iter().filter(|(name, _)| self.stores(name)) {
            // Anything but UTF-8 would make the message malformed for every pipeline.
            all.extend(str::from_utf8(value.as_bytes()).map(|it| Header::new(name.as_str(), it)));
        }
        Write::new(self.settings.subject.to_string(), all, body, Route::Stored)
    }

    fn stores(&self, name: &HeaderName) -> bool {
        if let Some(chosen) = &self.settings.headers {
            return chosen.iter().any(|it| it.eq_ignore_ascii_case(name.as_str()));
        }
        let is_about_the_connection = matches!(
            name.as_str(),
            "connection"
                | "content-length"
                | "expect"
                | "host"
                | "keep-alive"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
        );
        !is_about_the_connection
            && webhook::may_store(name.as_str())
            && !self.verifier.as_ref().is_some_and(|it| it.is_signature(name))
    }

    /// A stream has one set of ids for all its publishers, so the sender's own is never used bare.
    fn id(&self, sent: &HeaderMap, body: &[u8]) -> Option<Id> {
        let of = |key: &[u8]| {
            let own = IdBuilder::default().bytes("webhook 1").bytes(&self.name);
            let own = own.bytes(&*self.settings.subject).bytes(key);
            let own = if self.settings.has_forgeable_id() { own.bytes(body) } else { own };
            (!key.is_empty()).then(|| own.finish())
        };
        match self.settings.id.as_ref()? {
            Key::Id => of(body),
            Key::Header(name) => of(sent.get(name)?.as_bytes()),
            Key::Json(steps) => of(key::pointed_at(body, steps)?.as_bytes()),
            Key::Subject | Key::Token(_) => None,
        }
    }
}

/// Hosts of two versions may get the same request, so the recipe never changes.
#[test]
fn an_id_has_a_fixed_recipe() {
    let text = "[ingress]\n[webhooks.w]\nsubject = 'a'\nverify = 'none'\nid = 'json:/id'";
    let config = crate::config::Config::parse("".as_ref(), text).unwrap();
    let hook = Hook::load(&config, "w", &config.webhooks["w"], None).unwrap();
    let write = hook.message(&HeaderMap::new(), r#"{"id":7}"#.into());
    assert_eq!(write.headers[0], Header::new("Nats-Msg-Id", "a31fa0804f292a46a70432331592d243"));
}
