//! The user's proxy, package index and certificate variables, so that a rehearsal downloads as this machine does.
//! Tokens such as `HF_TOKEN` are left out: a real pod gets those only as the job's secrets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Where a container sees the files that the variables name. At their own paths they would hide the image's files.
const FOLDER: &str = "/run/gpudeploy-host";
const APT_FILE: &str = "/etc/apt/apt.conf.d/99gpudeploy-rehearsal";
const LOOPBACK: &str = "127.0.0.1,localhost";

/// The variables to pass on, separated by spaces. A `*` at the end matches any ending.
const NAMES: [&str; 7] = [
    "HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy",
    "SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO AWS_CA_BUNDLE",
    "PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_NO_INDEX PIP_FIND_LINKS PIP_TRUSTED_HOST PIP_PROXY PIP_CERT \
     PIP_CLIENT_CERT PIP_CONFIG_FILE PIP_TIMEOUT PIP_DEFAULT_TIMEOUT PIP_RETRIES",
    "UV_INDEX* UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL UV_NO_INDEX UV_FIND_LINKS UV_INSECURE_HOST UV_NATIVE_TLS \
     UV_SYSTEM_CERTS UV_CONFIG_FILE UV_OFFLINE UV_HTTP_* UV_PYTHON_INSTALL_MIRROR UV_PYTHON_DOWNLOADS SSL_CLIENT_CERT",
    "CONDARC MAMBARC CONDA_CHANNEL_ALIAS MAMBA_CHANNEL_ALIAS CONDA_SSL_VERIFY MAMBA_SSL_VERIFY",
    "HF_ENDPOINT HF_HUB_DISABLE_XET HF_HUB_DOWNLOAD_TIMEOUT HF_HUB_ETAG_TIMEOUT",
    "CARGO_HTTP_* CARGO_NET_* CARGO_REGISTRY_DEFAULT RUSTUP_DIST_SERVER RUSTUP_UPDATE_ROOT APT_CONFIG",
];

/// The variables that control downloads on this machine, and the files that they name.
#[derive(Debug, Default, PartialEq)]
pub struct DownloadSettings {
    pub variables: BTreeMap<String, String>,
    /// Files and folders of this machine to mount read-only, by their path in the pod.
    pub mounts: BTreeMap<String, PathBuf>,
    /// Certificate folders, by their path in the pod. They are full of links, so they must be copied.
    pub copies: BTreeMap<String, PathBuf>,
}

impl DownloadSettings {
    pub fn of_this_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self::from_variables(std::env::vars_os().filter_map(text))
    }

    fn from_variables(all: impl IntoIterator<Item = (String, String)>) -> Self {
        let is_wanted = |(name, value): &(String, String)| !value.is_empty() && is_passed(name);
        let mut variables: BTreeMap<_, _> = all.into_iter().filter(is_wanted).collect();
        // The simulator is on loopback, where a proxy cannot reach it.
        if variables.keys().any(|name| name.to_uppercase().ends_with("_PROXY")) {
            let own = variables.get("no_proxy").or(variables.get("NO_PROXY"));
            let direct = match own.map(String::as_str) {
                None => LOOPBACK.into(),
                Some("*") => "*".into(),
                Some(own) => format!("{own},{LOOPBACK}"),
            };
            variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), direct.clone())));
        }
        Self { variables, ..Self::default() }
    }

    /// Files to write in a container, by their path there. apt reads no variable for certificates.
    pub fn config_files(&self) -> BTreeMap<String, String> {
        let bundle = self.variables.get("SSL_CERT_FILE");
        let bundle = bundle.filter(|path| path.starts_with(FOLDER) && !path.contains(['"', '\n']));
        let config = |path| (APT_FILE.into(), format!("Acquire::https::CaInfo \"{path}\";\n"));
        bundle.map(config).into_iter().collect()
    }

    /// The files and folders that the variables name.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let found = self.variables.iter().flat_map(|(name, value)| paths_in(name, value));
        found.map(|(_, path)| Path::new(path))
    }

    /// Gives each named file that exists a place in the container, and points its variables there.
    pub fn for_container(self, exists: impl Fn(&Path) -> bool) -> Self {
        let mut settings = Self::default();
        for (name, value) in &self.variables {
            let is_copied = name == "SSL_CERT_DIR";
            let files = if is_copied { &mut settings.copies } else { &mut settings.mounts };
            let mut rewritten = value.clone();
            for (start, path) in paths_in(name, value).into_iter().rev() {
                if exists(Path::new(path)) {
                    rewritten.insert_str(start, FOLDER);
                    files.insert(format!("{FOLDER}{path}"), path.into());
                }
            }
            settings.variables.insert(name.clone(), rewritten);
        }
        // A file in a folder that is copied is there already.
        let copied: Vec<&PathBuf> = settings.copies.values().collect();
        settings.mounts.retain(|_, path| {
            !copied.iter().any(|folder| *folder == path || Some(folder.as_path()) == path.parent())
        });
        settings
    }
}

