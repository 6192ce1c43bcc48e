//! Keeps secrets out of the debug log and of bug reports.

use std::sync::{LazyLock, Mutex};

use regex::Regex;

use crate::util::lock;
use crate::util::redact::Redactor;

/// Values in the environment that are shorter than this are too common to mask everywhere.
const SHORTEST_GUESS: usize = 8;

struct Known {
    values: Vec<String>,
    /// Built when it is first needed.
    redactor: Option<Redactor>,
}

static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(|| {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let values = variables
        .filter(|(name, value)| looks_secret(name) && value.len() >= SHORTEST_GUESS)
        .map(|(_, value)| value)
        .collect();
    Mutex::new(Known { values, redactor: None })
});

/// The login in a URL, a URL's query, and the value after a name such as `--api-key` or `TOKEN=`.
static BY_POSITION: LazyLock<Regex> = LazyLock::new(|| {
    const NAME: &str = "(?:token|secret|passw(?:or)?d|key|credentials?)";
    let value = r#"(?:\\?"[^"]*"|'[^']*'|[^\s"'\\]+)"#;
    let pattern = format!(
        r#"(?i)(://)[^/\s"]+(@)|(://[^\s?"']+\?)[^\s"'\\]+|(--[a-z_-]*{NAME}[= ]+|{NAME}=|bearer ){value}"#
    );
    Regex::new(&pattern).expect("the pattern is valid")
});

/// Whether a variable's name suggests that it holds a secret.
pub fn looks_secret(name: &str) -> bool {
    let name = name.to_uppercase();
    ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "CREDENTIAL"]
        .iter()
        .any(|part| name.contains(part))
}

/// Hides this value from now on.
pub fn mask(secret: &str) {
    let mut known = lock(&KNOWN);
    // A log line has its line breaks removed, so each line of a secret is masked by itself too.
    let lines = secret.lines().filter(|line| line.len() >= SHORTEST_GUESS);
    for value in [secret].into_iter().chain(lines) {
        if !known.values.iter().any(|known| known == value) {
            known.values.push(value.into());
            known.redactor = None;
        }
    }
}

/// The text with `***` in place of every known secret, and of anything that stands where secrets usually do.
pub fn masked(text: &str) -> String {
    let mut known = lock(&KNOWN);
    let Known { values, redactor } = &mut *known;
    let redactor = redactor.get_or_insert_with(|| Redactor::new(values.iter().map(String::as_str)));
    BY_POSITION.replace_all(&redactor.mask_text(text), "${1}${3}${4}***${2}").into_owned()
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
            ("train --hf-token hf_x --lr 1", "train --hf-token *** --lr 1"),
            ("train --api_key='a b' --max-tokens 5", "train --api_key=*** --max-tokens 5"),
            ("WANDB_API_KEY=abc python t.py", "WANDB_API_KEY=*** python t.py"),
            ("GET /pods?limit=100: 200", "GET /pods?limit=100: 200"),
        ];
        for (text, expected) in cases {
            assert_eq!(masked(text), expected);
        }
    }
}
