//! A registry's sign-in, from Docker's config file or from the helper that the file names.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, bail};
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};

use crate::model::text;

/// Long enough for a person to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

pub fn file() -> PathBuf {
    let folder = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(PathBuf::from);
    let folder = folder.unwrap_or_else(|| dirs::home_dir().unwrap_or_default().join(".docker"));
    folder.join("config.json")
}

pub async fn find(file: &Path, registry: &str) -> anyhow::Result<Option<DockerCredential>> {
    let shown = file.display();
    let config = match tokio::fs::read(file).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {shown}"))?,
    };
    // The runtime would wait at exit for a blocking task whose helper hangs, but not for a thread.
    let ((sender, receiver), name) = (tokio::sync::oneshot::channel(), registry.to_owned());
    std::thread::Builder::new().spawn(move || {
        _ = sender.send(docker_credential::get_credential_from_reader(&config[..], &name));
    })?;
    let helper = format!("the credential helper that {shown} names for {registry}");
    let found = tokio::time::timeout(HELPER_TIMEOUT, receiver).await.with_context(|| {
        format!("{helper} did not answer in {}; try it by hand", text::duration(HELPER_TIMEOUT))
    })?;
    // What a helper prints may hold the secret, so none of it is shown.
    match found? {
        Ok(credential) => Ok(Some(credential)),
        Err(Failure::NoCredentialConfigured) => Ok(None),
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            Ok(None)
        }
        Err(Failure::HelperFailure { .. } | Failure::MalformedHelperResponse) => {
            bail!("{helper} failed; run its `get` by hand to see why")
        }
        Err(Failure::HelperCommunicationError) => {
            bail!("cannot run {helper}; put its docker-credential-* program on PATH")
        }
        Err(Failure::CredentialDecodingError | Failure::CredentialMismatchError) => {
            bail!("the sign-in for {registry} in {shown} is damaged; {}", how_to_sign_in(registry))
        }
        Err(Failure::ConfigNotFound | Failure::ConfigReadError) => {
            bail!("{shown} is not a Docker config file; fix it, or point DOCKER_CONFIG elsewhere")
        }
    }
}

pub fn how_to_sign_in(registry: &str) -> String {
    format!("run `docker login {registry}` or `oras login {registry}`")
}