fn is_passed(name: &str) -> bool {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    };
    let is_cargo_index = name.starts_with("CARGO_REGISTRIES_") && name.ends_with("_INDEX");
    is_cargo_index || NAMES.iter().flat_map(|names| names.split_whitespace()).any(matches)
}

/// The absolute paths in a value, each with its position. Lists of indexes may hold several, also as `file://` addresses.
fn paths_in<'a>(name: &str, value: &'a str) -> Vec<(usize, &'a str)> {
    let separators: &[char] = match name {
        _ if name.ends_with("_PASSWORD") || name.ends_with("_USERNAME") => return Vec::new(),
        "SSL_CERT_DIR" => &[':'],
        _ if name.contains("INDEX") || name.contains("FIND_LINKS") => &[' ', ',', '='],
        _ => &[],
    };
    let mut paths = Vec::new();
    let mut start = 0;
    for word in value.split(separators) {
        let path = word.strip_prefix("file://").unwrap_or(word);
        if path.starts_with('/') {
            paths.push((start + word.len() - path.len(), path));
        }
        start += word.len() + 1;
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> DownloadSettings {
        DownloadSettings::from_variables(
            variables.iter().map(|(name, value)| ((*name).into(), (*value).into())),
        )
    }

    #[test]
    fn download_settings_are_passed_and_tokens_are_not() {
        for (name, expected) in [
            ("https_proxy", true),
            ("PIP_INDEX_URL", true),
            ("UV_INDEX_CORP_PASSWORD", true),
            ("CARGO_REGISTRIES_CORP_INDEX", true),
            ("CARGO_REGISTRIES_CORP_TOKEN", false),
            ("HF_ENDPOINT", true),
            ("HF_TOKEN", false),
            ("HF_HOME", false),
            ("UV_PYTHON", false),
            ("RUNPOD_API_KEY", false),
        ] {
            assert_eq!(is_passed(name), expected, "{name}");
        }
    }

    #[test]
    fn named_files_get_a_place_in_the_container() {
        let cases = [
            ("PIP_CERT", "/my certs/ca.pem", "@/my certs/ca.pem", &["/my certs/ca.pem"][..]),
            ("PIP_CERT", "/missing", "/missing", &[]),
            ("PIP_FIND_LINKS", "/w http://h/w /w2", "@/w http://h/w @/w2", &["/w", "/w2"]),
            ("PIP_FIND_LINKS", "http://h/w /w", "http://h/w @/w", &["/w"]),
            ("UV_INDEX", "corp=file:///simple", "corp=file://@/simple", &["/simple"]),
            ("UV_INDEX_CORP_PASSWORD", "/w", "/w", &[]),
            ("HTTPS_PROXY", "http://proxy:3128/", "http://proxy:3128/", &[]),
        ];
        for (name, value, expected, mounted) in cases {
            let moved = settings(&[(name, value)]).for_container(|path| path != "/missing");
            assert_eq!(moved.variables[name], expected.replace('@', FOLDER), "{name}={value}");
            assert_eq!(moved.mounts.values().collect::<Vec<_>>(), mounted, "{name}={value}");
        }
    }

    #[test]
    fn a_certificate_folder_is_copied_with_its_bundle() {
        let moved = settings(&[("SSL_CERT_DIR", "/certs"), ("SSL_CERT_FILE", "/certs/all.crt")])
            .for_container(|_| true);
        assert_eq!(moved.copies, [(format!("{FOLDER}/certs"), "/certs".into())].into());
        assert_eq!(moved.variables["SSL_CERT_FILE"], format!("{FOLDER}/certs/all.crt"));
        assert!(moved.mounts.is_empty());
        assert!(moved.config_files()[APT_FILE].contains(&moved.variables["SSL_CERT_FILE"]));
    }

    #[test]
    fn loopback_is_never_reached_through_the_proxy() {
        for (own, expected) in [("", LOOPBACK), (".corp", ".corp,127.0.0.1,localhost"), ("*", "*")]
        {
            let passed = settings(&[("http_proxy", "http://proxy"), ("NO_PROXY", own)]).variables;
            assert_eq!([&passed["no_proxy"], &passed["NO_PROXY"]], [expected; 2]);
        }
        assert_eq!(settings(&[("LANG", "C")]), DownloadSettings::default());
    }
}
