//! What a message asks for, which the handler and the native client read alike.

pub const BUCKET: &str = "values";

pub struct Call<'a> {
    pub is_put: bool,
    pub key: &'a str,
    /// The size of the value to write, or to expect.
    pub bytes: usize,
}

impl<'a> Call<'a> {
    /// The subject ends in `get` or `put`, and the payload is a key and a size.
    pub fn of(subject: &str, payload: &'a [u8]) -> Self {
        let (key, bytes) = str::from_utf8(payload).unwrap().split_once(' ').unwrap();
        Self { is_put: subject.ends_with("put"), key, bytes: bytes.parse().unwrap() }
    }
}
