//! Drafts the job of a Python project: what to start, and what to install.

use std::collections::{BTreeMap, BTreeSet};

use super::{Draft, Folder, hints};
use crate::catalog::Catalog;
use crate::inspect::python::project::Project;
use crate::inspect::python::source::Certainty;
use crate::inspect::requirements::{Kind, Requirements};
use crate::job::environment::{self, Files, Imports, LIST_NAMES, LocalProject, is_provided_by};
use crate::util::text;

const SCRIPT_NAMES: [&str; 6] = ["train", "finetune", "fine_tune", "main", "run", "app"];
const SECRETS: [&str; 4] = ["HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY", "COMET_API_KEY"];
const NOT_PROGRAMS: [&str; 5] = ["setup", "conftest", "__init__", "hubconf", "noxfile"];
const NOT_PROGRAM_FOLDERS: [&str; 7] =
    ["test", "tests", "docs", "third_party", "submodules", "vendor", "node_modules"];
/// At most this many of the job's files are searched for what it saves.
const MAX_SEARCHED: usize = 200;
const MAX_OUTPUTS: usize = 8;
/// Modules that save results without being told where, each with its folder.
const DEFAULT_LOG_FOLDERS: [(&str, &str); 3] = [
    ("lightning", "lightning_logs"),
    ("pytorch_lightning", "lightning_logs"),
    ("ultralytics", "runs"),
];

/// The Python script, module or project command that may be the job.
pub struct Program {
    command: String,
    /// The file that it starts, unless it is one of the project's commands.
    script: Option<String>,
    /// True if its name, or the project, shows that it is the job.
    pub is_likely: bool,
}

/// Ranks a script by its name. Lower is more likely: `train` before `train_big`, and both before `main`.
fn rank(stem: &str) -> usize {
    let position = SCRIPT_NAMES.iter().position(|known| stem.starts_with(known));
    position.map_or(usize::MAX, |at| 2 * at + usize::from(stem != SCRIPT_NAMES[at]))
}

/// The way to start a file, with a key that sorts the most likely job first. `None` if it is not a program.
fn script_program(file: &str, folder: &Folder) -> Option<((bool, usize, usize, bool), Program)> {
    let parts: Vec<&str> = file.strip_suffix(".py")?.split('/').collect();
    let (&stem, folders) = parts.split_last()?;
    if NOT_PROGRAMS.contains(&stem)
        || stem.starts_with("test_")
        || folders.iter().any(|name| NOT_PROGRAM_FOLDERS.contains(name))
    {
        return None;
    }
    let is_near = matches!(folders, [] | ["src" | "scripts"]);
    let rank = if stem == "__main__" { rank("main") } else { rank(stem) };
    let is_main = stem == "__main__"
        || (is_near || rank < usize::MAX || folders.len() == 1)
            && folder.text(file)?.contains("__main__");
    let in_package =
        |depth: usize| folder.root.join(folders[..depth].join("/")).join("__init__.py").is_file();
    let is_module = !is_near
        && in_package(folders.len())
        && (in_package(1) || folders[0] == "src" && in_package(2.min(folders.len())));
    let is_example = matches!(folders, ["examples" | "example" | "demos" | "demo" | "experiments"]);
    if !is_near && !is_main && !is_example && (rank == usize::MAX || is_module && rank % 2 == 1) {
        return None;
    }
    let command = if is_module {
        // `src` is not a package, unless it has an __init__.py.
        let names =
            parts.iter().skip(usize::from(!in_package(1))).filter(|part| **part != "__main__");
        format!("python3 -m {}", text::quote(&text::join(names, ".")))
    } else {
        format!("python3 {}", text::quote(file))
    };
    let is_likely = rank < usize::MAX && (is_near || is_module);
    let order = (!is_likely, if is_near { 0 } else { folders.len() }, rank, !is_main);
    Some((order, Program { command, script: Some(file.into()), is_likely }))
}

pub fn find_program(folder: &Folder) -> Option<Program> {
    let script = folder
        .files
        .iter()
        .filter_map(|file| script_program(file, folder))
        .min_by_key(|(order, _)| *order);
    let commands = Project::read(&folder.root).map(|project| project.scripts).unwrap_or_default();
    let command = commands
        .keys()
        .min_by_key(|name| rank(name.rsplit(['-', '_']).next().unwrap_or(name)).min(rank(name)));
    match (script, command) {
        (Some(((false, 0, ..), script)), _) | (Some((_, script)), None) => Some(script),
        (_, command) => command.map(|name| Program {
            command: text::quote(name),
            script: None,
            is_likely: true,
        }),
    }
}

