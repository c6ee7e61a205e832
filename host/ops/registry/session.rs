//! Requests to one repository of a registry: the scheme, signing in, and redirects.

use std::time::Duration;

use anyhow::{Context as _, anyhow, bail, ensure};
use docker_credential::DockerCredential::{self, IdentityToken, UsernamePassword};
use http::{StatusCode, header};
use http_auth::ChallengeRef;
use reqwest::{Client, RequestBuilder, Response, redirect};
use url::{Host, Url, form_urlencoded};

use super::{Reference, credentials};
use crate::model::text;
use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
const MAX_TOKEN_BYTES: u64 = 1 << 20;

enum Access {
    Anonymous,
    Password(String, String),
    Token(String),
}

pub struct Session<'a> {
    reference: &'a Reference,
    client: Client,
    origin: Url,
    access: Access,
}

impl<'a> Session<'a> {
    pub async fn open(reference: &'a Reference) -> anyhow::Result<Self> {
        let mut origin = reference.origin.clone();
        let client = Client::builder()
            .tls_backend_preconfigured(
                tls::trusting(tls::system_authorities()).with_no_client_auth(),
            )
            .user_agent(concat!("caddis/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(SILENCE_TIMEOUT);
        let client = if is_loopback(&origin) { client.no_proxy() } else { client }.build()?;
        // A registry on this machine may speak either, and only trying tells which.
        if is_loopback(&origin)
            && let Err(error) = client.get(origin.join("v2/")?).send().await
            && !is_about_certificate(&cause(error))
        {
            origin = Url::parse(&format!("http://{}/", reference.registry))?;
        }
        Ok(Self { reference, client, origin, access: Access::Anonymous })
    }

    /// Signs in if the registry asks. `None` if it has no such thing.
    pub async fn get(&mut self, path: &str, accept: &str) -> anyhow::Result<Option<Response>> {
        let Reference { registry, repository, .. } = self.reference;
        let url = self.origin.join(&format!("v2/{repository}/{path}"))?;
        let mut response = self.follow(url.clone(), accept).await?;
        if self.is_challenge(&response) {
            let file = credentials::file();
            let credential = credentials::find(&file, registry).await?;
            let (file, fix) = (file.display(), credentials::how_to_sign_in(registry));
            let refusal = match credential {
                Some(_) => format!(
                    "{registry} refused the sign-in from {file}; {fix} as a user who may pull {repository}"
                ),
                None => format!(
                    "{registry} needs a password for {repository}, and {file} has none for it; {fix}"
                ),
            };
            self.access = self.answer(&response, credential).await?.context(refusal.clone())?;
            response = self.follow(url, accept).await?;
            ensure!(!self.is_challenge(&response), refusal);
        }
        let (status, server) = (response.status(), name_of(response.url()));
        match status {
            StatusCode::OK => Ok(Some(response)),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(
                "{server} refused with {status}; {} as a user who may pull {repository}",
                credentials::how_to_sign_in(registry)
            ),
            _ => Err(unexpected(&response)),
        }
    }

    /// A server that the registry redirects to cannot ask for the sign-in.
    fn is_challenge(&self, response: &Response) -> bool {
        response.status() == StatusCode::UNAUTHORIZED && self.is_registry(response.url())
    }

    fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.origin.origin()
    }

    async fn follow(&self, mut url: Url, accept: &str) -> anyhow::Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let request = self.client.get(url.clone()).header(header::ACCEPT, accept);
            let request = match &self.access {
                _ if !self.is_registry(&url) => request,
                Access::Anonymous => request,
                Access::Password(user, password) => request.basic_auth(user, Some(password)),
                Access::Token(token) => request.bearer_auth(token),
            };
            let response = self.send(request, &url).await?;
            let location = response.headers().get(header::LOCATION);
            match location.and_then(|it| url.join(it.to_str().ok()?).ok()) {
                Some(next) if response.status().is_redirection() => url = next,
                _ => return Ok(response),
            }
        }
        bail!("{} redirects too many times; tell whoever runs it", self.reference.registry)
    }

    async fn send(&self, request: RequestBuilder, url: &Url) -> anyhow::Result<Response> {
        let server = name_of(url);
        ensure!(
            may_visit(&self.origin, url),
            "{} leads to {server} without HTTPS; tell whoever runs it",
            self.reference.registry
        );
        request.send().await.map_err(|error| {
            let cause = cause(error);
            let fix = if is_about_certificate(&cause) {
                "for a private authority, set SSL_CERT_FILE to its certificate"
            } else {
                "check the address and the network. Only a registry on loopback may lack HTTPS"
            };
            anyhow!("cannot reach {server}: {cause}; {fix}")
        })
    }

    /// `None` if this credential, or the lack of one, gives no access.
    async fn answer(
        &self,
        response: &Response,
        credential: Option<DockerCredential>,
    ) -> anyhow::Result<Option<Access>> {
        let headers = response.headers().get_all(header::WWW_AUTHENTICATE).iter();
        let parsed = headers.filter_map(|it| http_auth::parse_challenges(it.to_str().ok()?).ok());
        let bearer = parsed.flatten().find(|it| it.scheme.eq_ignore_ascii_case("bearer"));
        Ok(match (bearer, credential) {
            (Some(bearer), credential) => self.token(&bearer, credential).await?.map(Access::Token),
            (None, Some(UsernamePassword(user, password))) => {
                Some(Access::Password(user, password))
            }
            (None, _) => None,
        })
    }

    /// Asks the service that the registry names. Public repositories need a token too.
    async fn token(
        &self,
        challenge: &ChallengeRef<'_>,
        credential: Option<DockerCredential>,
    ) -> anyhow::Result<Option<String>> {
        let Reference { registry, repository, .. } = self.reference;
        let parameter = |name: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut url =
            parameter("realm").and_then(|it| Url::parse(&it).ok()).with_context(|| {
                format!("{registry} does not say where to sign in; tell whoever runs it")
            })?;
        let mut fields = vec![("scope", format!("repository:{repository}:pull"))];
        fields.extend(parameter("service").map(|service| ("service", service)));
        let request = if let Some(IdentityToken(token)) = &credential {
            let form = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(fields)
                .extend_pairs([("grant_type", "refresh_token"), ("client_id", "caddis")])
                .append_pair("refresh_token", token)
                .finish();
            let request = self.client.post(url.clone()).body(form);
            request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
        } else {
            url.query_pairs_mut().extend_pairs(fields);
            self.client.get(url.clone())
        };
        let request = match credential {
            Some(UsernamePassword(user, password)) => request.basic_auth(user, Some(password)),
            _ => request,
        };
        let response = self.send(request, &url).await?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                return Ok(None);
            }
            _ => return Err(unexpected(&response)),
        }
        let body = read(response, MAX_TOKEN_BYTES, |_| ()).await?.unwrap_or_default();
        let answer: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        let missing = || format!("{} sent no token; tell whoever runs it", name_of(&url));
        Ok(Some(token.with_context(missing)?.into()))
    }
}

