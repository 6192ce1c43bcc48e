//! The flags of every command that rents a pod, and the question that is asked before renting.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::ui::signals;
use crate::job::job_file::JOB_FILE;
use crate::ledger::Run;
use crate::provider::Site;
use crate::run::launch::LaunchOptions;
use crate::run::rehearsal::RehearsalImage;
use crate::util::{Cause, Exit, Failure, Result, text};
use crate::workflow::UserControls;

/// The `--rehearse-image` flag.
#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct ImageFlag {
    /// Rehearse in a real container, with podman or Docker [default REF: the image that `plan` chooses]
    #[arg(long, value_name = "REF", num_args = 0..=1, value_parser = parse_image)]
    pub rehearse_image: Option<Option<String>>,
}

/// The value is optional, so a job file after the flag would be mistaken for an image.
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

/// For an `--on` that takes only a cloud.
pub fn parse_cloud(word: &str) -> Result<Site, String> {
    let cloud = word.parse::<Site>().ok().filter(|site| site.capabilities().is_rented);
    cloud.ok_or_else(|| format!("name one cloud: {}", text::join(Site::clouds(), " or ")))
}

/// The flags that choose between renting and rehearsing.
#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("rehearsal").args(["rehearse", "rehearse_image"]).multiple(true)))]
pub struct LaunchArgs {
    /// Rehearse for free, with a simulated provider and GPU. The job's command really runs, on this machine
    #[arg(
        long,
        default_value_if("rehearse_image", clap::builder::ArgPredicate::IsPresent, "true")
    )]
    pub rehearse: bool,
    #[command(flatten)]
    pub image: ImageFlag,
    /// The local folder to use as the --volume in a rehearsal [default: an empty folder]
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

    pub fn rehearse_as(&mut self, earlier: &Run) {
        self.rehearse = true;
        self.image.rehearse_image = earlier.rehearsal_image.clone().map(Some);
        self.rehearse_volume.clone_from(&earlier.rehearsal_volume);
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
        if self.yes || self.rehearse || !can_ask() { Ok(()) } else { ask() }
    }

    /// Connects a workflow to this terminal's question and signals.
    pub fn user_controls(&self) -> UserControls<'_> {
        UserControls {
            confirm: Box::new(|| self.confirm()),
            listen_for_interrupts: signals::listen,
        }
    }
}

/// Whether there is a terminal on which to ask the user a question.
pub fn can_ask() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

fn ask() -> Result<()> {
    let mut answer = String::new();
    let _ = console::Term::stderr()
        .write_str("Rent it? [y/N] ")
        .and_then(|()| std::io::stdin().read_line(&mut answer));
    if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        return Ok(());
    }
    Err(Failure::new(
        Exit::Interrupted,
        Cause::Declined,
        "nothing was rented",
        "answer y, or pass --yes",
    ))
}
