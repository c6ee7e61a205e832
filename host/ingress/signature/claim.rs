//! Reads each scheme's headers.

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hex::FromHex as _;
use http::{HeaderMap, HeaderName};
use smallvec::{SmallVec, smallvec};

use crate::config::Scheme;

pub const STANDARD_ID: &str = "webhook-id";
pub const STANDARD_TIME: &str = "webhook-timestamp";
/// Each costs a pass over the body. A sender that rotates its key gives two.
const MAX_PUBLIC_SIGNATURES: usize = 4;

type Mac = [u8; 32];

/// What a request says about itself, none of which is checked yet.
#[derive(Default)]
pub struct Claim<'a> {
    /// What is signed ahead of the body.
    pub preamble: SmallVec<[&'a str; 4]>,
    /// In seconds since 1970.
    pub time: Option<u64>,
    pub macs: SmallVec<[Mac; 2]>,
    /// Those made with a private key.
    pub signatures: Vec<Vec<u8>>,
}

impl<'a> Claim<'a> {
    /// The error names the header that is missing or malformed.
    pub fn read<'n>(
        scheme: Scheme,
        header: &'n HeaderName,
        prefix: Option<&str>,
        headers: &'a HeaderMap,
    ) -> Result<Self, &'n str> {
        let text = |name: &'n str| headers.get(name).and_then(|it| it.to_str().ok()).ok_or(name);
        let (name, mut claim) = (header.as_str(), Self::default());
        let value = text(name)?;
        match scheme {
            Scheme::Github => claim.macs.extend(value.strip_prefix("sha256=").and_then(from_hex)),
            Scheme::HmacSha256 => {
                let bare = match prefix {
                    Some(prefix) => value.strip_prefix(prefix).ok_or(name)?,
                    None => value.strip_prefix("sha256=").unwrap_or(value),
                };
                claim.macs.extend(from_hex(bare).or_else(|| from_base64(bare)));
            }
            Scheme::Stripe => {
                let tagged = |tag| value.split(',').filter_map(move |it| it.strip_prefix(tag));
                let time = tagged("t=").next().ok_or(name)?;
                claim.time = Some(seconds(time).ok_or(name)?);
                claim.preamble = smallvec![time, "."];
                // Any other version is left out, so that none can be a way down to a weaker one.
                claim.macs.extend(tagged("v1=").filter_map(from_hex));
            }
            Scheme::Standard => {
                let tagged = |tag| value.split(' ').filter_map(move |it| it.strip_prefix(tag));
                let (id, time) = (text(STANDARD_ID)?, text(STANDARD_TIME)?);
                claim.time = Some(seconds(time).ok_or(STANDARD_TIME)?);
                claim.preamble = smallvec![id, ".", time, "."];
                claim.macs.extend(tagged("v1,").filter_map(from_base64));
                let public = tagged("v1a,").filter_map(decode_base64);
                claim.signatures.extend(public.take(MAX_PUBLIC_SIGNATURES));
            }
        }
        if claim.macs.is_empty() && claim.signatures.is_empty() { Err(name) } else { Ok(claim) }
    }
}

fn seconds(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn from_hex(text: &str) -> Option<Mac> {
    Mac::from_hex(text).ok()
}

fn from_base64(text: &str) -> Option<Mac> {
    decode_base64(text)?.try_into().ok()
}

/// With its padding or without.
pub fn decode_base64(text: &str) -> Option<Vec<u8>> {
    const ENGINE: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    ENGINE.decode(text).ok()
}
