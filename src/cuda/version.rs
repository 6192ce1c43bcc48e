//! Version numbers that compare component by component, as integers. Neither kind here is valid semver.

use std::fmt;
use std::str::FromStr;

use crate::util::serde_as_text;

/// A `major.minor` version: a CUDA release, a PTX ISA, a compute capability or a glibc release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Converts the number that the CUDA API uses: 12090 is 12.9.
    pub fn from_cuda_api(number: u32) -> Self {
        Self::new(number / 1000, number % 1000 / 10)
    }

    /// Converts the number in a target's name: the 120 of `sm_120` is 12.0.
    pub fn from_arch(number: u32) -> Self {
        Self::new(number / 10, number % 10)
    }

    pub fn arch(self) -> u32 {
        self.major * 10 + self.minor
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match components(text).as_deref() {
            Some(&[major]) => Ok(Self::new(major, 0)),
            Some(&[major, minor, ..]) => Ok(Self::new(major, minor)),
            _ => Err(format!("`{text}` is not a version; write it like 12.9")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
serde_as_text!(Version);

/// An NVIDIA driver version, such as 535.104.05. A branch alone, such as 535, parses as its first build.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Driver {
    pub branch: u32,
    build: Option<(u32, Option<u32>)>,
}

impl Driver {
    const NEWEST_BUILD: Option<(u32, Option<u32>)> = Some((u32::MAX, None));

    pub fn newest_of(branch: u32) -> Self {
        Self { branch, build: Self::NEWEST_BUILD }
    }

    /// The branch, then the build and the patch number if they are known.
    pub fn parts(self) -> Vec<u32> {
        let build = self.build.filter(|_| self.build != Self::NEWEST_BUILD);
        [Some(self.branch), build.map(|(build, _)| build), build.and_then(|(_, patch)| patch)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Parses the driver that a host has. Here a branch alone means its newest build.
    pub fn parse_installed(text: &str) -> Result<Self, String> {
        let driver: Self = text.parse()?;
        Ok(if driver.build.is_none() { Self::newest_of(driver.branch) } else { driver })
    }
}

impl FromStr for Driver {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match components(text.trim().trim_start_matches(['r', 'R'])).as_deref() {
            Some(&[branch, ref rest @ ..]) if branch >= 100 => {
                Ok(Self { branch, build: rest.first().map(|&build| (build, rest.get(1).copied())) })
            }
            _ => Err(format!(
                "`{text}` is not a driver version; write it like 535 or 535.104.05, as nvidia-smi shows it"
            )),
        }
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.branch)?;
        match self.build {
            None | Self::NEWEST_BUILD => Ok(()),
            Some((build, None)) => write!(f, ".{build:02}"),
            Some((build, Some(patch))) => write!(f, ".{build:02}.{patch:02}"),
        }
    }
}
serde_as_text!(Driver);

fn components(text: &str) -> Option<Vec<u32>> {
    let parts: Vec<u32> = text
        .trim()
        .split('.')
        .map(|part| part.parse::<u16>().ok().map(u32::from))
        .collect::<Option<_>>()?;
    (parts.len() <= 3).then_some(parts)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn versions_compare_as_integers_and_keep_their_spelling() {
        let ascending = ["535", "535.54.03", "535.104.05", "570.26", "570.86.15"];
        let drivers: Vec<Driver> = ascending.iter().map(|text| text.parse().unwrap()).collect();
        assert!(drivers.is_sorted());
        assert_eq!(drivers.iter().map(Driver::to_string).collect::<Vec<_>>(), ascending);
        assert!(Driver::parse_installed("535").unwrap() > drivers[2]);
        assert!(Driver::parse_installed("535").unwrap() < drivers[3]);
        assert!("12.11".parse::<Version>().unwrap() > "12.2".parse().unwrap());
        assert!("12.4".parse::<Driver>().is_err(), "a CUDA version is not a driver");
    }

    /// A driver's branch, and up to two more numbers.
    fn driver_parts() -> impl Strategy<Value = Vec<u32>> {
        (570..573_u32, vec(0..200_u32, 0..3))
            .prop_map(|(branch, rest)| [vec![branch], rest].concat())
    }

    fn as_nvidia_writes(parts: &[u32]) -> String {
        parts.iter().map(|part| format!("{part:02}")).collect::<Vec<_>>().join(".")
    }

    proptest! {
        #![proptest_config(crate::util::property_config())]

        #[test]
        fn a_version_parses_from_its_own_text(major: u16, minor: u16) {
            let version = Version::new(major.into(), minor.into());
            prop_assert_eq!(version.to_string().parse::<Version>(), Ok(version));
        }

        #[test]
        fn a_driver_keeps_its_text_and_its_numbers(parts in driver_parts()) {
            let text = as_nvidia_writes(&parts);
            for driver in [text.parse::<Driver>(), Driver::parse_installed(&text)] {
                let driver = driver.unwrap();
                prop_assert_eq!(driver.to_string(), text.as_str());
                prop_assert_eq!(driver.parts(), parts.clone());
            }
        }

        #[test]
        fn drivers_are_ordered_by_their_numbers(one in driver_parts(), other in driver_parts()) {
            let parse = |parts: &[u32]| as_nvidia_writes(parts).parse::<Driver>().unwrap();
            prop_assert_eq!(parse(&one).cmp(&parse(&other)), one.cmp(&other));
        }

        #[test]
        fn any_text_is_refused_or_keeps_its_value(text in r"[r ]?[0-9]{0,6}(\.[0-9]{0,6}){0,3}") {
            if let Ok(version) = text.parse::<Version>() {
                prop_assert_eq!(version.to_string().parse::<Version>(), Ok(version));
            }
            if let Ok(driver) = text.parse::<Driver>() {
                prop_assert_eq!(driver.to_string().parse::<Driver>(), Ok(driver));
            }
        }
    }
}
