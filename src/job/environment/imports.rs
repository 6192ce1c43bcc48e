//! Follows a job's imports through its own modules, to the modules that must come from packages.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use super::files::{Files, join, parent};
use super::mistakes::{Mistake, mistake};
use super::trace::{PythonStart, Target};
use crate::catalog::Python;
use crate::inspect::python::source::{self, Certainty, Import, Source};
use crate::util::threads::{ONE_PER_CORE, on_threads};

/// The most files of a project that are followed.
const MAX_FILES: usize = 20_000;

/// A top-level module that is not one of the job's own files.
#[derive(Clone, Debug, PartialEq)]
pub struct External {
    pub module: String,
    /// Where it is imported, such as `train.py:12`.
    pub location: String,
    pub certainty: Certainty,
    /// True if another package imports it, for a feature that the job uses.
    pub is_implied: bool,
    /// A folder of the job that has a module of this name, but that Python does not search.
    pub own_folder: Option<String>,
}

/// All that a job's Python code imports.
#[derive(Clone, Debug, Default)]
pub struct Imports {
    /// The modules that are not the job's own, by name. Standard modules are included, because not every Python has them all.
    pub external: BTreeMap<String, External>,
    /// The job's own files that are imported, by place, each with its source.
    pub local: BTreeMap<String, (PathBuf, Certainty)>,
    /// Top-level modules that are found only once the project is installed.
    pub from_project: BTreeMap<String, External>,
    /// Files with a syntax error that are always imported.
    pub invalid: BTreeSet<String>,
    pub mistakes: Vec<Mistake>,
    /// True if the code changes `sys.path`.
    pub changes_path: bool,
    /// True if the code installs packages while it runs.
    pub installs: bool,
}

/// A module of the job: a file, a package's folder, or both.
#[derive(Clone, Default)]
struct Local {
    file: Option<String>,
    folder: Option<String>,
}

/// The state of a walk through the job's modules.
struct Walker<'a> {
    files: &'a Files,
    catalog: &'a Python,
    /// Where the project keeps its packages.
    project_roots: &'a [String],
    /// A cache of the names in each folder.
    names: HashMap<String, HashSet<String>>,
    /// A cache of each parsed file.
    sources: HashMap<String, Option<Source>>,
    found: Imports,
    /// The folders where the Python that is being followed looks for modules.
    roots: Vec<String>,
    /// The files that this Python imports, each with how sure that is.
    reached: HashMap<String, Certainty>,
    /// The files whose imports are still to be followed.
    pending: Vec<(String, Certainty)>,
}

/// Follows the imports of each start of Python. `project` is the folder of a project that could be installed.
pub fn follow(
    starts: &[PythonStart],
    project: Option<&str>,
    files: &Files,
    catalog: &Python,
) -> Imports {
    let project_roots: Vec<String> = project
        .into_iter()
        .flat_map(|folder| [join(folder, "src"), Some(folder.into())])
        .flatten()
        .collect();
    let mut walker = Walker {
        files,
        catalog,
        project_roots: &project_roots,
        names: HashMap::new(),
        sources: HashMap::new(),
        found: Imports::default(),
        roots: Vec::new(),
        reached: HashMap::new(),
        pending: Vec::new(),
    };
    for start in starts {
        walker.walk(start);
    }
    if walker.found.changes_path {
        // The path is often changed by a module that is read after the imports which depend on it.
        walker.found = Imports { changes_path: true, ..Imports::default() };
        for start in starts {
            walker.walk(start);
        }
    }
    walker.found
}

