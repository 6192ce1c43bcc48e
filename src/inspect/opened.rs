//! Finds, among a program's strings, the libraries that it may open at run time.

use memchr::memmem;

use crate::cuda::Binary;

/// Functions that a program looks up by name when it opens the library itself.
const OPENED_BY_NAME: [(&str, &str); 11] = [
    ("cublasCreate", "libcublas"),
    ("cublasLtCreate", "libcublasLt"),
    ("cudnnCreate", "libcudnn"),
    ("curandCreateGenerator", "libcurand"),
    ("cufftPlan", "libcufft"),
    ("cusolverDnCreate", "libcusolver"),
    ("cusparseCreate", "libcusparse"),
    ("ncclCommInit", "libnccl"),
    ("nvJitLinkCreate", "libnvJitLink"),
    ("nvjpegCreate", "libnvjpeg"),
    ("nvrtcCreateProgram", "libnvrtc"),
];
const LONGEST_NAME: usize = 100;
/// A file that names more libraries than this only has a list of them, and does not open them all.
const MAX_NAMES: usize = 200;

static FUNCTIONS: std::sync::LazyLock<aho_corasick::AhoCorasick> = std::sync::LazyLock::new(|| {
    let functions = OPENED_BY_NAME.map(|(function, _)| function);
    aho_corasick::AhoCorasick::new(functions).expect("the names are fixed")
});

/// The CUDA functions whose names were found so far.
#[derive(Default)]
pub struct NamedFunctions([bool; OPENED_BY_NAME.len()]);

impl NamedFunctions {
    pub fn search(&mut self, strings: &[u8]) {
        for found in FUNCTIONS.find_iter(strings) {
            self.0[found.pattern()] = true;
        }
    }
}

/// Adds the CUDA libraries that have these functions.
pub fn add_by_function(NamedFunctions(is_named): NamedFunctions, binary: &mut Binary) {
    for ((_, library), _) in OPENED_BY_NAME.iter().zip(is_named).filter(|(_, is_named)| *is_named) {
        if !binary.needs.iter().chain(&binary.may_open).any(|known| known.starts_with(library)) {
            binary.may_open.push((*library).into());
        }
    }
}

/// Adds the library files that are named in `strings`.
pub fn add_by_file_name(strings: &[u8], binary: &mut Binary) {
    for name in file_names(strings) {
        let is_known = binary.soname.as_deref() == Some(name)
            || binary.needs.iter().chain(&binary.opens).any(|known| known == name);
        if !is_known && binary.opens.len() < MAX_NAMES {
            binary.opens.push(name.into());
        }
    }
}

/// A whole C string such as `kernels.so`, or a name such as `libz.so.1` anywhere.
/// Rust's strings have no NUL between them, so a name may run straight into other text.
fn file_names(strings: &[u8]) -> impl Iterator<Item = &str> {
    let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_+-.".contains(byte);
    let mut previous_end = 0;
    memmem::find_iter(strings, b".so").filter_map(move |dot| {
        let before = strings.get(previous_end.max(dot.saturating_sub(LONGEST_NAME))..dot)?;
        let word = &before[before.len() - before.iter().rev().take_while(is_in_name).count()..];
        let mut end = dot + ".so".len();
        while let [b'.', b'0'..=b'9', rest @ ..] = &strings[end..] {
            end += 2 + rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        }
        previous_end = end;
        let word_start = dot - word.len();
        let preceding = word_start.checked_sub(1).map_or(0, |at| strings[at]);
        let is_terminated = strings.get(end).is_none_or(|&byte| byte == 0);
        let start = if word.starts_with(b"lib") || preceding == 0 && is_terminated {
            word_start
        } else {
            word_start + memmem::rfind(word, b"lib")?
        };
        let is_other_word = ["ck", "urce", "rt", "ft"]
            .iter()
            .any(|rest| strings[end..].starts_with(rest.as_bytes()));
        let name = str::from_utf8(&strings[start..end]).ok()?;
        let is_unfinished = name.starts_with(['.', '-', '_']) || name.starts_with("lib.");
        (!is_other_word && !is_unfinished && preceding != b'%').then_some(name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_are_found_in_c_strings_and_in_rust_strings() {
        let cases = [
            ("\0libcusparse.so.12\0", "libcusparse.so.12"),
            ("\0kernels.so\0/opt/x/libglib-2.0.so.0\0", "kernels.so libglib-2.0.so.0"),
            ("failed to open libnvrtc-builtins.so.12.9.\n", "libnvrtc-builtins.so.12.9"),
            ("Some textlibcuda.solibcuda.so.1libm.so.6more", "libcuda.so libcuda.so.1 libm.so.6"),
            ("\0.so\0lib%s.so\0lib.so\0%s_ops.so.9\0libvirt.sock\0self.sort() x.so y", ""),
        ];
        for (strings, expected) in cases {
            let found: Vec<_> = file_names(strings.as_bytes()).collect();
            assert_eq!(found.join(" "), expected, "{strings:?}");
        }
    }
}
