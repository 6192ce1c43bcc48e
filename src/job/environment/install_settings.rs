//! Checks `apt`, `packages`, `python` and `setup` as the user wrote them.

use std::collections::BTreeMap;
use std::path::Path;

use crate::inspect::requirement_line::{Line, Role};
use crate::job::command::fill;
use crate::job::settings::Settings;
use crate::protocol::Install;
use crate::util::{Failure, Result, text};

/// The script is passed as one argument, and Linux limits an argument to 128 KiB.
const MAX_SETUP_BYTES: usize = 16 << 10;

pub fn read(settings: &Settings, params: &BTreeMap<String, String>) -> Result<Install> {
    let words = settings.apt.iter().flat_map(|names| names.split([' ', ',', '\n', '\t']));
    let apt: Vec<String> = words.filter(|name| !name.is_empty()).map(String::from).collect();
    apt.iter().try_for_each(|name| check_apt_name(name))?;
    settings.packages.iter().try_for_each(|spec| check_package(spec))?;
    let setup = settings
        .setup
        .as_deref()
        .filter(|script| !script.trim().is_empty())
        .map(|script| fill(script, params, true));
    if setup.as_ref().is_some_and(|script| script.len() > MAX_SETUP_BYTES) {
        return Err(Failure::input(
            "`setup` is over the limit of 16 KiB",
            "put it in a file, and set setup = \"sh FILE\"",
        ));
    }
    Ok(Install {
        apt,
        packages: settings.packages.iter().map(|spec| spec.trim().to_owned()).collect(),
        pythons: settings.python.iter().map(|version| version.0).collect(),
        setup,
        ..Install::default()
    })
}

fn check_apt_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "+-.:=~/".contains(c);
    // apt-get takes a final `-` as an order to remove the package.
    if name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !name.ends_with('-')
        && name.chars().all(is_allowed)
    {
        return Ok(());
    }
    let message = format!("`{}` is not the name of a system package", text::excerpt(name));
    Err(Failure::input(message, "write it as for apt-get install, such as libgl1 or ffmpeg"))
}

fn check_package(spec: &str) -> Result<()> {
    let login =
        spec.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
    if login.is_some_and(|(login, _)| login != "git" && !login.contains("${")) {
        return Err(Failure::input(
            "a package's URL holds a login, which would be stored with the run",
            "write ${TOKEN} in its place, and pass --secret TOKEN",
        ));
    }
    let shown = text::excerpt(spec);
    let line = Line::parse(spec, Path::new("")).filter(|_| !spec.trim().contains(['\n', '\r']));
    match line {
        Some(line)
            if matches!(line.role, Role::Include | Role::Constraints)
                || spec.trim().ends_with(".txt") =>
        {
            Err(Failure::input(
                format!("`{shown}` is a list of packages, and not a package"),
                "name it with --requirements",
            ))
        }
        Some(line) if line.is_well_formed() => Ok(()),
        _ => Err(Failure::input(
            format!("`{shown}` is not one Python package"),
            "write each as for pip install, such as packages = [\"tiktoken\", \"numpy<2\"]",
        )),
    }
}
