//! The data files in `catalog/`, merged with the user's overrides.

mod builds;
mod failures;
mod gate;
mod gpus;
mod health;
mod images;
mod lookup;
mod market;
mod name_parts;
mod prices;
mod python;
pub mod sizing;
mod toolkits;
mod tools;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use serde::de::DeserializeOwned;
use toml::{Table, Value};

pub use builds::{Build, Builds, LibraryNeeds};
pub use failures::{Failures, FaultOf, IfJobGoesOn, Signature, TracebackSyntax};
pub use gate::{Gate, Severity};
pub use gpus::{Class, Gpu, Gpus};
pub use health::Health;
pub use images::{Image, Images};
pub use market::{HostTerms, Traffic, TrafficPrice};
pub use prices::{Cloud, Listing, Offer, Price, Prices};
pub use python::Python;
pub use toolkits::Toolkits;
pub use tools::Tools;

use crate::util::{OrFail, Result, lock, text};

/// A list of names, written as one string with spaces between them.
#[derive(Debug, Default, serde::Deserialize)]
#[serde(transparent)]
pub struct Names(String);

impl Names {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split_ascii_whitespace()
    }

    pub fn has(&self, name: &str) -> bool {
        self.iter().any(|listed| listed == name)
    }
}

/// Everything that gpudeploy knows about GPUs, CUDA, images, prices and packages without asking a server.
pub struct Catalog {
    pub gpus: Gpus,
    pub toolkits: Toolkits,
    pub images: Images,
    pub prices: Prices,
    pub failures: Failures,
    pub builds: Builds,
    pub python: Python,
    pub tools: Tools,
    pub tuning: sizing::Tuning,
    pub workloads: sizing::Workloads,
    pub serving: sizing::Serving,
    pub health: Health,
    pub gate: Gate,
    /// A cache for [`Self::gpu_of_offer`], since every plan looks up the same offers.
    offered: Mutex<HashMap<String, Option<Gpu>>>,
}

impl Catalog {
    pub fn load(overrides: Option<&Path>) -> Result<Self> {
        macro_rules! read {
            ($file:literal) => {
                table(overrides, $file, include_str!(concat!("../../catalog/", $file)))?
            };
        }
        Ok(Self {
            gpus: Gpus::new(read!("gpus.toml")),
            toolkits: read!("toolkits.toml"),
            images: read!("images.toml"),
            prices: read!("prices.toml"),
            failures: read!("failures.toml"),
            builds: read!("builds.toml"),
            python: read!("python.toml"),
            tools: read!("tools.toml"),
            health: read!("health.toml"),
            gate: read!("gate.toml"),
            tuning: read!("tuning.toml"),
            workloads: read!("workloads.toml"),
            serving: read!("serving.toml"),
            offered: Mutex::default(),
        })
    }

    pub fn built_in() -> &'static Self {
        static CATALOG: std::sync::OnceLock<Catalog> = std::sync::OnceLock::new();
        CATALOG.get_or_init(|| Self::load(None).expect("the built-in catalog is checked by tests"))
    }

    /// The GPU that a provider's id names, if it matches exactly one in the catalog.
    pub fn gpu_of_offer(&self, id: &str) -> Option<Gpu> {
        let only = |found: lookup::Found| <[Gpu; 1]>::try_from(found.gpus).ok().map(|[gpu]| gpu);
        lock(&self.offered)
            .entry(id.into())
            .or_insert_with(|| self.find_gpus(id).ok().and_then(only))
            .clone()
    }
}

fn table<T: DeserializeOwned>(overrides: Option<&Path>, file: &str, built_in: &str) -> Result<T> {
    let Some(path) = overrides.map(|folder| folder.join(file)).filter(|path| path.exists()) else {
        return text::parse_toml(built_in, Path::new(file));
    };
    let mut merged: Table = text::parse_toml(built_in, Path::new(file))?;
    overlay(&mut merged, text::parse_toml(&text::read(&path)?, &path)?);
    // Convert to text and parse again: a second deserializer for every table would make the binary much larger.
    let merged =
        toml::from_str(&merged.to_string()).map_err(|error| text::excerpt(error.message()));
    merged.or_fail(path.display(), "correct that row, or remove the file to use the built-in table")
}