/// `None` if there is more than `most`, whatever length the server has stated.
pub async fn read(
    mut response: Response,
    most: u64,
    on_progress: impl Fn(u64),
) -> anyhow::Result<Option<Vec<u8>>> {
    let (mut body, server) = (Vec::new(), name_of(response.url()));
    let cut = |error| anyhow!("the answer of {server} was cut short: {}; try again", cause(error));
    while let Some(chunk) = response.chunk().await.map_err(cut)? {
        if (body.len() + chunk.len()) as u64 > most {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
        on_progress(body.len() as u64);
    }
    Ok(Some(body))
}

/// Without the body, which could repeat the sign-in.
fn unexpected(response: &Response) -> anyhow::Error {
    let (status, server) = (response.status(), name_of(response.url()));
    let may_pass = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
    let fix = if may_pass { "try again later" } else { "check that it is an OCI registry" };
    anyhow!("{server} answered {status}; {fix}")
}

/// Without the URL, since that of a redirect is often signed.
fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "it did not answer in time".into();
    }
    text::escaped(anyhow::Error::new(error.without_url()).root_cause().to_string().as_bytes())
}

fn is_about_certificate(cause: &str) -> bool {
    cause.contains("certificate")
}

fn name_of(url: &Url) -> String {
    url[url::Position::BeforeHost..url::Position::AfterPort].into()
}

fn may_visit(registry: &Url, url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback(registry) && is_loopback(url))
}

fn is_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_only_from_loopback_to_loopback() {
        for (registry, url, expected) in [
            ("https://r.test", "https://blobs.test", true),
            ("http://localhost:1", "http://[::1]:2", true),
            ("http://127.0.0.1:1", "http://127.0.0.1:2", true),
            ("https://r.test", "http://r.test", false),
            ("https://r.test", "http://127.0.0.1", false),
            ("http://127.0.0.1", "http://localhost.test", false),
            ("http://127.0.0.1", "ftp://127.0.0.1", false),
        ] {
            let (registry, url) = (registry.parse().unwrap(), url.parse().unwrap());
            assert_eq!(may_visit(&registry, &url), expected, "{registry} to {url}");
        }
    }
}
