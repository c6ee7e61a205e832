//! A connection URL as libpq reads it. No message repeats any part of it, since any may be the password.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use strum::EnumString;

use crate::model::Secret;

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_CONNECT_SECONDS: u64 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PostgresUrl {
    /// Tried in order. A host that begins with `/` is the folder of a Unix socket.
    pub hosts: Vec<(String, u16)>,
    pub user: String,
    pub password: Option<Secret>,
    pub database: String,
    pub application_name: Option<String>,
    pub options: Option<String>,
    pub ssl_mode: SslMode,
    /// In place of the system's authorities.
    pub root_file: Option<PathBuf>,
    /// A certificate and its key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
    pub channel_binding: ChannelBinding,
    /// Whether to pass over a server that takes no writes.
    pub needs_primary: bool,
    pub connect_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

type Problem = &'static str;

const ESCAPE: Problem =
    "the URL cannot be read; in a password, write @ as %40, / as %2F, ? as %3F and % as %25";

fn decode(part: &str) -> Result<String, Problem> {
    let text = percent_decode_str(part).decode_utf8().ok().filter(|text| !text.contains('\0'));
    text.map(Into::into).ok_or(ESCAPE)
}

/// The URL's parts under libpq's names for them.
fn parameters(url: &str) -> Result<BTreeMap<String, String>, Problem> {
    let rest = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"));
    let rest = rest.ok_or("the URL must begin with postgres:// or postgresql://")?;
    let (login, rest) = match rest.find(['@', '/']) {
        Some(at) if rest[at..].starts_with('@') => (&rest[..at], &rest[at + 1..]),
        _ => ("", rest),
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    if rest.contains('@') {
        return Err(ESCAPE);
    }
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| {
            server.rsplit_once(':').filter(|it| !it.1.ends_with(']')).unwrap_or((server, ""))
        })
        .map(|(host, port)| (host.trim_matches(['[', ']']), port))
        .unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs = vec![("user", user), ("password", password), ("dbname", database)];
    pairs.extend([("host", &*hosts), ("port", &*ports)]);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=').ok_or(ESCAPE)?);
    }
    pairs.retain(|(_, value)| !value.is_empty());
    pairs.into_iter().map(|(name, value)| Ok((decode(name)?, decode(value)?))).collect()
}

fn hosts(hosts: Option<String>, ports: Option<String>) -> Result<Vec<(String, u16)>, Problem> {
    const NO_HOST: Problem = "the URL has no host; write postgres://USER:PASSWORD@HOST/DATABASE";
    let ports = Vec::from_iter(ports.as_deref().unwrap_or_default().split(','));
    let server = |(index, host): (usize, &str)| {
        let port = match *ports.get(index).unwrap_or(&ports[0]) {
            "" => DEFAULT_PORT,
            port => port.parse().map_err(|_| "the URL's port is not a number up to 65535")?,
        };
        if host.is_empty() { Err(NO_HOST) } else { Ok((host.to_owned(), port)) }
    };
    hosts.ok_or(NO_HOST)?.split(',').enumerate().map(server).collect()
}

