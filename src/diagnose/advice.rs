//! Makes a diagnosis's fix specific to the failure, with facts from the catalog.

use super::Diagnosis;
use crate::catalog::{Catalog, Cloud, Failures, Python, Signature};
use crate::util::Cause;

/// The fix for the framework that the first telling piece of `evidence` shows, or else the general one.
pub fn fix_for<'a>(failures: &'a Failures, row: &'a Signature, evidence: [&[u8]; 3]) -> &'a str {
    // The rows after the catch-all are a user's, whose own fix is wanted.
    let mut users = failures.log.iter().skip_while(|other| !other.is_catch_all).skip(1);
    if users.any(|other| std::ptr::eq(other, row)) {
        return &row.fix;
    }
    let for_cause = || failures.advice.iter().filter(|advice| advice.cause == row.cause);
    evidence
        .iter()
        .find_map(|text| for_cause().find(|advice| advice.when.match_in(text)))
        .map_or(&row.fix, |advice| &advice.fix)
}

impl Diagnosis {
    /// Names the package to add for a missing Python module, or a larger GPU when GPU memory ran out.
    /// `vram_gb` is the memory of the GPU that the job ran on, if that is known.
    pub fn with_specific_fix(mut self, vram_gb: Option<u32>, catalog: &Catalog) -> Self {
        if self.cause == Cause::MissingPackage
            && let Some(module) = missing_module(&self.line)
        {
            self.fix = missing_module_fix(module, &catalog.python);
        }
        if self.cause == Cause::GpuOutOfMemory
            && let Some(vram_gb) = vram_gb.or_else(|| vram_gb_in(&self.line))
            && let Some(advice) = cheapest_larger_gpu(vram_gb, catalog)
        {
            self.fix += &format!("; or {advice}");
        }
        self
    }
}

/// The name in Python's "No module named 'a.b'". Python 2 leaves out the quotes.
fn missing_module(line: &str) -> Option<&str> {
    let (_, rest) = line.split_once("No module named ")?;
    let mut words = rest
        .trim_start_matches(['\'', '"', '\\'])
        .split(|c: char| !c.is_alphanumeric() && !"_.".contains(c));
    words.next().map(|module| module.trim_matches('.')).filter(|module| !module.is_empty())
}

fn missing_module_fix(module: &str, python: &Python) -> String {
    let top = module.split('.').next().unwrap_or(module);
    let package = python.requirement_for(top);
    // A standard module cannot be installed, and a package of the same name may be something else.
    let fix = if python.is_standard(top) {
        format!(
            "use a Python that includes `{module}`: choose its version with --python, or name another --image"
        )
    } else if top == module {
        format!("add {package} to --requirements (or to `packages` in the job file)")
    } else {
        // Python names the first part that it could not find, so the top-level package is there.
        format!("pin {package} in --requirements to a version that has `{module}`")
    };
    format!("{fix}; or upload it, if it is your own module")
}

/// The GPU's memory, from PyTorch's out-of-memory message.
fn vram_gb_in(line: &str) -> Option<u32> {
    let (_, rest) = line.split_once("total capacity of ")?;
    let usable_gib: f64 = rest.split(" GiB").next()?.parse().ok()?;
    // The advertised size is up to a tenth more than what is usable.
    Some((usable_gib * 1.1) as u32)
}

fn cheapest_larger_gpu(vram_gb: u32, catalog: &Catalog) -> Option<String> {
    let offers = catalog.prices.offers().into_iter().filter(|offer| offer.cloud == Cloud::Secure);
    let (gpu, offer) = offers
        .filter_map(|offer| Some((catalog.gpu_of_offer(&offer.id)?, offer)))
        .filter(|(gpu, _)| gpu.vram_gb > vram_gb && gpu.capability.is_some())
        .min_by_key(|(_, offer)| offer.usd_per_gpu_hour)?;
    let date = offer.date.unwrap_or_default();
    Some(format!(
        "use the cheapest larger GPU, {} with {} GB ({}/h on {date})",
        gpu.name, gpu.vram_gb, offer.usd_per_gpu_hour
    ))
}
