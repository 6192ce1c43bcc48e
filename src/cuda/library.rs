//! The names of shared libraries and of their symbol versions.

/// The folder, inside the job's folder, for local copies of libraries that the pod may lack.
pub const COPIES_FOLDER: &str = ".gpudeploy-libraries";
/// Added to a library's path when the program opens that library only at run time.
pub const OPENED_MARK: &str = " (opened at run time)";

/// `libcublas` for `libcublas.so.12`.
pub fn library_stem(name: &str) -> &str {
    name.split_once(".so").map_or(name, |(stem, _)| stem)
}

/// Whether a library whose newest symbol versions are `newest` has `needed`, such as `GLIBCXX_3.4.32`.
/// If `newest` has no version with the same prefix, the library is assumed to have it.
pub fn covers_version(newest: &[String], needed: &str) -> bool {
    let Some((series, number)) = split_version(needed) else { return true };
    let mut listed = newest.iter().filter_map(|version| split_version(version));
    listed.find(|(other, _)| *other == series).is_none_or(|(_, newest)| number <= newest)
}

fn split_version(version: &str) -> Option<(&str, Vec<u32>)> {
    let (series, number) = version.rsplit_once('_')?;
    Some((series, number.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbol_versions_compare_by_number_within_their_series() {
        let newest = ["GLIBCXX_3.4.30".to_owned(), "CXXABI_1.3.13".to_owned()];
        let cases = [
            ("GLIBCXX_3.4", true),
            ("GLIBCXX_3.4.9", true),
            ("GLIBCXX_3.4.30", true),
            ("GLIBCXX_3.4.31", false),
            ("CXXABI_1.3.15", false),
            ("CXXABI_TM_1", true),
            ("CXXABI_FLOAT128", true),
        ];
        for (needed, expected) in cases {
            assert_eq!(covers_version(&newest, needed), expected, "{needed}");
        }
    }
}