impl PostgresUrl {
    pub fn parse(url: &str) -> Result<Self, Problem> {
        let mut given = parameters(url.trim())?;
        let mut take = |name: &str| given.remove(name);
        let user =
            take("user").ok_or("the URL has no user; write postgres://USER@HOST/DATABASE")?;
        let root = take("sslrootcert");
        let is_system = root.as_deref() == Some("system");
        let ssl_mode = match take("sslmode").map(|mode| mode.parse()) {
            None if is_system => SslMode::VerifyFull,
            // Or a certificate that fails the check would lead to a login without TLS.
            None if root.is_some() => SslMode::VerifyCa,
            None => SslMode::Prefer,
            Some(Ok(mode)) if is_system && mode != SslMode::VerifyFull => {
                return Err("sslrootcert=system needs sslmode=verify-full");
            }
            Some(Ok(mode)) => mode,
            Some(Err(_)) => {
                return Err(
                    "sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
                );
            }
        };
        let root_file = root.filter(|_| !is_system).map(PathBuf::from);
        if ssl_mode == SslMode::VerifyCa && root_file.is_none() {
            // Anybody can have a certificate from a public authority, for some name.
            return Err("sslmode=verify-ca needs sslrootcert=FILE; or use sslmode=verify-full");
        }
        let identity_files = match (take("sslcert"), take("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => return Err("sslcert and sslkey go together"),
        };
        let seconds = take("connect_timeout").map_or(Some(DEFAULT_CONNECT_SECONDS), |seconds| {
            seconds.parse().ok().filter(|seconds| (1..=300).contains(seconds))
        });
        let url = Self {
            hosts: hosts(take("host"), take("port"))?,
            password: take("password").map(Secret::new),
            database: take("dbname").unwrap_or(user.clone()),
            application_name: take("application_name"),
            options: take("options"),
            channel_binding: take("channel_binding")
                .map_or(Ok(ChannelBinding::Prefer), |it| it.parse())
                .map_err(|_| "channel_binding must be disable, prefer or require")?,
            needs_primary: match take("target_session_attrs").as_deref() {
                None | Some("any") => false,
                Some("read-write" | "primary") => true,
                Some(_) => return Err("target_session_attrs must be any, read-write or primary"),
            },
            connect_timeout: Duration::from_secs(
                seconds.ok_or("connect_timeout must be from 1 to 300 seconds")?,
            ),
            user,
            ssl_mode,
            root_file,
            identity_files,
        };
        given.is_empty().then_some(url).ok_or(
            "the URL has an unknown parameter; Caddis reads host, port, user, password, dbname, \
             sslmode, sslrootcert, sslcert, sslkey, channel_binding, connect_timeout, \
             application_name, options and target_session_attrs",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_libpq_reads() {
        let url = "postgresql://a%20b:p%40ss?w@[::1]:6000,db.test/shop?options=-c%20x%3D1&sslmode=require";
        let url = PostgresUrl::parse(url).unwrap();
        assert_eq!(url.hosts, [("::1".into(), 6000), ("db.test".into(), 5432)]);
        assert_eq!((&*url.user, url.password.unwrap().expose()), ("a b", "p@ss?w"));
        assert_eq!((&*url.database, url.options.as_deref()), ("shop", Some("-c x=1")));
        assert_eq!(url.ssl_mode, SslMode::Require);

        let url =
            PostgresUrl::parse("postgres:///?host=/run/pg&user=app&sslrootcert=system").unwrap();
        assert_eq!((url.hosts, &*url.database), (vec![("/run/pg".into(), 5432)], "app"));
        assert_eq!((url.ssl_mode, url.root_file), (SslMode::VerifyFull, None));
    }

    #[test]
    fn says_what_is_wrong() {
        for (url, part) in [
            ("mysql://a@b/c", "must begin"),
            ("postgres://a:p/ss@b/c", "%2F"),
            ("postgres://a:p@ss@b/c", "%40"),
            ("postgres://b/c", "no user"),
            ("postgres://a@/c", "no host"),
            ("postgres://a@b:x/c", "port"),
            ("postgres://a@b/c?sslmode=on", "verify-full"),
            ("postgres://a@b/c?sslmode=verify-ca", "needs sslrootcert"),
            ("postgres://a@b/c?sslcert=x", "together"),
            ("postgres://a@b/c?pool=1", "unknown"),
        ] {
            assert!(PostgresUrl::parse(url).unwrap_err().contains(part), "{url}");
        }
    }

    #[test]
    fn fuzz_any_text_is_read_or_refused() {
        crate::fuzz::text(&["postgres://a:b@[::1]:1,c:2/d?sslmode=allow&port=3"], |url| {
            assert!(PostgresUrl::parse(url).iter().all(|url| !url.hosts.is_empty()));
        });
    }
}
