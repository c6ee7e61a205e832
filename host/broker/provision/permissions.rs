//! Compares the permissions that the user has with those that a host needs.

use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use tokio::time::Instant;

use super::Needs;
use crate::broker::Broker;
use crate::broker::mapping::as_checked;
use crate::model::{Route, Write, subject};

pub const USER_INFO: &str = "$SYS.REQ.USER.INFO";
/// A server with no system account does not answer.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Granted {
    publish: Option<Rules>,
    subscribe: Option<Rules>,
}

#[derive(Debug, Deserialize)]
struct Rules {
    allow: Option<Vec<String>>,
    deny: Option<Vec<String>>,
}

pub struct Lack {
    pub verb: &'static str,
    pub subject: String,
    /// Whether a pipeline would block without it.
    pub is_vital: bool,
}

impl Broker {
    /// `None` if the server does not tell.
    pub async fn granted(&self) -> Option<Granted> {
        let request = Write::new(USER_INFO.into(), Vec::new(), Bytes::new(), Route::Stored);
        let (mut replies, until) =
            (self.0.pool.control.gather(&request), Instant::now() + ANSWER_WITHIN);
        loop {
            let answer: serde_json::Value =
                serde_json::from_slice(&replies.next(until).await.ok()?.payload).ok()?;
            // A server beyond a leaf link answers too, with the permissions of the link.
            let (server, own) = (&answer["server"], self.0.dialer.server());
            if server["id"] == own.server_id
                || own.cluster.is_some_and(|it| server["cluster"] == it)
            {
                let permissions = answer.get("data")?.get("permissions");
                return permissions
                    .map_or(Some(Granted::default()), |it| Granted::deserialize(it).ok());
            }
        }
    }
}

impl Rules {
    /// Whether any subject of the filter is allowed. A handler may use only part of its grant.
    fn allow_some(&self, filter: &str) -> bool {
        let mut allowed = self.allow.iter().flatten().peekable();
        // A queue group may follow a space.
        let overlaps =
            |rule: &String| subject::overlap(rule.split(' ').next().unwrap_or(rule), filter);
        (allowed.peek().is_none() || allowed.any(overlaps))
            && !subject::any_covers(self.deny.as_deref().unwrap_or_default(), filter)
    }
}

impl Needs {
    pub fn lacking(&self, granted: &Granted) -> Vec<Lack> {
        let lists = [
            ("publish", &self.permissions.publish, &granted.publish),
            ("subscribe", &self.permissions.subscribe, &granted.subscribe),
        ];
        let mut lacking = Vec::new();
        for (verb, needed, rules) in lists {
            let Some(rules) = rules else { continue };
            for subject in needed {
                let forms = self.forms.iter().find(|forms| forms.contains(subject));
                let forms = forms.map_or(std::slice::from_ref(subject), |forms| forms);
                if forms.first() == Some(subject) && !forms.iter().any(|it| rules.allow_some(it)) {
                    let is_vital = self.vital.contains(subject);
                    lacking.push(Lack { verb, subject: forms.join("` or `"), is_vital });
                }
            }
        }
        lacking
    }

    /// Which form counts depends on the server that a host connects to, so both are listed.
    pub(super) fn add_checked_forms(&mut self, api_prefix: &str) {
        for sent in self.permissions.publish.clone() {
            if let Some(checked) = as_checked(api_prefix, &sent) {
                self.permissions.publish.insert(checked.clone());
                self.forms.push([sent, checked]);
            }
        }
    }
}
