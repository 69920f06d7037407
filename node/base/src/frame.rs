//! Messages on a stream: four bytes of big-endian length, then CBOR.

use std::io::{self, ErrorKind, IoSlice};

use covey_types::cbor;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    cbor::append(&mut bytes, value);
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    cbor::try_decode(bytes).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

/// Adds one frame to `buffer`.
pub fn append(buffer: &mut Vec<u8>, message: &impl Serialize) {
    let start = buffer.len();
    buffer.extend([0; 4]);
    cbor::append(buffer, message);
    let length = (buffer.len() - start - 4) as u32;
    buffer[start..][..4].copy_from_slice(&length.to_be_bytes());
}

pub async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    append(&mut buffer, message);
    write_bytes(stream, &buffer).await
}

/// Writes and flushes: TLS may otherwise keep the last record back.
pub async fn write_bytes(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

/// Like [`write_bytes`], for two slices that should share their TLS records and packets.
pub async fn write_both(
    stream: &mut (impl AsyncWrite + Unpin),
    first: &[u8],
    second: &[u8],
) -> io::Result<()> {
    let mut slices = &mut [IoSlice::new(first), IoSlice::new(second)][..];
    IoSlice::advance_slices(&mut slices, 0);
    while !slices.is_empty() {
        match stream.write_vectored(slices).await? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut slices, written),
        }
    }
    stream.flush().await
}

/// Reads one frame, refusing a longer one than `max_bytes` before it allocates. Not cancel-safe.
pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> io::Result<T> {
    decode(&read_encoded(stream, max_bytes).await?)
}

pub async fn read_encoded(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await.map_err(name_the_end)? as usize;
    if length > max_bytes {
        let message = format!("a frame of {length} bytes is over the limit of {max_bytes}");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    let mut bytes = vec![0; length];
    read_bytes(stream, &mut bytes).await.map(|()| bytes)
}

pub async fn read_bytes(stream: &mut (impl AsyncRead + Unpin), bytes: &mut [u8]) -> io::Result<()> {
    stream.read_exact(bytes).await.map(drop).map_err(name_the_end)
}

fn name_the_end(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => io::Error::new(error.kind(), "the other end closed the link"),
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(mut bytes: &[u8]) -> String {
        read::<ciborium::Value>(&mut bytes, 1000).await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn no_declared_length_or_depth_is_believed() {
        assert_eq!(
            refusal(&[0xff; 4]).await,
            "a frame of 4294967295 bytes is over the limit of 1000"
        );
        // An array, a byte string and a map that each claim 2^63 entries.
        for major in [0x9b, 0x5b, 0xbb] {
            let frame = [0, 0, 0, 9, major, 0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];
            assert!(refusal(&frame).await.starts_with("malformed"));
        }
        let nested = [&[0, 0, 0, 200][..], &[0x81; 199], &[0]].concat();
        assert!(refusal(&nested).await.contains("recursion limit"));
    }
}
