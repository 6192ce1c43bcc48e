//! The top-level modules of a wheel, from its table of contents. Only the end of a remote wheel is downloaded.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::path::Path;

use zip::ZipArchive;

use crate::inspect::{self, cache};
use crate::util::http::{Network, header};
use crate::util::time::secs;

/// How many bytes to download from the end. The first size covers the table of most wheels, and the second that of torch.
const TAILS: [usize; 2] = [128 << 10, 4 << 20];

/// `place` is a URL or a path. `None` if the wheel cannot be read, or can provide any module through a .pth file.
pub async fn of_wheel(place: &str, network: &Network, cache: &Path) -> Option<BTreeSet<String>> {
    if !place.starts_with("http") {
        let path = reqwest::Url::parse(place).ok().and_then(|url| url.to_file_path().ok());
        return top_level(&inspect::map(&path.unwrap_or_else(|| place.into())).ok()?);
    }
    let cache_file = cache::file(cache, "modules", place);
    if let Some(modules) = cache::load(&cache_file) {
        return modules;
    }
    for size in TAILS {
        let (total, tail) = fetch_tail(place, size, network).await?;
        // Untouched zero pages take no memory, and keep the table's offsets valid.
        let mut whole = memmap2::MmapMut::map_anon(total).ok()?;
        whole.get_mut(total.checked_sub(tail.len())?..)?.copy_from_slice(&tail);
        if holds_table(&tail) {
            let modules = top_level(&whole);
            cache::store(&cache_file, &modules);
            return modules;
        }
    }
    None
}

/// The wheel's size, and its last bytes.
async fn fetch_tail(url: &str, size: usize, network: &Network) -> Option<(usize, bytes::Bytes)> {
    let head = network.0.head(url).timeout(secs(20)).send().await.ok()?.error_for_status().ok()?;
    let total: usize = header(head.headers(), "content-length")?.parse().ok()?;
    let range = format!("bytes={}-{}", total.saturating_sub(size), total.checked_sub(1)?);
    let reply = network.0.get(url).header("range", range).timeout(secs(30)).send().await.ok()?;
    // A server that ignores the range would send all of a large wheel.
    let is_small = reply.content_length()? <= 4 * TAILS[1] as u64;
    Some((total, reply.error_for_status().ok().filter(|_| is_small)?.bytes().await.ok()?))
}

/// Whether the end of a zip file reaches back to the start of its table of contents.
fn holds_table(tail: &[u8]) -> bool {
    let table_size = |at: usize| Some(u32::from_le_bytes(*tail.get(at + 12..)?.first_chunk()?));
    memchr::memmem::rfind(tail, b"PK\x05\x06")
        .is_some_and(|at| table_size(at).is_some_and(|size| size as usize <= at))
}

fn top_level(wheel: &[u8]) -> Option<BTreeSet<String>> {
    let archive = ZipArchive::new(Cursor::new(wheel)).ok()?;
    let mut modules = BTreeSet::new();
    for name in archive.file_names() {
        let name = name.ok()?;
        let installed = [".data/purelib/", ".data/platlib/"]
            .iter()
            .find_map(|folder| Some(name.split_once(folder)?.1))
            .unwrap_or(&name);
        let first = installed.split('/').next().unwrap_or_default();
        if first.ends_with(".pth") && !is_startup_hook(first) {
            return None;
        }
        modules
            .extend(first.split('.').next().filter(|stem| !stem.contains('-')).map(String::from));
    }
    Some(modules)
}

/// These .pth files of common packages add no folder to the search path.
fn is_startup_hook(name: &str) -> bool {
    ["nspkg", "distutils", "coverage", "coloredlogs", "redirector"]
        .iter()
        .any(|word| name.contains(word))
}
