//! Reads a profile from the AWS settings files.

use std::collections::HashMap;
use std::path::PathBuf;

use ini::{Ini, ParseOption};

use crate::util::{Failure, Result, env_var, text};

/// The settings with which a profile gets temporary credentials from somewhere else.
const CREDENTIAL_SOURCES: [&str; 5] =
    ["role_arn", "sso_session", "sso_start_url", "login_session", "credential_process"];

/// One AWS profile. It may hold a key, so it has no `Debug`.
pub struct Profile {
    pub name: String,
    settings: HashMap<String, String>,
}

impl Profile {
    /// The profile that `AWS_PROFILE` names. The AWS credentials file overrides the config file.
    pub fn chosen() -> Result<Self> {
        let name = env_var("AWS_PROFILE").unwrap_or_else(|| "default".into());
        let find = |variable: &str, usual: &str| {
            env_var(variable).map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(usual)))
        };
        let config = find("AWS_CONFIG_FILE", ".aws/config");
        let credentials = find("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
        Ok(Self { settings: read_profile(&name, config.into_iter().chain(credentials))?, name })
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.settings.get(key).cloned()
    }

    /// Whether only the AWS CLI can get this profile's credentials.
    pub fn needs_cli(&self) -> bool {
        let has = |key: &str| self.settings.contains_key(key);
        if has("aws_access_key_id") {
            // In this case the key is not the role's. It is only the one that assumes the role.
            has("role_arn") && self.settings.get("source_profile") == Some(&self.name)
        } else {
            CREDENTIAL_SOURCES.into_iter().any(has)
        }
    }
}

/// Reads one profile, with its keys in lower case. Later values replace earlier ones, and the keys
/// of a nested block such as `s3 =` count as the profile's own.
fn read_profile(
    name: &str,
    files: impl IntoIterator<Item = PathBuf>,
) -> Result<HashMap<String, String>> {
    let mut settings = HashMap::new();
    for path in files.into_iter().filter(|path| path.is_file()) {
        let content = text::join(text::read(&path)?.lines().map(normalize_line), "\n");
        // A secret can hold any character.
        let options =
            ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
        // The parser's own message is left out, so that no part of a key is ever shown.
        let ini = Ini::load_from_str_opt(&content, options).map_err(|_| {
            Failure::input(
                format!("{} is not a valid AWS settings file", path.display()),
                "write each line as `[profile NAME]` or `key = value`",
            )
        })?;
        for (section, values) in ini.iter() {
            if section.is_some_and(|section| section.trim_start_matches("profile ") == name) {
                settings
                    .extend(values.iter().map(|(key, value)| (key.to_lowercase(), value.into())));
            }
        }
    }
    Ok(settings)
}

/// Keeps the parser from joining a line to the next, which could put a key in the wrong profile.
///
/// It would do that for an indented comment, for a line without `=`, and after a final backslash.
fn normalize_line(line: &str) -> String {
    let line = line.trim();
    if let Some(header) = line.strip_prefix('[') {
        format!("[{} ]", header.split(']').next().unwrap_or_default())
    } else if line.contains('=') && !line.starts_with(['#', ';', '=', ':']) {
        format!("{line} ")
    } else {
        String::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, contents: &[&str]) -> Result<HashMap<String, String>> {
        let folder = tempfile::tempdir().unwrap();
        let mut files = vec![folder.path().join("absent")];
        for (number, content) in contents.iter().enumerate() {
            let path = folder.path().join(number.to_string());
            std::fs::write(&path, content).unwrap();
            files.push(path);
        }
        read_profile(name, files)
    }

    #[test]
    fn a_profile_is_read_as_people_write_it() {
        let cases = [
            ("the config file's header", "[profile work]\nkey = a", "a"),
            ("other profiles", "key = z\n[default]\nkey = b\n[work]\nkey=a\n[x]\nkey = c", "a"),
            ("upper case", "[work]\nKEY = a", "a"),
            ("a repeated key", "[work]\nkey = b\nother = c\nkey = a", "a"),
            ("a repeated profile", "[work]\nkey = b\n[work]\nkey = a", "a"),
            ("a nested block", "[work]\ns3 =\n  key = a\n  other = b\nregion = c", "a"),
            ("comments", "# x\n[work] ; y\n  # z\nkey = a\n;key = b\n  # key = c", "a"),
            ("a byte order mark and CRLF", "\u{feff}[work]\r\nkey = a\r\n", "a"),
            ("a line with no value", "[work]\nkey = a\njunk\n[x]\ny = z\nkey = b\njunk", "a"),
            ("any character", "[work]\nkey = \"a\\n' #;=:\\\nother = b", "\"a\\n' #;=:\\"),
        ];
        for (case, content, expected) in cases {
            assert_eq!(read("work", &[content]).unwrap()["key"], expected, "{case}");
        }
    }

    #[test]
    fn the_later_file_overrides_the_earlier() {
        let settings =
            read("a", &["[profile a]\nkey = old\nregion = eu", "[a]\nKey = new"]).unwrap();
        assert_eq!(settings["key"], "new");
        assert_eq!(settings["region"], "eu");
    }

    #[test]
    fn the_cli_is_needed_only_where_a_stored_key_will_not_do() {
        for (content, expected) in [
            ("region = eu", false),
            ("aws_access_key_id = k", false),
            ("aws_access_key_id = k\nsso_session = s", false),
            ("aws_access_key_id = k\nrole_arn = r\nsource_profile = a", true),
            ("role_arn = r\nsource_profile = b", true),
            ("sso_start_url = u", true),
            ("credential_process = p", true),
        ] {
            let settings = read("a", &[&format!("[a]\n{content}")]).unwrap();
            assert_eq!(Profile { name: "a".into(), settings }.needs_cli(), expected, "{content}");
        }
    }

    #[test]
    fn a_parse_error_quotes_nothing_from_the_file() {
        let failure = read("a", &["[a]\nhunter2\\=hunter2"]).unwrap_err();
        assert!(!format!("{failure:?}").contains("hunter2"));
    }
}
