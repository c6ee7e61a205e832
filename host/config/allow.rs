//! A pipeline's grants.

use std::fmt;

use schemars::JsonSchema;
use serde::Deserialize;
use url::{Host, Url};

use super::{Filter, Name};
use crate::model::{Reach, Route, subject};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Allow {
    /// Subjects that the handler may publish to a stream on. Caddis acks the input only after the
    /// stream has confirmed each output.
    pub publish: Vec<Filter>,
    /// Subjects that the handler may publish on over core NATS, with no confirmation.
    pub publish_core: Vec<Filter>,
    /// Buckets that the handler may read and write. Each needs a table [buckets.NAME].
    pub kv: Vec<Name>,
    /// Databases that the handler may use. Each needs a table [databases.NAME].
    pub sql: Vec<Name>,
    /// Origins that the handler may send HTTP requests to.
    pub http: Vec<Origin>,
    /// Subjects on which the handler may send requests to NATS services.
    pub request: Vec<Filter>,
    /// Only for a call with no config, whose buckets are in memory.
    #[serde(skip)]
    pub(super) any_bucket: bool,
}

impl Allow {
    /// A subject in both lists is stored: that is the stronger promise.
    pub fn route(&self, subject: &str) -> Option<Route> {
        if subject::any_covers(&self.publish, subject) {
            Some(Route::Stored)
        } else {
            subject::any_covers(&self.publish_core, subject).then_some(Route::Core)
        }
    }

    /// Whether a call can act on anything beside its own result.
    pub fn reaches_out(&self) -> bool {
        !self.kv.is_empty()
            || !self.http.is_empty()
            || !self.request.is_empty()
            || !self.sql.is_empty()
    }

    pub fn has_bucket(&self, bucket: &str) -> bool {
        self.any_bucket || self.kv.iter().any(|granted| &**granted == bucket)
    }

    pub fn has_database(&self, database: &str) -> bool {
        self.sql.iter().any(|granted| &**granted == database)
    }

    pub fn reach(&self, url: &Url) -> Option<Reach> {
        self.http.iter().filter_map(|origin| origin.reach(url)).max()
    }

    /// The words that tell an operator how to grant `value` under `key`.
    pub fn how_to_grant(pipeline: &str, key: &str, value: &str) -> String {
        let value = toml::Value::from(value);
        format!("to allow it, add under [pipelines.{pipeline}.allow]: {key} = [{value}]")
    }
}

/// A scheme, a host and a port. The host may be `*`, or begin with `*.`, and then the port may be `*`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Origin {
    scheme: String,
    host: HostPattern,
    /// `None` stands for any.
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum HostPattern {
    Exact(Host),
    /// Any name with this ending, which begins with a dot.
    Below(String),
    Any,
}

impl Origin {
    fn reach(&self, url: &Url) -> Option<Reach> {
        let is_its_port = self.port.is_none() || url.port_or_known_default() == self.port;
        if url.scheme() != self.scheme || !is_its_port {
            return None;
        }
        match (&self.host, url.host()?) {
            (HostPattern::Exact(exact), host) if *exact == host => Some(Reach::Anywhere),
            (HostPattern::Below(ending), Host::Domain(name)) if name.ends_with(ending) => {
                Some(Reach::PublicOnly)
            }
            (HostPattern::Any, _) => Some(Reach::PublicOnly),
            _ => None,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            HostPattern::Exact(host) => host.to_string(),
            HostPattern::Below(ending) => format!("*{ending}"),
            HostPattern::Any => "*".into(),
        };
        match (&*self.scheme, self.port) {
            (scheme @ "http", Some(80)) | (scheme @ "https", Some(443)) => {
                write!(f, "{scheme}://{host}")
            }
            (scheme, Some(port)) => write!(f, "{scheme}://{host}:{port}"),
            (scheme, None) => write!(f, "{scheme}://{host}:*"),
        }
    }
}

impl TryFrom<String> for Origin {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let wrong = |problem: &str| {
            format!(
                "{problem}; write an origin such as \"https://api.example.com\", \
                 \"https://*.example.com\" or \"http://127.0.0.1:8080\""
            )
        };
        let any_port = written.strip_suffix(":*").or(written.strip_suffix(":*/"));
        // With a port in the place of `*`, the parser refuses a second one.
        let url = Url::parse(&any_port.map_or(written.clone(), |rest| format!("{rest}:1")))
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| wrong("an origin is http:// or https:// and a host"))?;
        if url.as_str() != format!("{}/", url.origin().ascii_serialization()) {
            return Err(wrong("a grant covers a whole origin, so it has no path, query or user"));
        }
        let host = match url.host().map(|host| host.to_owned()) {
            Some(Host::Domain(name)) if name == "*" => HostPattern::Any,
            Some(Host::Domain(name)) if name.contains('*') => match name.strip_prefix("*.") {
                Some(rest) if !rest.contains('*') => HostPattern::Below(format!(".{rest}")),
                _ => return Err(wrong("`*` may only be the first label of the host")),
            },
            Some(host) => HostPattern::Exact(host),
            None => return Err(wrong("the origin has no host")),
        };
        if any_port.is_some() && matches!(host, HostPattern::Exact(_)) {
            return Err(wrong(
                "an exact host may be a private address, so only a wildcard host takes the port `*`",
            ));
        }
        let port = url.port_or_known_default().filter(|_| any_port.is_none());
        Ok(Self { scheme: url.scheme().to_owned(), host, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let (exact, public) = (Some(Reach::Anywhere), Some(Reach::PublicOnly));
        for (origin, url, expected) in [
            ("https://api.test", "https://API.test:443/v1?x", exact),
            ("https://api.test/", "http://api.test/", None),
            ("https://api.test", "https://api.test:8443/", None),
            ("https://api.test", "https://api.test@other.test/", None),
            ("https://api.test", "https://api.test.other.test/", None),
            ("https://*.shop.test", "https://a.b.shop.test/", public),
            ("https://*.shop.test", "https://shop.test/", None),
            ("https://*.shop.test", "https://myshop.test/", None),
            ("https://*", "https://any.test/", public),
            ("https://*", "https://any.test:8443/", None),
            ("https://*:*", "https://any.test:8443/", public),
            ("https://*:*", "https://any.test/", public),
            ("https://*:*", "http://any.test:8443/", None),
            ("https://*.shop.test:*/", "https://a.shop.test:8443/", public),
            ("https://*.shop.test:*", "https://other.test:8443/", None),
            ("http://[::1]:81", "http://[0::1]:81/", exact),
        ] {
            let origin = Origin::try_from(origin.to_owned()).unwrap();
            assert_eq!(origin.reach(&url.parse().unwrap()), expected, "{url}");
        }
    }

    #[test]
    fn only_a_wildcard_host_takes_any_port() {
        let parse = |written: &str| Origin::try_from(written.to_owned());
        assert_eq!(parse("https://*.shop.test:*").unwrap().to_string(), "https://*.shop.test:*");
        for written in ["https://api.test:*", "http://127.0.0.1:*"] {
            assert!(parse(written).unwrap_err().contains("only a wildcard host"));
        }
        for written in ["https://*:443:*", "https://*/a:*", "https://*:8*", "https://:*"] {
            assert!(parse(written).is_err(), "{written}");
        }
    }
}
