//! Reads what a job does to its own `LD_LIBRARY_PATH`.

use std::sync::LazyLock;

use regex::Regex;

static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?-u:\b)LD_LIBRARY_PATH=((?:"[^"]*"|'[^']*'|[^ \t\r\n;&|"'])*)"#;
    Regex::new(pattern).expect("the pattern is fixed")
});

/// The folders that a job adds to the search for libraries.
#[derive(Debug, Default, PartialEq)]
pub struct SearchPath {
    /// The folders that are relative to the job's folder.
    pub relative: Vec<String>,
    pub absolute: Vec<String>,
    /// True if the job sets the variable without keeping its old value, which removes our folder from it.
    pub is_replaced: bool,
}

impl SearchPath {
    /// `variable` is the job's own setting, to which the agent adds. `scripts` are shell text.
    pub fn of(variable: Option<&str>, scripts: &[String]) -> Self {
        let mut path = Self::default();
        for script in scripts.iter().filter(|script| script.contains("LD_LIBRARY_PATH=")) {
            for assignment in ASSIGNMENT.captures_iter(script) {
                let value = assignment[1].replace(['"', '\''], "");
                path.is_replaced |= !value.contains("LD_LIBRARY_PATH");
                path.add(&value);
            }
        }
        path.add(variable.unwrap_or_default());
        path
    }

    fn add(&mut self, value: &str) {
        for folder in value.split(':').filter(|folder| !folder.is_empty()) {
            let here = ["$PWD", "${PWD}", "$(pwd)", "`pwd`"];
            let folder = match here.iter().find_map(|start| folder.strip_prefix(start)) {
                Some(rest) => format!(".{rest}"),
                None => folder.to_owned(),
            };
            if folder.contains(['$', '`', '{', '}', '~']) {
                continue;
            }
            if folder.starts_with('/') {
                self.absolute.push(folder);
            } else {
                self.relative.push(folder);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignments_give_their_folders_and_whether_they_keep_the_old_value() {
        let cases = [
            ("./train", "", false),
            ("LD_LIBRARY_PATH=lib ./train", "lib", true),
            ("export LD_LIBRARY_PATH=\"$PWD/my lib:$LD_LIBRARY_PATH\"; ./t", "./my lib", false),
            ("LD_LIBRARY_PATH=${LD_LIBRARY_PATH}:/opt/x:$(pwd) ./t", ". /opt/x", false),
            ("LD_LIBRARY_PATH=$HOME/lib ./t", "", true),
            ("OLD_LD_LIBRARY_PATH=lib ./t", "", false),
        ];
        for (script, folders, is_replaced) in cases {
            let path = SearchPath::of(None, &[script.into()]);
            let found = [path.relative, path.absolute].concat().join(" ");
            assert_eq!((found.as_str(), path.is_replaced), (folders, is_replaced), "{script}");
        }
        assert!(!SearchPath::of(Some("lib"), &[]).is_replaced);
    }
}