/// Rows with the same key are merged field by field, and other rows and list items are added.
fn overlay(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(table)), Value::Table(change)) => overlay(table, change),
            (Some(Value::Array(rows)), Value::Array(changes)) => {
                for row in changes {
                    overlay_row(rows, row);
                }
            }
            (_, change) => drop(base.insert(key, change)),
        }
    }
}

fn overlay_row(rows: &mut Vec<Value>, change: Value) {
    let identity = |row: &Value| {
        let key =
            ["name", "id", "cuda", "capability"].into_iter().find(|key| row.get(key).is_some())?;
        Some((key, row[key].as_str()?.trim().to_lowercase()))
    };
    let wanted = identity(&change);
    match (rows.iter_mut().find(|row| wanted.is_some() && identity(row) == wanted), change, wanted)
    {
        (Some(Value::Table(row)), Value::Table(mut change), Some((key, _))) => {
            change.remove(key);
            row.extend(change);
        }
        (_, change, _) => rows.push(change),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listing_names_one_gpu_and_every_gpu_a_known_architecture() {
        let catalog = Catalog::built_in();
        for listing in &catalog.prices.listings {
            assert!(catalog.gpu_of_offer(&listing.id).is_some(), "{}", listing.id);
        }
        for name in &catalog.gate.nvlink.gpus {
            assert!(catalog.gpus.all().any(|gpu| gpu.name == *name), "{name}");
        }
        for gpu in catalog.gpus.all() {
            let found = catalog.find_gpus(&gpu.name).unwrap();
            assert!(found.gpus.contains(gpu), "{} finds {:?}", gpu.name, found.gpus);
            if let Some(capability) = gpu.capability {
                assert!(catalog.toolkits.architecture(capability).is_some(), "{}", gpu.name);
            }
        }
    }

    #[test]
    fn a_limit_that_would_switch_its_check_off_by_mistake_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let is_read = |table: &str, row: &str| {
            std::fs::write(folder.path().join("gate.toml"), format!("[{table}]\n{row}")).unwrap();
            Catalog::load(Some(folder.path())).is_ok()
        };
        assert!(
            is_read("clock_pct", "warn = 90")
                && is_read("clock_pct", "warn = 0")
                && is_read("pcie_gb_s", "warn = 0.9")
        );
        assert!(!is_read("clock_pct", "warn = 0.9") && !is_read("clock_pct", "warn = 900"));
        assert!(!is_read("pcie_gb_s", "warn = nan") && !is_read("pcie_gb_s", "replace = -1"));
    }

    #[test]
    fn an_override_changes_one_field_or_adds_a_row() {
        let folder = tempfile::tempdir().unwrap();
        let rows = "\u{feff}[[gpus]]\r\nname = 'l40s'\r\nvram_gb = 47\r\n[[gpus]]\r\nname = 'R100'\r\nclass = 'data-center'\r\n\
                    capability = '10.7'\r\nvram_gb = 288\r\nbandwidth = 13000\r\n";
        std::fs::write(folder.path().join("gpus.toml"), rows).unwrap();
        let catalog = Catalog::load(Some(folder.path())).unwrap();
        let l40s = catalog.gpu_of_offer("NVIDIA L40S").unwrap();
        assert_eq!((l40s.name.as_str(), l40s.vram_gb, l40s.bandwidth), ("L40S", 47, 864));
        assert_eq!(catalog.gpu_of_offer("NVIDIA R100-SXM7").unwrap().vram_gb, 288);

        std::fs::write(folder.path().join("gpus.toml"), "[[gpus]]\nname = 'L4'\nvram = 1").unwrap();
        let error = Catalog::load(Some(folder.path())).err().unwrap();
        assert!(error.message.contains("gpus.toml: unknown field `vram`"), "{error}");
    }
}
