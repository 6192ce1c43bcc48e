//! Reads files from a web server, in ranges where it allows that.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::percent_decode_str;
use reqwest::{Response, StatusCode, Url};

use super::{InputError, Remote, Source, entry};
use crate::transfer::{DATA_CENTER_WORKERS, Entry, Piece, TransferError, TransferResult, Tree};
use crate::util::failure::chain;
use crate::util::http::{Network, header};
use crate::util::time::secs;
use crate::util::{lock, text};

const PARALLEL_REQUESTS: usize = 4;
const SIGNATURE_KEYS: &str =
    "signature expires policy key-pair-id awsaccesskeyid googleaccessid sig se st";
/// How long a server may be silent.
const SILENCE: std::time::Duration = secs(45);

/// A client for one server. Its token is not passed on to another host.
#[derive(Clone)]
pub struct Server {
    client: reqwest::Client,
    token: Option<String>,
}

fn unreachable(error: reqwest::Error) -> InputError {
    InputError::Unreachable(chain(&error.without_url()))
}

fn silent<T>(_: T) -> InputError {
    InputError::Unreachable("the server stopped answering".into())
}

impl Server {
    pub fn new(token: Option<String>) -> Result<Self, InputError> {
        let network = Network::following_redirects()
            .map_err(|failure| InputError::Unusable(failure.message))?;
        Ok(Self { client: network.0, token })
    }

    /// `range` is the offset and the length.
    pub async fn get(&self, url: &str, range: Option<(u64, u64)>) -> Result<Response, InputError> {
        let mut request = self.client.get(url);
        if let Some((offset, len)) = range {
            request = request.header("range", format!("bytes={offset}-{}", offset + len - 1));
        }
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let reply = tokio::time::timeout(SILENCE, request.send())
            .await
            .map_err(silent)?
            .map_err(unreachable)?;
        let detail = header(reply.headers(), "x-error-message")
            .map(|why| format!(": {}", text::excerpt(why)));
        let why = format!("the server answered {}{}", reply.status(), detail.unwrap_or_default());
        match reply.status().as_u16() {
            // An empty file has no first byte.
            200 | 206 | 416 => Ok(reply),
            401 | 403 => Err(InputError::Forbidden(why)),
            404 | 410 => Err(InputError::Missing(why)),
            408 | 429 | 500.. => Err(InputError::Unreachable(why)),
            _ => Err(InputError::Unusable(why)),
        }
    }
}

pub async fn next_chunk(reply: &mut Response) -> Result<Option<Bytes>, InputError> {
    tokio::time::timeout(SILENCE, reply.chunk()).await.map_err(silent)?.map_err(unreachable)
}

/// Reads at most `len` bytes of a reply, after the first `skipped`.
pub async fn body(mut reply: Response, mut skipped: u64, len: u64) -> Result<Vec<u8>, InputError> {
    let mut data = Vec::with_capacity(reply.content_length().unwrap_or(0).min(len) as usize);
    while let Some(chunk) = next_chunk(&mut reply).await? {
        let start = skipped.min(chunk.len() as u64);
        skipped -= start;
        data.extend_from_slice(&chunk[start as usize..]);
        if data.len() as u64 > len {
            data.truncate(len as usize);
            break;
        }
    }
    Ok(data)
}

/// Files on one server, by name.
pub struct Files {
    server: Server,
    urls: HashMap<String, String>,
    /// Where a file's URL last led. Hugging Face limits how often it may be asked for that.
    redirects: Mutex<HashMap<String, String>>,
}

impl Files {
    pub fn new(server: Server, urls: HashMap<String, String>) -> Self {
        Self { server, urls, redirects: Mutex::default() }
    }

    async fn request(&self, piece: &Piece) -> Result<Response, InputError> {
        let (name, range) = (&piece.entry.path, Some((piece.offset, piece.len)));
        let redirect = lock(&self.redirects).get(name).cloned();
        // Such an address is signed, and expires.
        if let Some(url) = redirect
            && let Ok(reply) =
                (Server { token: None, ..self.server.clone() }).get(&url, range).await
        {
            return Ok(reply);
        }
        let url = self.urls.get(name).map_or("", String::as_str);
        let reply = self.server.get(url, range).await?;
        if !piece.is_whole()
            && Url::parse(url).is_ok_and(|url| url.origin() != reply.url().origin())
        {
            lock(&self.redirects).insert(name.clone(), reply.url().to_string());
        }
        Ok(reply)
    }

