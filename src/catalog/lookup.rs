//! Finds the GPUs that a typed name means.

use super::name_parts::Parts;
use super::{Catalog, Class, Gpu};
use crate::util::{Cause, Exit, Failure, Result, text};

/// Words that make a different product: an RTX 4070 is never an RTX 4070 Ti.
const DISTINGUISHING: [&str; 5] = ["ti", "super", "d", "v2", "sff"];

type Row<'a> = &'a (Gpu, Parts);

/// The GPUs that a typed name can mean.
#[derive(Debug)]
pub struct Found {
    pub gpus: Vec<Gpu>,
    /// The number of GPUs, if the name gives one, as in `8xH100`.
    pub count: Option<u32>,
}

impl Catalog {
    /// Every GPU that the name can mean: all members of a family, or all cards that share a number.
    pub fn find_gpus(&self, typed: &str) -> Result<Found> {
        let typed = typed.trim();
        if let Some((_, members)) =
            self.gpus.pools.iter().find(|(pool, _)| pool.eq_ignore_ascii_case(typed))
        {
            let gpus = members
                .iter()
                .flat_map(|member| self.by_parts(member))
                .flat_map(|found| found.gpus);
            return Ok(Found { gpus: gpus.collect(), count: None });
        }
        let listing =
            self.prices.listings.iter().find(|listing| listing.id.eq_ignore_ascii_case(typed));
        let name = listing.and_then(|listing| listing.gpu.as_deref()).unwrap_or(typed);
        self.by_parts(name)
            .filter(|found| !found.gpus.is_empty())
            .ok_or_else(|| self.unknown(typed))
    }

    /// Like [`Self::find_gpus`], but refuses a name that cards of different generations share.
    pub fn choose_gpus(&self, typed: &str) -> Result<Found> {
        let found = self.find_gpus(typed)?;
        let is_pool = self.gpus.pools.keys().any(|pool| pool.eq_ignore_ascii_case(typed.trim()));
        if is_pool || found.gpus.iter().all(|gpu| gpu.capability == found.gpus[0].capability) {
            return Ok(found);
        }
        let names = text::join(found.gpus.iter().map(|gpu| &gpu.name), ", ");
        let message = format!("`{typed}` names GPUs of different generations");
        Err(Failure::new(
            Exit::BadInput,
            Cause::AmbiguousGpu,
            message,
            format!("say which one: {names}"),
        ))
    }

    fn unknown(&self, typed: &str) -> Failure {
        let vendorless = typed.to_lowercase().replace("nvidia", "").replace("geforce", "");
        let names = || self.gpus.all().map(|gpu| gpu.name.as_str());
        let mut near = text::nearest(&vendorless, names(), 4);
        if vendorless.trim_start().starts_with(|c: char| c.is_ascii_digit()) {
            near = text::nearest(&format!("rtx{vendorless}"), names(), 4);
        }
        let list = "`gpudeploy gpus` lists them all";
        let next = if near.is_empty() {
            list.to_owned()
        } else {
            format!("did you mean {}? {list}", near.join(", "))
        };
        Failure::new(
            Exit::BadInput,
            Cause::UnknownGpu,
            format!("no GPU is called `{}`", text::excerpt(typed)),
            next,
        )
    }

