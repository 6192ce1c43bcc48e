//! An input on Hugging Face: the files of one commit of a model or dataset.

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::web::{Files, Server, body};
use super::{Access, HubRepository, InputError, MOST_FILES, Remote, Source, entry};
use crate::transfer::{is_glob, is_under};
use crate::util::http::{LARGEST_BODY, header};
use crate::util::text;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

#[derive(Deserialize)]
struct Commit {
    sha: String,
}

/// A file or folder of a commit.
#[derive(Deserialize)]
struct Item {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    /// Its SHA-256. A gated repository hides it behind asterisks.
    oid: String,
}

/// Returns the reply, and the query string of the next page.
async fn ask<T: DeserializeOwned>(
    server: &Server,
    url: &str,
) -> Result<(T, Option<String>), InputError> {
    let reply = server.get(url, None).await?;
    let link = header(reply.headers(), "link")
        .and_then(|links| links.split(',').find(|link| link.contains(r#"rel="next""#)));
    let next = link.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
    let parsed = serde_json::from_slice(&body(reply, 0, LARGEST_BODY as u64).await?);
    Ok((
        parsed.map_err(|_| {
            InputError::Unusable("the reply is not that of Hugging Face; check HF_ENDPOINT".into())
        })?,
        next,
    ))
}

async fn list(server: &Server, tree: &str, part: &str) -> Result<Vec<Item>, InputError> {
    let patterns = [part.to_owned()];
    let is_wanted = is_under(&patterns);
    let mut files = Vec::new();
    let mut query = Some("recursive=true".to_owned());
    let mut seen = 0;
    while let Some(page) = query {
        let items: Vec<Item>;
        (items, query) = ask(server, &format!("{tree}?{page}")).await?;
        seen += items.len().max(1000);
        if seen > MOST_FILES {
            return Err(InputError::Unusable(format!(
                "it has more than the limit of {MOST_FILES} files"
            )));
        }
        files.extend(
            items
                .into_iter()
                .filter(|item| item.kind == "file" && (part.is_empty() || is_wanted(&item.path))),
        );
    }
    Ok(files)
}

/// `pinned` is the commit that the repository's revision had at launch.
pub async fn open(
    repository: &HubRepository,
    pinned: Option<&str>,
    access: &Access,
) -> Result<Remote, InputError> {
    let HubRepository { is_dataset, name, revision, part } = repository;
    let server = Server::new(access.token.clone())?;
    let hub = access.url.trim_end_matches('/');
    let (kind, section) = if *is_dataset { ("datasets", "datasets/") } else { ("models", "") };
    let api = format!("{hub}/api/{kind}/{name}");
    let sha = match pinned {
        Some(sha) => sha.to_owned(),
        None => {
            ask::<Commit>(
                &server,
                &format!("{api}/revision/{}", utf8_percent_encode(revision, ESCAPED)),
            )
            .await?
            .0
            .sha
        }
    };
    let commit = utf8_percent_encode(&sha, ESCAPED).to_string();
    let files = list(&server, &format!("{api}/tree/{commit}"), part).await?;
    let url = |file: &Item| {
        format!(
            "{hub}/{section}{name}/resolve/{commit}/{}",
            utf8_percent_encode(&file.path, ESCAPED_IN_PATH)
        )
    };
    files.iter().try_for_each(|file| super::check_name(&file.path))?;
    // Anyone may list a gated repository.
    let Some(largest) = files.iter().max_by_key(|file| file.size) else {
        return Err(InputError::Missing(format!(
            "no file in it matches `{}`",
            text::excerpt(part)
        )));
    };
    server.get(&url(largest), Some((0, 1))).await?;
    let sha256 = |file: &Item| {
        let digest = file.lfs.as_ref()?.oid.clone();
        (digest.len() == 64 && hex::decode(&digest).is_ok()).then(|| (file.path.clone(), digest))
    };
    let folder = match &files[..] {
        [only] if only.path == *part => None,
        _ if part.is_empty() || is_glob(part) => Some(String::new()),
        _ => Some(format!("{part}/")),
    };
    Ok(Remote {
        entries: files.iter().map(|file| entry(file.path.clone(), file.size, &file.oid)).collect(),
        folder,
        revision: Some(sha.clone()),
        sha256: files.iter().filter_map(sha256).collect(),
        has_versions: true,
        source: Source::Ranges(Arc::new(Files::new(
            server,
            files.iter().map(|file| (file.path.clone(), url(file))).collect(),
        ))),
    })
}