    async fn read_piece(&self, piece: &Piece) -> Result<Vec<u8>, InputError> {
        if piece.len == 0 {
            return Ok(Vec::new());
        }
        let reply = self.request(piece).await?;
        let is_range = reply.status() == StatusCode::PARTIAL_CONTENT;
        let start = header(reply.headers(), "content-range")
            .and_then(|range| range.split([' ', '-']).nth(1)?.parse().ok());
        if size_of(&reply).is_some_and(|size| size != piece.entry.size)
            || is_range && start != Some(piece.offset)
        {
            return Err(InputError::Unusable(
                "the server sent another file or range than was listed".into(),
            ));
        }
        let data = body(reply, if is_range { 0 } else { piece.offset }, piece.len).await?;
        Some(data).filter(|data| data.len() as u64 == piece.len).ok_or_else(|| silent(()))
    }
}

#[async_trait]
impl Tree for Files {
    fn workers(&self) -> usize {
        DATA_CENTER_WORKERS
    }

    async fn read(&self, pieces: &[Piece]) -> TransferResult<Bytes> {
        let reads: Vec<_> = pieces.iter().map(|piece| self.read_piece(piece)).collect();
        match stream::iter(reads).buffered(PARALLEL_REQUESTS).try_concat().await {
            Ok(data) => Ok(data.into()),
            Err(InputError::Unreachable(why)) => Err(TransferError::Unreachable(why)),
            Err(other) => Err(TransferError::Failed(other.to_string())),
        }
    }

    async fn write(&self, _: &[Piece], _: Bytes) -> TransferResult<()> {
        self.commit(&[]).await
    }

    async fn commit(&self, _: &[Entry]) -> TransferResult<()> {
        Err(TransferError::Failed("a web server cannot be written".into()))
    }
}

/// The size of the whole file that a reply is about.
fn size_of(reply: &Response) -> Option<u64> {
    match reply.status() {
        StatusCode::OK => reply.content_length(),
        _ => header(reply.headers(), "content-range")?.rsplit('/').next()?.parse().ok(),
    }
}

/// The part of a query string that may choose the file. A signature does not, and is new in each signed URL.
fn selector(url: &str) -> String {
    let is_signature = |key: &str| {
        let key = key.to_lowercase();
        key.starts_with("x-amz-")
            || key.starts_with("x-goog-")
            || SIGNATURE_KEYS.split(' ').any(|known| known == key)
    };
    let Ok(url) = Url::parse(url) else { return String::new() };
    let pairs = url.query_pairs().filter(|(key, _)| !is_signature(key));
    url.username().to_owned() + &text::join(pairs.map(|(key, value)| format!("&{key}={value}")), "")
}

/// Opens one file. It is asked for with a GET, since a signed URL refuses a HEAD.
pub async fn open(url: &str) -> Result<Remote, InputError> {
    let server = Server::new(None)?;
    let reply = server.get(url, Some((0, 1))).await?;
    let name = Url::parse(url).ok().and_then(|url| {
        Some(percent_decode_str(url.path_segments()?.next_back()?).decode_utf8_lossy().into_owned())
    });
    let name = name
        .filter(|name| !name.contains('/') && !["", ".", ".."].contains(&name.as_str()))
        .unwrap_or("download".into());
    let tags = ["etag", "last-modified"].map(|name| header(reply.headers(), name));
    let has_versions = tags.iter().any(Option::is_some);
    let version = tags.map(Option::unwrap_or_default).join(" ") + &selector(url);
    let size = size_of(&reply);
    let source = match size.filter(|_| reply.status() != StatusCode::OK) {
        Some(_) => Source::Ranges(Arc::new(Files::new(
            server,
            HashMap::from([(name.clone(), url.into())]),
        ))),
        None => Source::Whole(server, url.into()),
    };
    let entries = vec![entry(name, size.unwrap_or(0), &version)];
    Ok(Remote {
        entries,
        folder: None,
        revision: None,
        sha256: HashMap::new(),
        has_versions,
        source,
    })
}