    fn by_parts(&self, typed: &str) -> Option<Found> {
        let mut wanted = self.gpus.vocabulary.split(typed)?;
        let mut rows: Vec<Row> = self.gpus.rows.iter().collect();
        if wanted.model.is_some() || wanted.mig.is_none() {
            rows.retain(|(_, parts)| wanted.model.is_some() && parts.model == wanted.model);
        }
        apply_conventions(&typed.to_lowercase(), &mut wanted, &rows);
        let is_bare_number =
            wanted.marks.is_empty() && rows.iter().any(|(_, parts)| parts.marks.contains("quadro"));
        if is_bare_number {
            let ampere = wanted.model.as_ref().map(|number| format!("a{number}"));
            rows.extend(self.gpus.rows.iter().filter(|(_, parts)| parts.model == ampere));
        }
        let is_mig = wanted.marks.remove("mig") || wanted.mig.is_some();
        narrow_by_marks(&mut rows, &mut wanted);
        let slice = wanted.mig.map(|(compute, memory)| (Some(compute), memory));
        let slice = if is_mig {
            Some(slice.or_else(|| Some((None, wanted.memory_gb.take()?)))?)
        } else {
            None
        };
        let mut gpus = narrow_by_memory(rows, &wanted);
        if let Some((compute, memory)) = slice {
            gpus = gpus.iter().filter_map(|gpu| gpu.mig_slice(compute, memory)).collect();
        } else if let Some(memory) = wanted.vgpu_gb {
            gpus.retain(|gpu| memory <= gpu.vram_gb);
            gpus = gpus
                .iter()
                .take(1)
                .map(|gpu| gpu.with_memory(&format!("vGPU {memory}GB"), memory))
                .collect();
        }
        let mut seen = std::collections::BTreeSet::new();
        gpus.retain(|gpu| seen.insert(gpu.name.clone()));
        Some(Found { gpus, count: wanted.count })
    }
}

/// Adds the details that Lambda, GKE and SkyPilot leave out. The form of the name shows which one wrote it.
fn apply_conventions(typed: &str, wanted: &mut Parts, rows: &[Row]) {
    let is_lambda = typed.starts_with("gpu_") && wanted.count.is_some();
    let is_gke = typed.starts_with("nvidia-h");
    if !["sxm", "pcie", "nvl"].iter().any(|form| wanted.marks.contains(*form))
        && (is_lambda || is_gke)
    {
        wanted.marks.insert(if is_gke { "sxm" } else { "pcie" }.into());
    }
    if is_lambda && wanted.memory_gb.is_none() {
        wanted.marks.insert("quadro".into());
        let smallest = rows.iter().map(|(gpu, _)| gpu.vram_gb).min();
        wanted.memory_gb =
            smallest.filter(|_| rows.iter().all(|(gpu, _)| gpu.class == Class::DataCenter));
    }
    // SkyPilot writes the Turing cards as `RTX6000`, and later ones with their generation.
    if wanted
        .model
        .as_ref()
        .is_some_and(|model| typed.split(':').next() == Some(&format!("rtx{model}")))
    {
        wanted.marks.insert("quadro".into());
    }
}

fn narrow_by_marks(rows: &mut Vec<Row>, wanted: &mut Parts) {
    let any_has =
        |rows: &[Row], mark: &str| rows.iter().any(|(_, parts)| parts.marks.contains(mark));
    if wanted.marks.remove("s") {
        wanted.marks.insert(if any_has(rows, "server") { "server" } else { "super" }.into());
    }
    if wanted.marks.contains("nano") {
        wanted.marks.remove("super");
    }
    for mark in DISTINGUISHING {
        rows.retain(|(_, parts)| parts.marks.contains(mark) == wanted.marks.contains(mark));
    }
    // Any other mark narrows the choice if some row has it, and is ignored otherwise.
    for mark in wanted.marks.iter().filter(|mark| *mark != "laptop") {
        if any_has(rows, mark) {
            rows.retain(|(_, parts)| parts.marks.contains(mark));
        }
    }
    let is_laptop = wanted.marks.contains("laptop")
        || (wanted.marks.contains("maxq") && !any_has(rows, "maxq"));
    if rows.iter().any(|(_, parts)| parts.marks.contains("laptop") == is_laptop) {
        rows.retain(|(_, parts)| parts.marks.contains("laptop") == is_laptop);
    } else if is_laptop {
        rows.retain(|(gpu, _)| {
            gpu.class != Class::DataCenter
                && gpu.capability.is_some_and(|capability| capability.major < 8)
        });
    }
}

