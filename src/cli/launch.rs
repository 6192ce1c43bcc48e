//! The flags that every command that rents has, and its question before renting.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use crate::job::job_file::JOB_FILE;
use crate::run::launch::LaunchOptions;
use crate::run::rehearsal::RehearsalImage;
use crate::util::{Cause, Exit, Failure, Result, text};

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct ImageFlag {
    /// Rehearse in a real container, with podman or Docker: in the planned image, or in REF
    #[arg(long, value_name = "REF", num_args = 0..=1, value_parser = parse_image)]
    pub rehearse_image: Option<Option<String>>,
}

/// The value is optional, so a job that follows the flag is taken for it.
fn parse_image(word: &str) -> Result<String, String> {
    if word.ends_with(".toml") || Path::new(word).join(JOB_FILE).exists() {
        let job = text::quote(word);
        return Err(format!(
            "that is a job and not an image; put it before the flag, as in `{job} --rehearse-image`"
        ));
    }
    match word.parse::<oci_client::Reference>() {
        Ok(_) if !word.starts_with('-') => Ok(word.into()),
        _ => Err("that is not an image's name, such as ubuntu:24.04".into()),
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("rehearsal").args(["rehearse", "rehearse_image"]).multiple(true)))]
pub struct LaunchArgs {
    /// Run against a simulator on this machine, for free. The command really runs here
    #[arg(
        long,
        default_value_if("rehearse_image", clap::builder::ArgPredicate::IsPresent, "true")
    )]
    pub rehearse: bool,
    #[command(flatten)]
    pub image: ImageFlag,
    /// The folder that stands in for --volume in a rehearsal [default: an empty one]
    #[arg(long, value_name = "DIR", requires = "rehearsal")]
    rehearse_volume: Option<PathBuf>,
    /// Do not ask before renting
    #[arg(long, short)]
    yes: bool,
}

impl LaunchArgs {
    pub fn new(rehearse: bool, image: ImageFlag, yes: bool) -> Self {
        Self { rehearse, image, rehearse_volume: None, yes }
    }

    pub fn options(&self) -> LaunchOptions {
        LaunchOptions {
            rehearse: self.rehearse,
            image: RehearsalImage(self.image.rehearse_image.clone()),
            rehearse_volume: self.rehearse_volume.clone(),
        }
    }

    /// Asks before renting, if there is a terminal to ask on.
    pub fn confirm(&self) -> Result<()> {
        if self.yes || self.rehearse { Ok(()) } else { ask() }
    }
}

fn ask() -> Result<()> {
    if !(std::io::stdin().is_terminal() && std::io::stderr().is_terminal()) {
        return Ok(());
    }
    let mut answer = String::new();
    let _ = console::Term::stderr()
        .write_str("Rent it? [y/N] ")
        .and_then(|()| std::io::stdin().read_line(&mut answer));
    let declined = || {
        Failure::new(
            Exit::Interrupted,
            Cause::Declined,
            "nothing was rented",
            "answer y, or pass --yes",
        )
    };
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()).then_some(()).ok_or_else(declined)
}
