//! Keeps secrets out of the debug log and of bug reports.

use std::sync::{LazyLock, Mutex};

use regex::Regex;

use crate::util::lock;
use crate::util::redact::Redactor;

/// Values in the environment that are shorter than this are too common to mask everywhere.
const SHORTEST_GUESS: usize = 8;

/// The secrets that this process has been told of, or has found in its environment.
#[derive(Default)]
struct Known {
    values: Vec<String>,
    /// Built when it is first needed.
    redactor: Option<Redactor>,
}

impl Known {
    fn add(&mut self, secret: &str) {
        if !self.values.iter().any(|value| value == secret) {
            self.values.push(secret.into());
            self.redactor = None;
        }
    }
}

static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(|| {
    let mut known = Known::default();
    for (name, value) in std::env::vars_os() {
        if looks_secret(&name.to_string_lossy()) && value.len() >= SHORTEST_GUESS {
            known.add(&value.to_string_lossy());
        }
    }
    Mutex::new(known)
});

/// The login in a URL. A password may hold `/` and `@`.
static URL_LOGIN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"://(?:[^/\s":]*:[^\s"]*|[^/\s"]+)@"#).expect("the pattern is valid")
});

/// A URL's query, and the value after a name such as `--api-key`, `TOKEN=`, `Authorization:` or `-u USER:`.
static BY_POSITION: LazyLock<Regex> = LazyLock::new(|| {
    const NAME: &str = "(?:token|secret|passw(?:or)?d|key|credentials?)";
    const HEADER: &str = r#"(?:authorization|api[_-]?key|x-[a-z-]*(?:token|secret|key))\\?["']?: *(?:(?:basic|bearer|token) +)?"#;
    let value = r#"(?:\\?"[^"]*"|'[^']*'|["']?[^\s"'\\]+)"#;
    let pattern = format!(
        r#"(?i)(://[^\s?"']+\?)[^\s"'\\]+|(--[a-z_-]*{NAME}[= ]+|{NAME}=|{HEADER}|bearer |\s(?:-u|--user) +[\w.@-]+:){value}"#
    );
    Regex::new(&pattern).expect("the pattern is valid")
});

/// Whether a variable's name suggests that it holds a secret.
pub fn looks_secret(name: &str) -> bool {
    let name = name.to_uppercase();
    ["KEY", "TOKEN", "SECRET", "PASS", "AUTH", "CREDENTIAL"].iter().any(|part| name.contains(part))
}

/// Hides a value that may or may not be a secret, unless it is too short to tell from ordinary text.
pub fn mask_if_long(value: &str) {
    if value.len() >= SHORTEST_GUESS {
        mask(value);
    }
}

/// Hides this value from now on.
pub fn mask(secret: &str) {
    lock(&KNOWN).add(secret);
}

/// The text with `***` in place of every known secret, and of anything that stands where secrets usually do.
pub fn masked(text: &str) -> String {
    let mut known = lock(&KNOWN);
    let Known { values, redactor } = &mut *known;
    let redactor = redactor.get_or_insert_with(|| Redactor::new(values.iter().map(String::as_str)));
    let text = redactor.mask_text(text);
    let text = URL_LOGIN.replace_all(&text, "://***@");
    BY_POSITION.replace_all(&text, "${1}${2}***").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_by_their_value_and_by_their_position() {
        mask("rpa_0123456789");
        let cases = [
            ("refused rpa_0123456789.", "refused ***."),
            ("pip -i https://me:p@ss@host/simple", "pip -i https://***@host/simple"),
            ("curl 'https://host/data?sig=abc&x=1' -o d", "curl 'https://host/data?***' -o d"),
            ("https://me:pw@host/x?sig=abc", "https://***@host/x?***"),
            ("postgres://me:a/b@host/db", "postgres://***@host/db"),
            ("curl -u me:pw -H 'X-Auth-Token: abc'", "curl -u me:*** -H 'X-Auth-Token: ***'"),
            ("train --hf-token hf_x --lr 1", "train --hf-token *** --lr 1"),
            ("train --api_key='a b' --max-tokens 5", "train --api_key=*** --max-tokens 5"),
            ("WANDB_API_KEY=abc python t.py", "WANDB_API_KEY=*** python t.py"),
            ("curl -H 'Authorization: Basic abc' x", "curl -H 'Authorization: Basic ***' x"),
            ("curl -H 'X-API-Key: abc' x", "curl -H 'X-API-Key: ***' x"),
            (r#"{"api_key": "abc"}"#, r#"{"api_key": ***}"#),
            ("train --token 'cut-sho", "train --token ***"),
            ("GET /pods?limit=100: 200", "GET /pods?limit=100: 200"),
        ];
        for (text, expected) in cases {
            assert_eq!(masked(text), expected);
        }
    }

    #[test]
    fn a_secret_is_masked_after_it_is_quoted_or_put_on_one_line() {
        let secret = "o'ne\n\"two\"\tsix";
        mask(secret);
        assert_eq!(masked(&secret.replace(char::is_control, " ")), "***");
        assert_eq!(masked(&format!("{secret:?}")), "\"***\"");
        assert_eq!(masked(&crate::util::text::quote(secret)), "'***'");
    }
}