/// The first list that can be read. Warns of the others that hold packages.
fn find_list(folder: &Folder, warnings: &mut Vec<String>) -> Option<(String, Requirements)> {
    let mut found: Option<(String, Requirements)> = None;
    let is_conda_file = |file: &&String| {
        let name = file.to_lowercase();
        !name.contains('/')
            && Kind::of(name.as_ref()) == Kind::Conda
            && (name.starts_with("env") || name.starts_with("conda"))
    };
    let others = folder
        .files
        .iter()
        .filter(is_conda_file)
        .map(String::as_str)
        .filter(|name| !LIST_NAMES.contains(name));
    for name in LIST_NAMES.into_iter().chain(others).filter(|name| folder.root.join(name).is_file())
    {
        match (Requirements::read(&folder.root.join(name)), &found) {
            (Ok(list), None) => found = Some((name.into(), list)),
            (Ok(list), Some((chosen, _))) if list.kind == Kind::Conda => {
                warnings.push(format!("the job installs {chosen}; to use the conda environment, set requirements = \"{name}\""))
            }
            (Err(failure), _) if name != "pyproject.toml" => warnings.push(format!("{name} is left out: {}", failure.message)),
            _ => {}
        }
    }
    found.or_else(|| find_named_list(folder, warnings))
}

/// A list such as requirements/base.txt or requirements-gpu.txt.
fn find_named_list(folder: &Folder, warnings: &mut Vec<String>) -> Option<(String, Requirements)> {
    const PREFERRED: [&str; 7] = ["train", "gpu", "cuda", "prod", "main", "base", "common"];
    let lists: Vec<&String> = folder
        .files
        .iter()
        .filter(|file| file.starts_with("requirements") && file.ends_with(".txt"))
        .collect();
    let chosen = PREFERRED.iter().find_map(|word| lists.iter().find(|file| file.contains(word)));
    let found = chosen.and_then(|name| {
        Some((name.to_string(), Requirements::read(&folder.root.join(name)).ok()?))
    });
    if lists.len() > usize::from(found.is_some()) {
        warnings.push(format!(
            "check `requirements`: the project has {}",
            text::excerpt(&text::join(lists, ", "))
        ));
    }
    found
}

/// The packages to install, and those only to mention.
fn packages_for(
    imports: &Imports,
    list: Option<&Requirements>,
    catalog: &Catalog,
) -> (Vec<String>, Vec<String>) {
    let listed: BTreeSet<String> = list.iter().flat_map(|list| list.names()).collect();
    let sees_image = list.is_some_and(|list| matches!(list.kind, Kind::Text | Kind::Project));
    let mut packages = Vec::new();
    let mut optional = Vec::new();
    for import in imports.external.values().filter(|import| import.certainty > Certainty::Optional)
    {
        let module = import.module.as_str();
        let is_known = !catalog.python.packages_of(module).is_empty();
        // A list may install any module as a dependency. `plan` reports what is missing after it resolves the list.
        // torch then comes from the list or from the image, whichever has it.
        let is_left_to_plan = list.is_some() && (!is_known || sees_image && module == "torch")
            || list.is_some_and(|list| list.conda.is_some()) && module == "numpy";
        if catalog.python.is_standard(module)
            || module == "pip"
            || is_left_to_plan
            || is_provided_by(module, &listed, catalog)
        {
            continue;
        }
        let is_light = is_known && !catalog.python.optional.has(module) && list.is_none();
        let is_wanted = import.certainty == Certainty::Certain || import.is_implied || is_light;
        let target = if is_wanted { &mut packages } else { &mut optional };
        let name = catalog.python.requirement_for(module);
        if !target.contains(&name) {
            target.push(name);
        }
    }
    (packages, optional)
}

pub fn draft(program: &Program, folder: &Folder, catalog: &Catalog) -> Draft {
    let mut draft =
        Draft { command: program.command.clone(), upload: vec![".".into()], ..Draft::default() };
    let list = find_list(folder, &mut draft.warnings);
    let (uploads, listing) = folder.list(&draft.upload);
    let files = Files::new(&uploads, &listing, &folder.root);
    let project = LocalProject::find("", &files);
    let imports_of = |command: &str| {
        let env = BTreeMap::new();
        let (_, imports) =
            environment::follow(None, &[command], &env, None, project.as_ref(), &files, catalog);
        imports
    };
    let mut imports = imports_of(&draft.command);

    let start_in = script_to_start_in_its_folder(program, &imports, folder);
    if let Some((script_folder, name)) = start_in {
        draft.command =
            format!("cd {} && python3 {}", text::quote(script_folder), text::quote(name));
        imports = imports_of(&draft.command);
    }
    let roots = python_path_folders(&imports, &files, folder, catalog);
    if !roots.is_empty() {
        let up = if start_in.is_some() { "../" } else { "" };
        let path = text::join(roots.iter().map(|root| format!("{up}{root}")), ":");
        draft.command =
            draft.command.replacen("python3 ", &format!("PYTHONPATH={path} python3 "), 1);
        imports = imports_of(&draft.command);
    }

    add_packages(&mut draft, list, &imports, folder, catalog);
    add_hints_from_code(&mut draft, program, &imports, folder);
    let is_start_script =
        |file: &&String| ["run.sh", "train.sh"].contains(&file.trim_start_matches("scripts/"));
    if let Some(script) = folder.files.iter().find(is_start_script) {
        draft.warnings.push(format!("if {script} starts the job, set command = \"bash {script}\""));
    }
    if let Some((script_folder, _)) = start_in {
        for path in draft.output.iter_mut().filter(|path| !path.starts_with(['*', '/'])) {
            *path = format!("{script_folder}/{path}");
        }
    }
    let mut seen = BTreeSet::new();
    draft.output.retain(|path| seen.len() < MAX_OUTPUTS && seen.insert(path.clone()));
    draft.output.sort();
    draft
}

