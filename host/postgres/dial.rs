//! Opens connections, and cancels statements. Both must run on a runtime that serves I/O.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::answer::Trouble;
use super::connection::{Connection, Transport};
use super::{login, tls};
use crate::config::{DatabaseAccess, SslMode};
use crate::model::SqlValue;

/// Keeps an idle connection known to the routers on its way.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// A call's waits for a core, for memory and for a second database do not count as its time.
const IDLE_MARGIN: Duration = Duration::from_secs(40);
/// No line of pg_hba.conf admits a connection of this kind.
const NOT_ADMITTED: &str = "28000";

pub struct Dialer {
    pub access: DatabaseAccess,
    connector: Result<TlsConnector, String>,
}

/// The way to one server.
#[derive(Clone)]
struct Route {
    host: String,
    port: u16,
    /// Once known, since a name may stand for several servers.
    address: Option<SocketAddr>,
    tls: Option<TlsConnector>,
}

pub struct Canceller {
    route: Route,
    key: (i32, i32),
}

/// A stream that is ready for the first message, and the hash of its certificate.
type Opened = (Box<dyn Transport>, Option<Vec<u8>>);

impl Dialer {
    pub fn new(access: DatabaseAccess) -> Self {
        Self { connector: tls::connector(&access), access }
    }

    /// Takes the first host that works, or says why the last did not.
    pub async fn dial(&self) -> Result<Connection, String> {
        let (url, connector) = (&self.access.url, self.connector.clone()?);
        let mut problem = String::new();
        for (host, port) in &url.hosts {
            let ways: &[bool] = match url.ssl_mode {
                _ if host.starts_with('/') => &[false],
                SslMode::Disable => &[false],
                SslMode::Allow => &[false, true],
                SslMode::Prefer => &[true, false],
                _ => &[true],
            };
            for &is_encrypted in ways {
                let tls = is_encrypted.then(|| connector.clone());
                let route = Route { host: host.clone(), port: *port, address: None, tls };
                let trouble = match timeout(url.connect_timeout, self.connect(route)).await {
                    Ok(Ok(connection)) => return Ok(connection),
                    Ok(Err(trouble)) => trouble,
                    Err(_) => io::Error::other("it did not answer within connect_timeout").into(),
                };
                let (is_about_tls, is_refusal) = match &trouble {
                    Trouble::Refused(it) => (matches!(&*it.sqlstate, NOT_ADMITTED | "08P01"), true),
                    Trouble::Lost(error) => (error.kind() == io::ErrorKind::Unsupported, false),
                    Trouble::TooLarge => (false, false),
                };
                // That the second way is closed says less than why the first failed.
                if is_encrypted == ways[0] || is_refusal || !is_about_tls {
                    problem = trouble.to_string();
                }
                if !is_about_tls {
                    break;
                }
            }
        }
        Err(problem)
    }

    async fn connect(&self, mut route: Route) -> Result<Connection, Trouble> {
        let options = self.access.url.options.clone().unwrap_or_default();
        let mut connection = self.log_in(&mut route, &options).await?;
        let safeguards = self.probe(&mut connection).await?;
        if !connection.is_direct || safeguards.is_empty() {
            let local = safeguards.iter().map(|setting| format!("SET LOCAL {setting}"));
            connection.safeguards = local.collect();
            return Ok(connection);
        }
        // Options of the login outlast each reset, and so cost nothing. PgBouncer refuses them.
        drop(connection);
        let options = safeguards.iter().fold(options, |all, setting| format!("{all} -c {setting}"));
        let mut connection = self.log_in(&mut route, &options).await?;
        connection.is_direct = true;
        Ok(connection)
    }

    async fn log_in(&self, route: &mut Route, options: &str) -> Result<Connection, Trouble> {
        let (transport, end_point) = route.open().await?;
        let mut connection = Connection::new(transport);
        connection.is_encrypted = route.tls.is_some();
        let key = login::log_in(&mut connection, &self.access, options, end_point).await?;
        connection.canceller = key.map(|key| Arc::new(Canceller { route: route.clone(), key }));
        Ok(connection)
    }

