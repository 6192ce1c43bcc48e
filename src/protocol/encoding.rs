//! The body of a request or a reply: a little-endian u32 length, that many bytes of JSON, and then a raw payload.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Returns the body for a message and its payload, and the body's checksum.
pub fn encode(message: &impl Serialize, payload: &[u8]) -> (Bytes, String) {
    let json = serde_json::to_vec(message).expect("messages are plain data");
    let body = [&(json.len() as u32).to_le_bytes()[..], &json, payload].concat();
    let checksum = blake3::hash(&body).to_hex().to_string();
    (body.into(), checksum)
}

/// The reason why a body could not be decoded.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the message was damaged on its way")]
    Checksum,
    /// The parser's own error is left out, since it could quote a secret.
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::Config;

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 64, ..crate::util::property_config() })]

        #[test]
        fn a_message_and_its_payload_are_decoded_unchanged(
            message in any::<(String, Option<u64>)>(),
            payload in any::<Vec<u8>>(),
        ) {
            let (body, checksum) = encode(&message, &payload);
            let decoded = decode::<(String, Option<u64>)>(&body, Some(&checksum)).unwrap();
            prop_assert_eq!(decoded, (message, Bytes::from(payload)));
        }

        #[test]
        fn any_changed_byte_is_noticed(
            payload in any::<Vec<u8>>(),
            position in any::<prop::sample::Index>(),
            flipped_bits in 1_u8..=255,
        ) {
            let (body, checksum) = encode(&"message", &payload);
            let mut damaged = body.to_vec();
            damaged[position.index(body.len())] ^= flipped_bits;
            let decoded = decode::<String>(&damaged.into(), Some(&checksum));
            prop_assert!(matches!(decoded, Err(DecodeError::Checksum)));
        }

        #[test]
        fn a_length_beyond_the_end_of_the_body_is_an_error(json in any::<Vec<u8>>(), extra in 1_u32..1 << 31) {
            let body = [&(json.len() as u32 + extra).to_le_bytes()[..], &json].concat();
            let checksum = blake3::hash(&body).to_hex();
            let decoded = decode::<String>(&body.into(), Some(checksum.as_str()));
            prop_assert!(matches!(decoded, Err(DecodeError::Unknown)));
        }
    }
}