/// A script that reads `../data` expects to be started in its own folder. Returns that folder and the script's name.
fn script_to_start_in_its_folder<'a>(
    program: &'a Program,
    imports: &Imports,
    folder: &Folder,
) -> Option<(&'a str, &'a str)> {
    let (script_folder, name) = program.script.as_deref()?.rsplit_once('/')?;
    let sources = imports.local.keys().take(MAX_SEARCHED).filter_map(|place| folder.text(place));
    let mut paths = sources.flat_map(|source| hints::read(&source).paths_upward);
    let reads_from_parent = !script_folder.contains('/')
        && paths.any(|path| folder.root.join(script_folder).join(path).exists());
    reads_from_parent.then_some((script_folder, name))
}

/// The folders that PYTHONPATH must have. With no project to install, modules outside the script's folder need it.
fn python_path_folders(
    imports: &Imports,
    files: &Files,
    folder: &Folder,
    catalog: &Catalog,
) -> BTreeSet<&'static str> {
    let has_module = |prefix: &str, module: &str| {
        let path = format!("{prefix}{module}");
        let is_inside =
            |file: &String| file.starts_with(&format!("{path}/")) && file.ends_with(".py");
        files.file(&format!("{path}/__init__.py")).is_some()
            || files.file(&format!("{path}.py")).is_some()
            || folder.files.iter().any(is_inside) && catalog.python.packages_of(module).is_empty()
    };
    let modules = imports.external.keys().filter(|module| !catalog.python.is_standard(module));
    modules
        .filter_map(|module| {
            [("", "."), ("src/", "src")].into_iter().find(|(prefix, _)| has_module(prefix, module))
        })
        .map(|(_, root)| root)
        .collect()
}

fn add_packages(
    draft: &mut Draft,
    list: Option<(String, Requirements)>,
    imports: &Imports,
    folder: &Folder,
    catalog: &Catalog,
) {
    (draft.packages, draft.optional_packages) =
        packages_for(imports, list.as_ref().map(|(_, list)| list), catalog);
    let is_guess = |name: &&String| {
        imports.external.contains_key(*name) && catalog.python.packages_of(name).is_empty()
    };
    let guesses = text::join(draft.packages.iter().filter(is_guess), ", ");
    if !guesses.is_empty() {
        draft.warnings.push(format!("check these under `packages`, which are module names and may differ from the package names: {guesses}"));
    }
    let declares =
        |file: &str, words: &str| folder.text(file).is_some_and(|text| text.contains(words));
    if list.is_none()
        && !declares("pyproject.toml", "package-mode = false")
        && (declares("setup.py", "install_requires")
            || declares("pyproject.toml", "[tool.poetry.dependencies]"))
    {
        draft.packages.push("-e .".into());
    }
    draft.requirements = list.map(|(name, _)| name);
}

/// Adds the outputs that the job's code shows. The first file also gives the secrets, the launcher and the arguments.
fn add_hints_from_code(draft: &mut Draft, program: &Program, imports: &Imports, folder: &Folder) {
    let modules = imports.local.keys().filter(|place| Some(*place) != program.script.as_ref());
    let mut written = Vec::new();
    for (index, place) in program.script.iter().chain(modules).take(MAX_SEARCHED).enumerate() {
        let Some(source) = folder.text(place) else { continue };
        let found = hints::read(&source);
        draft.output.extend(found.saved);
        written.extend(found.written);
        if index > 0 {
            continue;
        }
        draft.output.extend(found.output_folders);
        draft.secrets =
            SECRETS.into_iter().filter(|name| source.contains(name)).map(String::from).collect();
        if needs_torchrun(&source) {
            let launcher = "torchrun --standalone --nproc_per_node=gpu ";
            draft.command = draft.command.replacen("python3 ", launcher, 1);
        }
        if !found.required_arguments.is_empty() {
            let arguments = found.required_arguments.join(", ");
            draft.warnings.push(format!("{place} requires {arguments}: add to `command`"));
        }
    }
    for (module, log_folder) in DEFAULT_LOG_FOLDERS {
        if imports.external.contains_key(module) {
            draft.output.push(log_folder.into());
        }
    }
    if imports.external.contains_key("hydra") {
        draft.output.push("outputs".into());
        draft.warnings.push(
            "check `output`: Hydra saves to outputs/, unless its configuration names another folder".into(),
        );
    }
    draft.output.extend(written);
}

/// A distributed script needs a launcher, unless it has a way to run alone.
fn needs_torchrun(source: &str) -> bool {
    let signs_of_running_alone =
        ["RANK\", ", "RANK', ", "init_method", "MASTER_ADDR", "spawn", "in os.environ"];
    source.contains("init_process_group(")
        && !signs_of_running_alone.iter().any(|sign| source.contains(sign))
}
