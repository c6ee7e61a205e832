//! A webhook's `verify`.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Value;

use super::webhook::is_header;
use super::{Config, ConfigError, Key, Mistake, Period, Setting, Webhook};
use crate::model::Secret;

#[derive(Clone, Debug)]
pub(super) enum Verify {
    None,
    Signed(Signed),
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Signed {
    /// How the sender signs its requests.
    pub scheme: Scheme,
    /// The signing secret. With a list, a signature by any of them is accepted.
    #[schemars(with = "super::nats::Urls")]
    secret: Secrets,
    /// For `hmac-sha256`: the header that has the signature.
    pub header: Option<String>,
    /// For `hmac-sha256`: the text that comes before the signature in that header.
    pub prefix: Option<String>,
    /// For `stripe` and `standard`: how far the signed time may be from this host's clock. The
    /// default is "5m".
    tolerance: Option<Period>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Scheme {
    Github,
    Stripe,
    /// Standard Webhooks.
    Standard,
    HmacSha256,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
struct Secrets(Vec<Setting>);

impl TryFrom<Value> for Secrets {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let read = |value| match Setting::try_from(value)? {
            Setting::Bare(_) => Err("a secret is text; put it in quotes"),
            Setting::Plain(text) if text.is_empty() => {
                Err("the secret is empty; give it its value")
            }
            setting => Ok(setting),
        };
        match value {
            Value::Array(list) if list.is_empty() => Err("the list is empty; add a secret"),
            Value::Array(list) => list.into_iter().map(read).collect::<Result<_, _>>().map(Self),
            one => Ok(Self(vec![read(one)?])),
        }
    }
}

impl Signed {
    pub fn tolerance(&self) -> Period {
        self.tolerance.unwrap_or(Period::from_secs(300))
    }

    /// Its key, the problem and the fix.
    pub(super) fn mistake(&self) -> Option<(&'static str, &'static str, &'static str)> {
        const OWN: &str = "remove this, or write `scheme = \"hmac-sha256\"`";
        let is_general = self.scheme == Scheme::HmacSha256;
        let has_time = matches!(self.scheme, Scheme::Stripe | Scheme::Standard);
        Some(if is_general && !self.header.as_deref().is_some_and(is_header) {
            let help = "name it, as in `header = \"X-Signature\"`";
            ("header", "this scheme needs the header that has the signature", help)
        } else if !is_general && self.header.is_some() {
            ("header", "this scheme always uses the same header", OWN)
        } else if !is_general && self.prefix.is_some() {
            ("prefix", "this scheme does not let you choose a prefix", OWN)
        } else if !has_time && self.tolerance.is_some() {
            ("tolerance", "this scheme signs no timestamp", "remove this")
        } else if self.tolerance() < Period::from_secs(1) {
            ("tolerance", "signed timestamps are in whole seconds", "write \"1s\" or more")
        } else {
            return None;
        })
    }
}

impl Webhook {
    /// Whether its `id` is a header with which a replayed request could pose as one yet to come.
    /// Standard Webhooks signs its id, and GitHub's cannot be guessed.
    pub fn has_forgeable_id(&self) -> bool {
        let (Some(Key::Header(name)), Some(signed)) = (&self.id, self.signed()) else {
            return false;
        };
        match signed.scheme {
            Scheme::Github => !name.eq_ignore_ascii_case("X-GitHub-Delivery"),
            Scheme::Standard => !name.eq_ignore_ascii_case("Webhook-Id"),
            Scheme::Stripe | Scheme::HmacSha256 => true,
        }
    }

    /// `None` only if the file says that anyone may post.
    pub fn signed(&self) -> Option<&Signed> {
        match &self.verify {
            Some(Verify::Signed(signed)) => Some(signed),
            _ => None,
        }
    }
}

impl Config {
    /// Reads each secret of a webhook. `parse` gives the problem and the fix for one that is unfit.
    pub fn webhook_keys<T>(
        &self,
        webhook: &str,
        signed: &Signed,
        parse: impl Fn(&Secret) -> Result<T, (&'static str, &'static str)>,
    ) -> Vec<Result<T, ConfigError>> {
        let key = ["webhooks", webhook, "verify", "secret"];
        let unfit = |(problem, help)| self.explain(Mistake::new(&key, problem, help));
        let read = |setting| parse(&self.resolve(&key, setting)?).map_err(unfit);
        signed.secret.0.iter().map(read).collect()
    }
}

impl<'de> Deserialize<'de> for Verify {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct WordOrTable;

        impl<'de> Visitor<'de> for WordOrTable {
            type Value = Verify;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(
                    "\"none\" or a table, such as { scheme = \"github\", secret = { env = \"NAME\" } }",
                )
            }

            fn visit_str<E: Error>(self, word: &str) -> Result<Verify, E> {
                // Other text is not repeated, since it may be the secret.
                let other = || E::invalid_type(Unexpected::Other("text"), &self);
                (word == "none").then_some(Verify::None).ok_or_else(other)
            }

            fn visit_map<M: MapAccess<'de>>(self, table: M) -> Result<Verify, M::Error> {
                Signed::deserialize(MapAccessDeserializer::new(table)).map(Verify::Signed)
            }
        }

        from.deserialize_any(WordOrTable)
    }
}

impl JsonSchema for Verify {
    fn schema_name() -> Cow<'static, str> {
        "Verify".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "const": "none" }, generator.subschema_for::<Signed>()] })
    }
}