    /// Returns the settings by which the server itself frees the locks of a host that has frozen or
    /// died. Those that its administrator has chosen stay. Others make it write exact numbers and ISO times.
    async fn probe(&self, connection: &mut Connection) -> Result<Vec<String>, Trouble> {
        const IDLE: &str = "idle_in_transaction_session_timeout";
        const CHECK: &str = "client_connection_check_interval";
        let question = format!(
            "SELECT current_setting('transaction_read_only') = 'on', current_setting('{IDLE}') = '0', \
             current_setting('{CHECK}', true) = '0', pg_backend_pid() = $1, \
             current_setting('extra_float_digits')::int < 1, style NOT LIKE 'ISO%', style LIKE '%DMY', \
             style LIKE '%YMD' FROM current_setting('DateStyle') style"
        );
        // A pooler makes up the process id that it gives at the login.
        let process = connection.canceller.as_ref().map_or(0, |canceller| canceller.key.0);
        let rows = connection.run(&question, &[SqlValue::Integer(process.into())]).await?.rows;
        let holds = |at| rows.first().and_then(|row| row.get(at)) == Some(&SqlValue::Boolean(true));
        if self.access.url.needs_primary && holds(0) {
            return Err(io::Error::other("it takes no writes").into());
        }
        connection.is_direct = holds(3);
        let idle_ms = (self.access.timeout + IDLE_MARGIN).as_millis().min(i32::MAX as u128);
        let mut settings = Vec::from_iter(holds(1).then(|| format!("{IDLE}={idle_ms}")));
        settings.extend(holds(4).then(|| "extra_float_digits=1".into()));
        let order = if holds(6) {
            "DMY"
        } else if holds(7) {
            "YMD"
        } else {
            "MDY"
        };
        settings.extend(holds(5).then(|| format!("DateStyle=ISO,{order}")));
        if holds(2) {
            // A server on a system that cannot check refuses the setting.
            let trial = format!("SELECT set_config('{CHECK}', '1000', true)");
            match connection.run(&trial, &[]).await {
                Ok(_) => settings.push(format!("{CHECK}=1000")),
                Err(Trouble::Refused(_)) => {}
                Err(trouble) => return Err(trouble),
            }
        }
        Ok(settings)
    }
}

impl Route {
    /// Fails as `Unsupported` if the server cannot be reached with TLS.
    async fn open(&mut self) -> io::Result<Opened> {
        if self.host.starts_with('/') {
            let path = format!("{}/.s.PGSQL.{}", self.host, self.port);
            return Ok((Box::new(UnixStream::connect(path).await?), None));
        }
        let mut stream = match self.address {
            Some(address) => TcpStream::connect(address).await?,
            None => TcpStream::connect((&*self.host, self.port)).await?,
        };
        self.address = Some(stream.peer_addr()?);
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE / 6)?;
        let Some(connector) = &self.tls else { return Ok((Box::new(stream), None)) };

        let unsupported = |problem: String| io::Error::new(io::ErrorKind::Unsupported, problem);
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        stream.write_all(&request).await?;
        // One byte only, since whatever follows it unencrypted may be anybody's.
        if stream.read_u8().await? != b'S' {
            return Err(unsupported("it offers no TLS; turn that on, or lower `sslmode`".into()));
        }
        let name = ServerName::try_from(self.host.clone())
            .map_err(|_| unsupported("TLS cannot use the URL's host name".into()))?;
        let stream = connector.connect(name, stream).await.map_err(|error| {
            unsupported(format!("TLS failed: {error}; check `sslmode` and `sslrootcert`"))
        })?;
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let end_point = certificate.and_then(|certificate| tls::end_point(certificate));
        Ok((Box::new(stream), end_point))
    }
}

impl Canceller {
    /// Returns once the server has taken the request, which says nothing of its effect.
    pub async fn cancel(&self) -> io::Result<()> {
        let (mut transport, _) = self.route.clone().open().await?;
        let mut request = BytesMut::new();
        frontend::cancel_request(self.key.0, self.key.1, &mut request);
        transport.write_all(&request).await?;
        transport.flush().await?;
        // PgBouncer forgets a request whose sender hangs up first.
        transport.read(&mut [0]).await.map(drop)
    }
}
