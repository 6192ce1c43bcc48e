//! The credentials with which this machine, and the pod, reach a run's store.

use std::collections::HashMap;
use std::path::PathBuf;

use ini::{Ini, ParseOption};

use crate::transfer::Bucket;
use crate::util::{Failure, Result, Time, debug_log, env_var, text};

/// Under the volume's root, each run has a folder of its own here.
const VOLUME_FOLDER: &str = "gpudeploy";

pub fn folder_on_volume(run: &str) -> String {
    format!("{VOLUME_FOLDER}/{run}")
}

/// The name of a run's results folder on a disk that this machine shares with the job. It is beside the pods' folders.
pub fn folder_of_results(run: &str) -> String {
    format!("{run}-results")
}

/// The run's place in `s3://BUCKET/PREFIX`, and when its credentials expire, if that is known.
pub fn bucket(url: &str, run: &str) -> Result<(Bucket, Option<Time>)> {
    let (name, prefix) = Bucket::parse_url(url)?;
    let profile = profile()?;
    let from_env = env_var("AWS_ACCESS_KEY_ID").is_some();
    let credential = |variable: &str, key: &str| {
        if from_env { env_var(variable) } else { profile.get(key).cloned() }
    };
    let (key_id, secret) = credential("AWS_ACCESS_KEY_ID", "aws_access_key_id").zip(credential("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key")).ok_or_else(|| {
        Failure::input("there are no credentials for the bucket", "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or keep them in ~/.aws/credentials")
    })?;
    let setting = |variables: [&str; 2], key: &str| {
        variables.into_iter().find_map(env_var).or_else(|| profile.get(key).cloned())
    };
    let bucket = Bucket {
        name: name.into(),
        prefix: format!("{prefix}/{run}"),
        region: setting(["AWS_REGION", "AWS_DEFAULT_REGION"], "region")
            .unwrap_or_else(|| "us-east-1".into()),
        endpoint: setting(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url")
            .or_else(|| env_var("AWS_ENDPOINT")),
        key_id,
        secret,
        session_token: credential("AWS_SESSION_TOKEN", "aws_session_token"),
    };
    for secret in [&bucket.key_id, &bucket.secret].into_iter().chain(&bucket.session_token) {
        debug_log::mask(secret);
    }
    let expiry = credential("AWS_CREDENTIAL_EXPIRATION", "expiration")
        .or_else(|| credential("AWS_SESSION_EXPIRATION", "x_security_token_expires"));
    Ok((bucket, expiry.as_deref().and_then(Time::parse)))
}

/// The settings of the chosen profile. The AWS credentials file overrides the config file.
fn profile() -> Result<HashMap<String, String>> {
    let name = env_var("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let find = |variable: &str, usual: &str| {
        env_var(variable).map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(usual)))
    };
    let config = find("AWS_CONFIG_FILE", ".aws/config");
    let credentials = find("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
    read_profile(&name, config.into_iter().chain(credentials))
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
    fn a_parse_error_quotes_nothing_from_the_file() {
        let failure = read("a", &["[a]\nhunter2\\=hunter2"]).unwrap_err();
        assert!(!format!("{failure:?}").contains("hunter2"));
    }
}
