//! Finds mistakes in shell text that would otherwise show only on the pod.

use std::path::Path;

use super::files::parent;
use super::steps::Step;
use crate::inspect::python;
use crate::util::text;

/// Commands that bash has and dash does not.
const ONLY_IN_BASH: [&str; 7] = ["source", "[[", "pushd", "popd", "shopt", "declare", "let"];

/// A mistake in a job's command or code, with the way to fix it.
#[derive(Clone, Debug)]
pub struct Mistake {
    pub message: String,
    pub next: String,
    /// True if the job cannot succeed with this mistake.
    pub is_certain: bool,
    pub scope: Scope,
}

/// The systems on which something is a mistake. We know the `sh` and the folders of only the default images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everywhere,
    DefaultImages,
    /// It fails on the default images and on most other systems, where it gets only a warning.
    MostSystems,
}

pub fn mistake(is_certain: bool, message: String, next: String) -> Mistake {
    Mistake { message, next, is_certain, scope: Scope::Everywhere }
}

/// The first mistake in one command. `could_exist` says whether a folder of the job may be on the pod when it runs.
pub fn in_step(step: &Step, could_exist: impl Fn(&str) -> bool) -> Option<Mistake> {
    let is_certain = step.is_certain && step.is_fatal;
    let place = step.shell.script.as_deref().unwrap_or("the command");
    if step.has_open_quote {
        return Some(mistake(
            false,
            format!("{place} seems to have a quote that is never closed"),
            "close it".into(),
        ));
    }
    if step.is_abandoned {
        let message = format!(
            "{place} ends by starting a program in the background, which is killed when the job exits"
        );
        return Some(mistake(
            false,
            message,
            "remove the `&`, or end with `wait`; --detach leaves a job running".into(),
        ));
    }
    let outputs = step.outputs.iter().filter_map(|path| step.shell.place_of(path));
    let mut lost =
        outputs.filter(|output| !parent(output).is_empty() && !could_exist(parent(output)));
    if let Some(output) = lost.next().filter(|_| step.is_certain) {
        let next = format!("start the command with `mkdir -p {} &&`", text::quote(parent(&output)));
        return Some(mistake(
            is_certain,
            format!("{place} writes to {output}, and that folder will not be on the pod"),
            next,
        ));
    }

    bash_only_syntax(step, place, is_certain)
}

/// Finds a feature of bash in text that `sh` runs.
fn bash_only_syntax(step: &Step, place: &str, is_certain: bool) -> Option<Mistake> {
    let words: Vec<&str> = step.words.iter().map(|word| word.as_deref().unwrap_or("/")).collect();
    let (feature, is_certain) = match words[..] {
        _ if step.shell.is_bash => return None,
        [program, ..] if ONLY_IN_BASH.contains(&program) => (format!("`{program}`"), is_certain),
        [".", file, ..] if !file.contains('/') => (format!("`. {file}` with no `./`"), false),
        // Only recent versions of dash have it.
        ["set", ..] if words.contains(&"pipefail") => ("`pipefail`".into(), false),
        _ => return None,
    };
    let use_bash = "wrap the command in `bash -c '…'`";
    let (next, scope) = match (&step.shell.script, words[0]) {
        (Some(script), _) => {
            (format!("start it with `bash {}`", text::quote(script)), Scope::DefaultImages)
        }
        (None, "source") => {
            (format!("write `. {}` instead, or {use_bash}", sourced_path(step)), Scope::MostSystems)
        }
        (None, ".") => (format!("write `. {}` instead", sourced_path(step)), Scope::DefaultImages),
        (None, _) => (use_bash.to_owned(), Scope::DefaultImages),
    };
    let message = format!("{place} uses {feature}, which works in bash, but it is run by sh");
    Some(Mistake { scope, ..mistake(is_certain, message, next) })
}

/// The file that a step reads, as `.` must be given it: `sh` looks for a name with no `/` only on the PATH.
fn sourced_path(step: &Step) -> String {
    match step.words.get(1) {
        Some(Some(path)) if path.contains('/') => text::quote(path),
        Some(Some(name)) => text::quote(&format!("./{name}")),
        _ => "FILE".into(),
    }
}

/// Finds a `cd` to a folder that is only on the user's own machine.
pub fn local_folder(step: &Step, volume: Option<&Path>) -> Option<Mistake> {
    const LOCAL_FOLDERS: [&str; 7] =
        ["/home/", "/Users/", "/mnt/", "/media/", "/scratch/", "/data/", "/tmp/"];
    let [Some(program), Some(folder)] = &step.words[..] else { return None };
    let is_local =
        LOCAL_FOLDERS.iter().any(|start| folder.len() > start.len() && folder.starts_with(start))
            && !folder.starts_with("/home/ubuntu")
            && volume.is_none_or(|volume| {
                !Path::new(folder).starts_with(volume) && !volume.starts_with(folder)
            });
    (program == "cd" && is_local && step.is_certain).then(|| {
        let message = format!("the job changes to {folder}, which is not on the pod");
        let next = "use a path relative to the job's folder, where the job starts".into();
        Mistake { scope: Scope::DefaultImages, ..mistake(step.is_fatal, message, next) }
    })
}

/// How many GPUs a step expects, with the words that say so.
pub fn gpus_asked_by(step: &Step) -> Option<(u32, String)> {
    const COUNT_OPTIONS: [&str; 4] =
        ["--nproc_per_node", "--nproc-per-node", "--num_gpus", "--num_processes"];
    let words: Vec<&str> = step
        .words
        .iter()
        .flatten()
        .take_while(|word| !word.ends_with(".py"))
        .flat_map(|word| word.split('='))
        .collect();
    let counted = words
        .windows(2)
        .filter(|pair| COUNT_OPTIONS.contains(&pair[0]))
        .find_map(|pair| Some((pair[1].parse().ok()?, pair.join(" "))));
    let visible = step.shell.variables.get("CUDA_VISIBLE_DEVICES").and_then(|list| {
        let last = list.split(',').filter_map(|index| index.trim().parse::<u32>().ok()).max()?;
        Some((last.saturating_add(1), format!("CUDA_VISIBLE_DEVICES={list}")))
    });
    counted.max(visible)
}

/// Checks a file that a shell will read. `start` is the file's first bytes.
pub fn in_script(
    place: &str,
    source: &Path,
    start: &str,
    step: &Step,
    is_for_shell: bool,
) -> Option<Mistake> {
    let is_certain = step.is_certain && step.is_fatal;
    if place.ends_with(".py") && !is_for_shell && !start.starts_with("#!") {
        let message = format!("{place} has no #! line, so a shell would read it");
        return Some(mistake(
            is_certain,
            message,
            format!("start it with `python3 {}`", text::quote(place)),
        ));
    }
    let content = python::source::read(source).filter(|content| content.contains("\r\n"))?;
    // The shell takes the carriage return as part of a line's last word. Only some programs ignore it there.
    let breaks = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let ends_badly = |last: &&str| {
            ["then", "do", "fi", "done", "{", "\\"].contains(last) || last.ends_with(".py")
        };
        !line.trim_start().starts_with('#')
            && (words.last().is_some_and(ends_badly)
                || ["set", "cd"].contains(words.first().unwrap_or(&"")))
    };
    let message = format!("{place} has Windows line endings, which a shell cannot read");
    Some(mistake(
        is_certain && content.split("\r\n").any(breaks),
        message,
        "save it with LF line endings".into(),
    ))
}
