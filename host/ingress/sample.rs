//! The request that `caddis dev` prints for a webhook.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use jiff::Timestamp;
use serde_json::json;

use super::Hook;
use crate::config::Key;

impl Hook {
    /// A shell command. It is signed with the stand-in secret, so it is worth nothing to another host.
    pub fn curl_line(&self, mut address: SocketAddr) -> String {
        const ID: &str = "sample-1";
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        let body = match &self.settings.id {
            Some(Key::Json(steps)) => {
                steps.iter().rev().fold(json!(ID), |it, step| json!({ step: it }))
            }
            _ => json!({ "hello": "world" }),
        };
        let (body, now) = (body.to_string(), Timestamp::now().as_second().unsigned_abs());
        let mut headers = vec![("content-type".to_owned(), "application/json".to_owned())];
        headers.extend(self.verifier.iter().flat_map(|it| it.sign(ID, now, body.as_bytes())));
        if let Some(Key::Header(name)) = &self.settings.id
            && !headers.iter().any(|(other, _)| other.eq_ignore_ascii_case(name))
        {
            headers.push((name.clone(), ID.into()));
        }
        let headers =
            headers.iter().map(|(name, it)| format!(" -H {}", quoted(&format!("{name}: {it}"))));
        let url = quoted(&format!("http://{address}{}", self.settings.path(&self.name)));
        format!("curl -i {url}{} -d {}", String::from_iter(headers), quoted(&body))
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