fn narrow_by_memory(rows: Vec<Row>, wanted: &Parts) -> Vec<Gpu> {
    let gpus = rows.iter().map(|(gpu, _)| gpu);
    let Some(memory) = wanted.memory_gb else {
        let only_rare = rows.iter().all(|(gpu, _)| gpu.named_only);
        return gpus.filter(|gpu| only_rare || !gpu.named_only).cloned().collect();
    };
    let has_it = |gpu: &&Gpu| {
        gpu.vram_gb.abs_diff(memory) <= memory / 50 || gpu.tags.contains(&format!("{memory}gb"))
    };
    let exact: Vec<Gpu> = gpus.clone().filter(has_it).cloned().collect();
    if !exact.is_empty() {
        return exact;
    }
    // Some GeForce cards are sold or modified with twice the memory.
    let doubled = gpus.filter(|gpu| gpu.class == Class::Geforce && gpu.vram_gb * 2 == memory);
    doubled.map(|gpu| gpu.with_memory(&format!("{memory}GB"), memory)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(typed: &str) -> String {
        let found = Catalog::built_in().find_gpus(typed);
        found.map_or_else(
            |error| error.cause.to_string(),
            |found| text::join(found.gpus.iter().map(|gpu| &gpu.name), ", "),
        )
    }

    #[test]
    fn names_are_read_by_their_parts() {
        let cases = [
            ("l4", "L4"),
            ("NVIDIA-L40", "L40"),
            ("l40 s", "L40S"),
            ("H100", "H100 PCIe, H100 SXM, H100 NVL"),
            ("sxm5 h100", "H100 SXM"),
            ("a100sxm480gb", "A100 SXM 80GB"),
            ("A100 80 GB PCI-E", "A100 PCIe 80GB"),
            ("rtx4070tisuper", "RTX 4070 Ti SUPER"),
            ("GeForce RTX 2070 with Max-Q Design", "RTX 2070 Laptop"),
            ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "RTX 3050 Laptop 6GB"),
            ("NVIDIA GeForce GTX 1650 Ti", "GTX 1650 Ti Laptop"),
            ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"),
            ("NVIDIA TITAN Xp", "TITAN Xp"),
            ("NVIDIA A10-12Q", "A10 vGPU 12GB"),
            ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "H100 MIG 1g.10gb"),
            ("Jetson Orin Nano Super", "Jetson Orin Nano"),
            ("L400", "unknown-gpu"),
            ("L4S", "unknown-gpu"),
            ("A100 60GB", "unknown-gpu"),
            ("RTX 4090 Ti", "unknown-gpu"),
            ("H100 laptop", "unknown-gpu"),
            ("A100 H100", "unknown-gpu"),
            ("nvidia", "unknown-gpu"),
            ("", "unknown-gpu"),
            ("é4090", "unknown-gpu"),
        ];
        for (typed, expected) in cases {
            assert_eq!(names(typed), expected, "{typed}");
        }
    }

    #[test]
    fn a_count_is_taken_out_of_the_name() {
        for typed in
            ["8xL20", "8 x L20", "L20x8", "L20 x 8", "8*L20", "L20:8", "gpu:l20:8", "8×L20"]
        {
            let found = Catalog::built_in().find_gpus(typed).unwrap();
            assert_eq!((found.gpus[0].name.as_str(), found.count), ("L20", Some(8)), "{typed}");
        }
    }

    #[test]
    fn an_unclear_name_gets_suggestions_and_no_guess() {
        let catalog = Catalog::built_in();
        assert!(catalog.find_gpus("L40X").unwrap_err().next.contains("L40S"));
        assert!(catalog.find_gpus("4095").unwrap_err().next.contains("RTX 4090"));
        let ambiguous = catalog.choose_gpus("RTX 6000").unwrap_err();
        assert!(
            ambiguous.next.contains("RTX A6000") && ambiguous.next.contains("RTX 6000 Ada"),
            "{}",
            ambiguous.next
        );
    }
}
