//! Pulls a component from an OCI registry, and trusts only what its digests prove.

mod credentials;
mod reference;
mod session;

use std::time::Duration;

use anyhow::{Context as _, anyhow, bail, ensure};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use sha2::{Digest as _, Sha256};

use self::reference::is_digest;
pub use self::reference::{Reference, SCHEME};
use self::session::Session;
use crate::config::Size;
use crate::model::text;
use crate::stored::versions::MAX_COMPONENT_BYTES;

/// Ends a pull that trickles.
const PULL_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MAX_MANIFEST_BYTES: u64 = 4 << 20;

/// A registry hides a manifest whose type is not asked for, so those of containers are here too.
const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";
const CONTAINER_CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
const LAYER_TYPE: &str = "application/wasm";
const HOW_TO_PUSH: &str = "push the component with `oras push REFERENCE FILE:application/wasm`";

#[derive(Deserialize)]
struct Manifest {
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
    /// Only an index has this.
    manifests: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
    size: u64,
}

/// `on_progress` is given the bytes received, and those expected.
pub async fn pull(reference: &Reference, on_progress: impl Fn(u64, u64)) -> anyhow::Result<Bytes> {
    let pulled = tokio::time::timeout(PULL_TIMEOUT, async {
        let mut session = Session::open(reference).await?;
        let layer = fetch_manifest(&mut session, reference).await?.into_layer()?;
        fetch_layer(&mut session, &layer, on_progress).await
    });
    pulled.await.map_err(|_| {
        let limit = text::duration(PULL_TIMEOUT);
        anyhow!("it took more than {limit}; try again, or fetch it and deploy the file")
    })?
}

async fn fetch_manifest(
    session: &mut Session<'_>,
    reference: &Reference,
) -> anyhow::Result<Manifest> {
    let Reference { registry, repository, version, .. } = reference;
    let response = session.get(&format!("manifests/{version}"), MANIFEST_TYPES).await?;
    let response = response.with_context(|| {
        let kind = if is_digest(version) { "manifest" } else { "tag" };
        format!("{registry} has no {kind} `{version}` in {repository}; check the names, or push it")
    })?;
    let no_manifest = || format!("{registry} sent no manifest; check that it is an OCI registry");
    let body = session::read(response, MAX_MANIFEST_BYTES, |_| ()).await?;
    let body = body.with_context(no_manifest)?;
    ensure!(
        !is_digest(version) || digest_of(&body) == *version,
        "its manifest was altered, and does not have that digest; push it again"
    );
    serde_json::from_slice(&body).ok().with_context(no_manifest)
}

impl Manifest {
    /// Tools differ in the config that they give a component, so only the layer decides.
    fn into_layer(self) -> anyhow::Result<Descriptor> {
        ensure!(
            self.manifests.is_none(),
            "it is an image index, and not a component; {HOW_TO_PUSH}"
        );
        let config_type = self.config.map(|config| config.media_type).unwrap_or_default();
        let layer = match <[Descriptor; 1]>::try_from(self.layers) {
            Ok([layer]) if layer.media_type == LAYER_TYPE => layer,
            _ if CONTAINER_CONFIG_TYPES.contains(&config_type.as_str()) => {
                bail!("it is a container image, and not a component; {HOW_TO_PUSH}")
            }
            Ok([layer]) => {
                let found = text::preview(layer.media_type.as_bytes(), 100);
                bail!("its layer has the type {found}, and not {LAYER_TYPE}; {HOW_TO_PUSH}")
            }
            Err(layers) => {
                let layers = text::count(layers.len(), "layer");
                bail!("it has {layers}, and a component has one; {HOW_TO_PUSH}")
            }
        };
        ensure!(is_digest(&layer.digest), "its layer has no SHA-256 digest; {HOW_TO_PUSH}");
        ensure!(
            layer.size <= MAX_COMPONENT_BYTES,
            "it is larger than {}; build it for release, and without debug information",
            Size(MAX_COMPONENT_BYTES)
        );
        Ok(layer)
    }
}

async fn fetch_layer(
    session: &mut Session<'_>,
    layer: &Descriptor,
    on_progress: impl Fn(u64, u64),
) -> anyhow::Result<Bytes> {
    const FIX: &str = "delete it from the registry, and push it again";
    let Descriptor { digest, size, .. } = layer;
    let response = session.get(&format!("blobs/{digest}"), "*/*").await?;
    let response = response.context("the registry has lost its layer; push it again")?;
    let wasm = session::read(response, *size, |received| on_progress(received, *size)).await?;
    let wasm = wasm.with_context(|| {
        format!("its layer was altered, and has more than the manifest's {size} bytes; {FIX}")
    })?;
    let received = wasm.len() as u64;
    ensure!(received == *size, "its layer is cut short, at {received} of {size} bytes; {FIX}");
    ensure!(
        digest_of(&wasm) == *digest,
        "its layer was altered, and does not have the manifest's digest {digest}; {FIX}"
    );
    Ok(wasm.into())
}

fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}