impl Walker<'_> {
    fn walk(&mut self, start: &PythonStart) {
        let certainty = if start.is_certain { Certainty::Certain } else { Certainty::Conditional };
        let first_root = match &start.target {
            Target::Script(place) => Some(parent(place).to_owned()),
            Target::Module(_) | Target::Code(_) => Some(start.folder.clone()),
            Target::Command(_) => None,
        };
        self.roots = first_root.into_iter().chain(start.search_path.clone()).collect();
        self.reached.clear();
        match &start.target {
            Target::Script(place) => self.reach(place, certainty),
            Target::Module(module) | Target::Command(module) => {
                let names = vec!["__main__".into()];
                let import = Import { module: module.clone(), level: 0, names, line: 0, certainty };
                self.import(&import, "the command", certainty);
                if start.is_certain
                    && matches!(start.target, Target::Module(_))
                    && !self.can_run(module)
                {
                    let message = format!(
                        "`python -m {module}` finds no such module in the job's files, or no __main__.py in it"
                    );
                    self.found.mistakes.push(mistake(
                        true,
                        message,
                        "check the module's name".into(),
                    ));
                }
            }
            Target::Code(text) => {
                let source = source::with_large_stack(|| source::parse(text));
                self.read_source("the command", source, certainty);
            }
        }
        while !self.pending.is_empty() {
            let batch = std::mem::take(&mut self.pending);
            self.parse(&batch);
            for (place, certainty) in batch {
                let source = self.sources.get(&place).cloned().flatten();
                self.read_source(&place, source, certainty);
            }
        }
        self.check_relative_imports(start);
    }

    fn check_relative_imports(&mut self, start: &PythonStart) {
        if let Target::Script(place) = &start.target
            && let Some(Some(source)) = self.sources.get(place)
            && start.is_certain
            && source
                .imports
                .iter()
                .any(|import| import.level > 0 && import.certainty == Certainty::Certain)
            && !source.sets_package
        {
            let module = place.trim_end_matches(".py").replace('/', ".");
            let message = format!(
                "{place} has a relative import, which fails in a file that is started as a script"
            );
            self.found.mistakes.push(mistake(
                true,
                message,
                format!("start it with `python -m {module}`"),
            ));
        }
    }

    /// Whether `python -m` could run this module. False only if its top-level package is the job's own, and lacks it.
    fn can_run(&mut self, module: &str) -> bool {
        let mut parts = module.split('.');
        let top = parts.next().unwrap_or_default();
        let own = self.roots.clone().iter().find_map(|root| self.look_in(root, top));
        // A folder with no __init__.py may share its name with an installed package.
        let Some(mut found) = own.filter(|own| own.file.is_some()) else { return true };
        for part in parts {
            let Some(inner) = found.folder.and_then(|folder| self.look_in(&folder, part)) else {
                return false;
            };
            found = inner;
        }
        found.folder.is_none_or(|folder| self.look_in(&folder, "__main__").is_some())
    }

    fn parse(&mut self, batch: &[(String, Certainty)]) {
        let new: Vec<_> = batch
            .iter()
            .filter(|(place, _)| {
                !self.sources.contains_key(place)
                    && !place.ends_with(".so")
                    && !place.ends_with(".pyc")
            })
            .filter_map(|(place, _)| self.found.local.get_key_value(place))
            .collect();
        if !new.is_empty() {
            self.sources.extend(on_threads(
                *ONE_PER_CORE,
                source::STACK_SIZE,
                &new,
                |(place, (path, _))| {
                    ((*place).clone(), source::read(path).and_then(|text| source::parse(&text)))
                },
            ));
        }
    }

    fn read_source(&mut self, place: &str, source: Option<Source>, certainty: Certainty) {
        let Some(source) = source else { return };
        self.found.changes_path |= source.changes_path;
        if source.has_errors && certainty == Certainty::Certain && place.ends_with(".py") {
            self.found.invalid.insert(place.into());
        }
        self.found.installs |= source.installs;
        for import in &source.imports {
            self.import(import, place, certainty.min(import.certainty));
        }
    }

    /// Records that a file of the job is imported, and queues its own imports.
    fn reach(&mut self, place: &str, certainty: Certainty) {
        if self.reached.get(place) >= Some(&certainty) || self.reached.len() >= MAX_FILES {
            return;
        }
        if let Some(path) = self.files.file(place) {
            self.reached.insert(place.into(), certainty);
            let known = self.found.local.entry(place.into()).or_insert((path, certainty));
            known.1 = known.1.max(certainty);
            self.pending.push((place.into(), certainty));
        }
    }

    fn import(&mut self, import: &Import, importer: &str, certainty: Certainty) {
        let mut parts = import.module.split('.').filter(|part| !part.is_empty());
        let mut module = if import.level > 0 {
            let folder = join(importer, &"../".repeat(import.level as usize));
            Local { file: folder.as_ref().and_then(|folder| join(folder, "__init__.py")), folder }
        } else {
            let Some(top) = parts.next() else { return };
            let Some(local) = self.top_level(top, import, importer, certainty) else { return };
            local
        };
        if let Some(file) = &module.file {
            self.reach(file, certainty);
        }
        for part in parts {
            let Some(inner) = module.folder.and_then(|folder| self.look_in(&folder, part)) else {
                return;
            };
            if let Some(file) = &inner.file {
                self.reach(file, certainty);
            }
            module = inner;
        }
        let Some(folder) = module.folder else { return };
        for name in &import.names {
            if let Some(file) = self.look_in(&folder, name).and_then(|inner| inner.file) {
                self.reach(&file, certainty);
            }
        }
    }

    /// Finds a top-level module among the job's files, or records it as external.
    fn top_level(
        &mut self,
        top: &str,
        import: &Import,
        importer: &str,
        certainty: Certainty,
    ) -> Option<Local> {
        let is_standard = self.catalog.is_standard(top);
        if let Some(local) = self.search(&self.roots.clone(), top, import) {
            return Some(local);
        }
        let location = match import.line {
            line if line == 0 || !importer.contains('.') => importer.to_owned(),
            line => format!("{importer}:{line}"),
        };
        let external = |module: &str, certainty| External {
            module: module.into(),
            location: location.clone(),
            certainty,
            is_implied: module != top && certainty > Certainty::Optional,
            own_folder: None,
        };
        let is_new = !self.found.external.contains_key(top);
        if is_new && !is_standard {
            if let Some(folder) = self.guess_added_root(top, import) {
                self.roots.push(folder.clone());
                return self.look_in(&folder, top);
            }
            if let Some(local) = self.search(self.project_roots, top, import) {
                record(&mut self.found.from_project, external(top, certainty));
                return Some(local);
            }
        }
        let mut direct = external(top, certainty);
        if is_new && !is_standard {
            let has_module = |folder: &&str| {
                self.search(&[folder.trim_matches('.').into()], top, import).is_some()
            };
            direct.own_folder = [".", "src"].into_iter().find(has_module).map(String::from);
        }
        record(&mut self.found.external, direct);
        let names = import.names.iter().map(|name| format!("{}.{name}", import.module));
        for name in names.chain([import.module.clone()]) {
            for module in self.catalog.implied_by(&name) {
                let implied = external(module, certainty.min(Certainty::Conditional));
                record(&mut self.found.external, implied);
            }
        }
        None
    }

    /// If the code changes `sys.path`, guesses which folder it adds: the first likely one that has the module.
    fn guess_added_root(&mut self, top: &str, import: &Import) -> Option<String> {
        if !self.found.changes_path {
            return None;
        }
        let mut folders = vec![String::new(), "src".into()];
        if self.catalog.packages_of(top).is_empty() {
            folders.extend(self.files.folders_with_module(top));
        }
        folders
            .into_iter()
            .find(|folder| self.search(std::slice::from_ref(folder), top, import).is_some())
    }

    fn search(&mut self, roots: &[String], top: &str, import: &Import) -> Option<Local> {
        roots.iter().find_map(|root| {
            let local = self.look_in(root, top)?;
            // An installed package wins over a folder with no __init__.py, such as the wandb/ of an earlier run.
            let is_installed =
                self.catalog.is_standard(top) || !self.catalog.packages_of(top).is_empty();
            let is_module = match &local.folder {
                Some(folder) if local.file.is_none() => match import.module.split('.').nth(1) {
                    Some(part) => self.look_in(folder, part).is_some(),
                    None if is_installed => import.names.iter().any(|name| {
                        self.look_in(folder, name).is_some_and(|inner| inner.file.is_some())
                    }),
                    None => true,
                },
                _ => true,
            };
            is_module.then_some(local)
        })
    }

    fn names_in(&mut self, folder: &str) -> &HashSet<String> {
        self.names.entry(folder.into()).or_insert_with(|| self.files.names_in(folder))
    }

    /// Finds a module in a folder, in Python's own order: a package, a source or compiled module, and last a plain folder.
    fn look_in(&mut self, folder: &str, name: &str) -> Option<Local> {
        let names = self.names_in(folder);
        let source = format!("{name}.py");
        let is_compiled = |file: &&String| {
            file.strip_prefix(name).is_some_and(|rest| {
                rest.starts_with('.')
                    && [".so", ".pyc", ".pyx"].iter().any(|ending| rest.ends_with(ending))
            })
        };
        let file = names
            .get(&source)
            .or_else(|| names.iter().find(is_compiled))
            .and_then(|file| join(folder, file));
        let inner = names.contains(name).then(|| join(folder, name)).flatten();
        let inner = inner.filter(|inner| !self.names_in(inner).is_empty());
        match inner {
            Some(inner) if self.names_in(&inner).contains("__init__.py") => {
                Some(Local { file: join(&inner, "__init__.py"), folder: Some(inner) })
            }
            _ if file.is_some() => Some(Local { file, folder: None }),
            inner => inner.map(|inner| Local { file: None, folder: Some(inner) }),
        }
    }
}

/// Adds an import to a table, which keeps the most certain import of each module.
fn record(table: &mut BTreeMap<String, External>, new: External) {
    let is_implied = new.is_implied;
    let known = table.entry(new.module.clone()).or_insert_with(|| new.clone());
    if known.certainty < new.certainty {
        *known = External { own_folder: known.own_folder.take(), ..new };
    }
    known.is_implied |= is_implied;
}
