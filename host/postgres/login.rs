//! From a new stream to a connection that takes statements.

use std::io;

use fallible_iterator::FallibleIterator as _;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use super::answer::{Refusal, Trouble};
use super::connection::Connection;
use crate::config::{ChannelBinding, DatabaseAccess};

const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// The server chooses how long the password is hashed. It asks for 4,096 rounds by default.
const MAX_SCRAM_ROUNDS: u32 = 100_000;

fn refuse<T>(problem: &str) -> Result<T, Trouble> {
    Err(io::Error::other(problem).into())
}

/// `end_point` is the hash of the server's certificate. Returns the key that cancels statements.
pub async fn log_in(
    connection: &mut Connection,
    access: &DatabaseAccess,
    options: &str,
    end_point: Option<Vec<u8>>,
) -> Result<Option<(i32, i32)>, Trouble> {
    let url = &access.url;
    let mut parameters = vec![("user", &*url.user), ("database", &url.database)];
    parameters.push(("application_name", url.application_name.as_ref().unwrap_or(&access.owner)));
    parameters.push(("client_encoding", "UTF8"));
    parameters.extend((!options.is_empty()).then_some(("options", options)));
    frontend::startup_message(parameters, &mut connection.unsent)?;

    let password = || match &url.password {
        Some(password) => Ok(password.expose().as_bytes()),
        None => refuse(&format!("it asks for a password; set {}", password_keys(access))),
    };
    let must_bind = url.channel_binding == ChannelBinding::Require;
    let end_point = end_point.filter(|_| url.channel_binding != ChannelBinding::Disable);
    let (mut scram, mut is_bound, mut key) = (None, false, None);
    loop {
        if connection.peek().await? > MAX_MESSAGE_BYTES {
            return refuse("it does not speak PostgreSQL's protocol; check the host and the port");
        }
        let (message, to) = (connection.next().await?, &mut connection.unsent);
        match (message, &mut scram) {
            (Message::ErrorResponse(error), _) => {
                let mut refusal = Refusal::of(&error)?;
                let fix = match &*refusal.sqlstate {
                    WRONG_PASSWORD => format!("; check {}", password_keys(access)),
                    NO_SUCH_DATABASE => format!("; check `databases.{}.url`", access.name),
                    _ => String::new(),
                };
                refusal.reason += &fix;
                return Err(Trouble::Refused(refusal));
            }
            (Message::NoticeResponse(_), _) => {}
            (Message::AuthenticationSasl(offer), None) => {
                let can_bind =
                    offer.mechanisms().any(|name| Ok(name == sasl::SCRAM_SHA_256_PLUS))?;
                let (mechanism, binding) = match end_point.clone() {
                    Some(hash) if can_bind => {
                        (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                    }
                    _ if must_bind => return refuse(UNBOUND),
                    Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                    None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                };
                let exchange = scram.insert(ScramSha256::new(password()?, binding));
                frontend::sasl_initial_response(mechanism, exchange.message(), to)?;
                is_bound = mechanism == sasl::SCRAM_SHA_256_PLUS;
            }
            (Message::AuthenticationSaslContinue(challenge), Some(exchange)) => {
                if rounds(challenge.data()).is_none_or(|rounds| rounds > MAX_SCRAM_ROUNDS) {
                    return refuse(
                        "it asks for over 100,000 SCRAM iterations; lower its scram_iterations",
                    );
                }
                exchange.update(challenge.data())?;
                frontend::sasl_response(exchange.message(), to)?;
            }
            (Message::AuthenticationSaslFinal(proof), Some(exchange)) => {
                exchange.finish(proof.data())?;
                scram = None;
            }
            (_, Some(_)) => return refuse("it did not prove that it knows the password"),
            _ if must_bind && !is_bound => return refuse(UNBOUND),
            (Message::AuthenticationCleartextPassword, _) if !is_bound => {
                frontend::password_message(password()?, to)?;
            }
            (Message::AuthenticationMd5Password(challenge), _) if !is_bound => {
                let hash = md5_hash(url.user.as_bytes(), password()?, challenge.salt());
                frontend::password_message(hash.as_bytes(), to)?;
            }
            (Message::AuthenticationOk | Message::ParameterStatus(_), _) => {}
            (Message::BackendKeyData(data), _) => {
                key = Some((data.process_id(), data.secret_key()))
            }
            (Message::ReadyForQuery(_), _) => return Ok(key),
            _ => {
                return refuse(
                    "it asks for an authentication method that Caddis does not support; use \
                 scram-sha-256",
                );
            }
        }
    }
}

fn password_keys(DatabaseAccess { name, .. }: &DatabaseAccess) -> String {
    format!("`databases.{name}.password`, or the password in `databases.{name}.url`")
}

const WRONG_PASSWORD: &str = "28P01";
const NO_SUCH_DATABASE: &str = "3D000";

const UNBOUND: &str =
    "channel_binding=require needs TLS and a login by SCRAM-SHA-256-PLUS, which it does not offer";

fn rounds(challenge: &[u8]) -> Option<u32> {
    let mut attributes = str::from_utf8(challenge).ok()?.split(',');
    attributes.nth(2)?.strip_prefix("i=")?.parse().ok()
}
