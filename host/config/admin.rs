//! The `[admin]` table.

use std::net::{SocketAddr, ToSocketAddrs as _};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, ConfigError, Mistake, Setting};
use crate::model::Secret;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct Admin {
    /// The address and port to listen on. The default is "127.0.0.1:9464".
    pub listen: Option<Setting>,
    /// The token that users sign in to the console with. Without it, only health checks and metrics
    /// are served.
    pub token: Option<Setting>,
}

impl Config {
    pub fn has_admin(&self) -> bool {
        self.admin.is_some()
    }

    /// Where to serve health, metrics and the console, if anywhere.
    pub fn admin_address(&self) -> Result<Option<SocketAddr>, ConfigError> {
        self.admin.as_ref().map(|it| self.address("admin", it.listen.as_ref(), 9464)).transpose()
    }

    /// Checks each `listen`. One that is a secret which cannot be read here is returned as a warning.
    pub fn check_addresses(&self) -> Result<Vec<ConfigError>, ConfigError> {
        let unread =
            |table, listen: Option<&Setting>| self.resolve(&[table, "listen"], listen?).err();
        let admin = unread("admin", self.admin.as_ref().and_then(|it| it.listen.as_ref()));
        let ingress = unread("ingress", self.ingress.as_ref().and_then(|it| it.listen.as_ref()));
        if admin.is_none() {
            self.admin_address()?;
        }
        if ingress.is_none() {
            self.ingress_address()?;
        }
        Ok(admin.into_iter().chain(ingress).collect())
    }

    /// A table's `listen`, which by default is this port on loopback.
    pub(super) fn address(
        &self,
        table: &str,
        listen: Option<&Setting>,
        port: u16,
    ) -> Result<SocketAddr, ConfigError> {
        let (key, usual) = ([table, "listen"], format!("127.0.0.1:{port}"));
        let written = self.resolve(&key, listen.unwrap_or(&Setting::Plain(usual.clone())))?;
        let address =
            written.expose().to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
        let help =
            format!("write one such as \"{usual}\", or \"0.0.0.0:{port}\" for every interface");
        address.ok_or_else(|| {
            self.explain(Mistake::new(&key, "this is not an address and a port", help))
        })
    }

    pub fn admin_token(&self) -> Result<Option<Secret>, ConfigError> {
        const KEY: &[&str] = &["admin", "token"];
        let Some(setting) = self.admin.as_ref().and_then(|admin| admin.token.as_ref()) else {
            return Ok(None);
        };
        match self.resolve(KEY, setting)?.expose().trim() {
            "" => Err(self.explain(Mistake::new(
                KEY,
                "the token is empty",
                "make one with `openssl rand -hex 24`, or remove the key",
            ))),
            token => Ok(Some(Secret::new(token))),
        }
    }

    /// Turns the console on, at a free port unless the file names an address.
    pub fn with_console(mut self, token: &Secret) -> Self {
        let listen = self.admin.and_then(|admin| admin.listen);
        self.admin = Some(Admin {
            listen: listen.or(Some(Setting::Plain("127.0.0.1:0".into()))),
            token: Some(Setting::Plain(token.expose().into())),
        });
        self
    }
}
