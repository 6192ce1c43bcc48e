//! Mistakes in shell text that would show only on the pod.

use std::path::Path;

use super::files::parent;
use super::steps::Step;
use crate::util::text;

/// Commands that bash has and dash does not.
const ONLY_IN_BASH: [&str; 7] = ["source", "[[", "pushd", "popd", "shopt", "declare", "let"];

#[derive(Clone, Debug)]
pub struct Mistake {
    pub message: String,
    pub next: String,
    /// The job cannot succeed with it.
    pub is_certain: bool,
    /// It is a mistake only on the catalog's images, whose `sh` and folders we know.
    pub is_for_default_images: bool,
}

pub fn mistake(is_certain: bool, message: String, next: String) -> Mistake {
    Mistake { message, next, is_certain, is_for_default_images: false }
}

/// `could_exist` says whether a folder of the job may be on the pod when the step runs.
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

    let words: Vec<&str> = step.words.iter().map(|word| word.as_deref().unwrap_or("/")).collect();
    let (problem, is_certain) = match words[..] {
        _ if step.shell.is_bash => return None,
        [program, ..] if ONLY_IN_BASH.contains(&program) => (format!("`{program}`"), is_certain),
        [".", file, ..] if !file.contains('/') => (format!("`. {file}` with no `./`"), false),
        // Only recent versions of dash have it.
        ["set", ..] if words.contains(&"pipefail") => ("`pipefail`".into(), false),
        _ => return None,
    };
    let next = match &step.shell.script {
        Some(script) => format!("start it with `bash {}`", text::quote(script)),
        None => "write `. ./FILE` to read a file, or wrap the command in `bash -c '…'`".into(),
    };
    let message = format!("{place} uses {problem}, which works in bash, and it is run by sh");
    Some(Mistake { is_for_default_images: true, ..mistake(is_certain, message, next) })
}

/// A `cd` to a folder of the user's own machine.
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
        Mistake { is_for_default_images: true, ..mistake(step.is_fatal, message, next) }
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

/// For a file that a shell will read. `start` is its first bytes.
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
    let content =
        crate::inspect::python::source::read(source).filter(|content| content.contains("\r\n"))?;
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
