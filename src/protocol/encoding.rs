//! The body of a request or a reply: a little-endian u32 length, that many bytes of JSON, and then a raw payload.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A body is the length of its JSON, the JSON, and then any raw bytes. Returns it with its checksum.
pub fn encode(message: &impl Serialize, payload: &[u8]) -> (Bytes, String) {
    let json = serde_json::to_vec(message).expect("messages are plain data");
    let body = [&(json.len() as u32).to_le_bytes()[..], &json, payload].concat();
    let checksum = blake3::hash(&body).to_hex().to_string();
    (body.into(), checksum)
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the message was damaged on its way")]
    Checksum,
    /// Without the parser's words, which could quote a secret.
    #[error("the message is not one that this release knows")]
    Unknown,
}

pub fn decode<T: DeserializeOwned>(
    body: &Bytes,
    checksum: Option<&str>,
) -> Result<(T, Bytes), DecodeError> {
    if checksum != Some(&blake3::hash(body).to_hex()) {
        return Err(DecodeError::Checksum);
    }
    let (size, rest) = body.split_first_chunk().ok_or(DecodeError::Unknown)?;
    let json = rest.get(..u32::from_le_bytes(*size) as usize).ok_or(DecodeError::Unknown)?;
    Ok((
        serde_json::from_slice(json).map_err(|_| DecodeError::Unknown)?,
        body.slice(size.len() + json.len()..),
    ))
}
