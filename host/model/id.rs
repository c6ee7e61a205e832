//! Identifiers derived by hashing. They are stored, so the recipe never changes.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// 128 bits, shown as 32 hex digits and serialized as 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id([u8; 16]);

impl Id {
    /// From the thread's generator, which the system seeds, so it takes no system call.
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// One of the numbers below `count`, each as likely as another.
    pub fn among(self, count: u16) -> u16 {
        (u128::from_be_bytes(self.0) % u128::from(count.max(1))) as u16
    }

    pub fn hex(self) -> [u8; 32] {
        let mut digits = [0; 32];
        // It fails only if the lengths do not match.
        hex::encode_to_slice(self.0, &mut digits).ok();
        digits
    }
}

impl std::str::FromStr for Id {
    type Err = hex::FromHexError;

    fn from_str(digits: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(digits).map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(str::from_utf8(&self.hex()).map_err(|_| fmt::Error)?)
    }
}

/// SHA-256 over length-prefixed fields, so that no two lists of fields collide.
#[derive(Clone, Default)]
pub struct IdBuilder(Sha256);

impl IdBuilder {
    pub fn bytes(self, field: impl AsRef<[u8]>) -> Self {
        let field = field.as_ref();
        Self(self.number(field.len() as u64).0.chain_update(field))
    }

    pub fn number(self, field: u64) -> Self {
        Self(self.0.chain_update(field.to_be_bytes()))
    }

    pub fn id(self, field: Id) -> Self {
        Self(self.0.chain_update(field.0))
    }

    pub fn finish(self) -> Id {
        let mut id = [0; 16];
        id.copy_from_slice(&self.0.finalize()[..16]);
        Id(id)
    }
}
