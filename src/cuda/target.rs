//! What code was built for, and which chips that covers.

use std::fmt;
use std::str::FromStr;

use super::Version;
use crate::util::serde_as_text;

/// Which chips a target covers, as shown by the suffix of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// No suffix: the normal compatibility rules apply.
    Portable,
    /// `f`: later chips of the same major version.
    Family,
    /// `a`: this chip alone.
    ExactChip,
}

/// The GPU architecture that code was built for, such as the `90a` of `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub capability: Version,
    pub scope: Scope,
}

impl Target {
    pub fn sass_loads_on(self, gpu: Version) -> bool {
        let built = self.current_name();
        match self.scope {
            Scope::ExactChip => built == gpu,
            Scope::Portable | Scope::Family => built.major == gpu.major && built.minor <= gpu.minor,
        }
    }

    pub fn ptx_compiles_for(self, gpu: Version) -> bool {
        match self.scope {
            Scope::Portable => self.current_name() <= gpu,
            Scope::Family | Scope::ExactChip => self.sass_loads_on(gpu),
        }
    }

    /// CUDA 13 renamed 10.1 to 11.0. That chip was never part of the 10.x family.
    fn current_name(self) -> Version {
        if self.capability == Version::new(10, 1) { Version::new(11, 0) } else { self.capability }
    }
}

/// Reads `86` or `90a`, without the `sm_` or `compute_` before it.
impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (digits, scope) = match (text.strip_suffix('a'), text.strip_suffix('f')) {
            (Some(digits), _) => (digits, Scope::ExactChip),
            (_, Some(digits)) => (digits, Scope::Family),
            _ => (text, Scope::Portable),
        };
        match digits.parse() {
            Ok(number @ 10..1000) => Ok(Self { capability: Version::from_arch(number), scope }),
            _ => Err(format!("`{text}` is not a GPU architecture")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.scope {
            Scope::Portable => "",
            Scope::Family => "f",
            Scope::ExactChip => "a",
        };
        write!(f, "{}{suffix}", self.capability.arch())
    }
}
serde_as_text!(Target);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_covers_only_the_chips_that_its_target_allows() {
        let cases = [
            // target, GPU, as SASS, as PTX
            ("80", "8.9", true, true),
            ("86", "8.0", false, false),
            ("89", "9.0", false, true),
            ("100", "12.0", false, true),
            ("90a", "9.0", true, true),
            ("90a", "10.0", false, false),
            ("100a", "10.3", false, false),
            ("100f", "10.7", true, true),
            ("103f", "10.0", false, false),
            ("100f", "12.0", false, false),
            ("120f", "12.1", true, true),
            ("101", "10.3", false, false),
        ];
        for (built, gpu, sass, ptx) in cases {
            let target: Target = built.parse().unwrap();
            let capability: Version = gpu.parse().unwrap();
            assert_eq!(
                (target.sass_loads_on(capability), target.ptx_compiles_for(capability)),
                (sass, ptx),
                "{built} on {gpu}"
            );
        }
    }
}
