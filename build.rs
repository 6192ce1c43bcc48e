//! Gives each state of the source an id, by which the client knows that the agent beside it was built with it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

/// What the agent is compiled from.
const SOURCES: [&str; 4] = ["src", "catalog", "validations/smoke", "Cargo.lock"];

fn add(path: &Path, hasher: &mut DefaultHasher) {
    let Ok(entries) = std::fs::read_dir(path) else {
        return std::fs::read(path).unwrap_or_default().hash(hasher);
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| !path.ends_with("__pycache__"));
    paths.sort();
    paths.iter().for_each(|path| add(path, hasher));
}

fn main() {
    let mut hasher = DefaultHasher::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        add(Path::new(source), &mut hasher);
    }
    println!("cargo::rustc-env=GPUDEPLOY_BUILD=build-{:016x}", hasher.finish());
}
