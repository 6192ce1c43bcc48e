//! Follows a job's imports through its own modules, to the modules that must come from packages.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use super::files::{Files, join, parent};
use super::mistakes::{Mistake, mistake};
use super::trace::{PythonStart, Target};
use crate::catalog::Python;
use crate::inspect::in_parallel;
use crate::inspect::python::source::{self, Certainty, Import, Source};

/// Past this many files, the rest of a project is not followed.
const MAX_FILES: usize = 20_000;

/// A top-level module that is not one of the job's own files.
#[derive(Clone, Debug, PartialEq)]
pub struct External {
    pub module: String,
    /// Such as `train.py:12`.
    pub site: String,
    pub certainty: Certainty,
    /// Another package imports it, for a feature that the job uses.
    pub is_implied: bool,
    /// The folder of the job that has a module of this name, where Python will not look.
    pub own_folder: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Imports {
    /// By name. Standard modules are included, since not every Python has them all.
    pub external: BTreeMap<String, External>,
    /// The job's own files that were reached, each with its source here.
    pub local: BTreeMap<String, (PathBuf, Certainty)>,
    /// Top-level modules that are found only once the project is installed.
    pub from_project: BTreeMap<String, External>,
    /// Files with a syntax error that are always imported.
    pub invalid: BTreeSet<String>,
    pub mistakes: Vec<Mistake>,
    pub changes_path: bool,
    pub installs: bool,
}

/// A module of the job: a file, a package's folder, or both.
#[derive(Clone, Default)]
struct Local {
    file: Option<String>,
    folder: Option<String>,
}

struct Walker<'a> {
    files: &'a Files,
    catalog: &'a Python,
    /// Where the project keeps its packages.
    project_roots: &'a [String],
    names: HashMap<String, HashSet<String>>,
    sources: HashMap<String, Option<Source>>,
    found: Imports,
    /// Where this start's Python looks for modules.
    roots: Vec<String>,
    reached: HashMap<String, Certainty>,
    pending: Vec<(String, Certainty)>,
}

/// `project` is the folder of a project that could be installed.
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
    starts.iter().for_each(|start| walker.walk(start));
    if walker.found.changes_path {
        // The path is often changed by a module that is read after the imports which depend on it.
        walker.found = Imports { changes_path: true, ..Imports::default() };
        starts.iter().for_each(|start| walker.walk(start));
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

    /// False only for a module whose top-level package is the job's own, and which that package lacks.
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
            self.sources.extend(in_parallel(&new, |(place, (path, _))| {
                ((*place).clone(), source::read(path).and_then(|text| source::parse(&text)))
            }));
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
        module.file.iter().for_each(|file| self.reach(file, certainty));
        for part in parts {
            let Some(inner) = module.folder.and_then(|folder| self.look_in(&folder, part)) else {
                return;
            };
            inner.file.iter().for_each(|file| self.reach(file, certainty));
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
        let site = match import.line {
            line if line == 0 || !importer.contains('.') => importer.to_owned(),
            line => format!("{importer}:{line}"),
        };
        let record = |table: &mut BTreeMap<String, External>, module: &str, certainty| {
            let is_implied = module != top && certainty > Certainty::Optional;
            let new = External {
                module: module.into(),
                site: site.clone(),
                certainty,
                is_implied,
                own_folder: None,
            };
            let known = table.entry(module.into()).or_insert_with(|| new.clone());
            if known.certainty < certainty {
                *known = External { own_folder: known.own_folder.take(), ..new };
            }
            known.is_implied |= is_implied;
        };
        if !is_standard && !self.found.external.contains_key(top) {
            if self.found.changes_path {
                // Where the changed path leads is a guess, and so is all that follows from it.
                let mut folders = vec![String::new(), "src".into()];
                if self.catalog.packages_of(top).is_empty() {
                    folders.extend(self.files.folders_with_module(top));
                }
                let holds = |folder: &String| {
                    self.search(std::slice::from_ref(folder), top, import).is_some()
                };
                if let Some(folder) = folders.into_iter().find(holds) {
                    self.roots.push(folder.clone());
                    return self.look_in(&folder, top);
                }
            }
            if let Some(local) = self.search(self.project_roots, top, import) {
                record(&mut self.found.from_project, top, certainty);
                return Some(local);
            }
        }
        let is_new = !self.found.external.contains_key(top);
        record(&mut self.found.external, top, certainty);
        if is_new && !is_standard {
            let holds = |folder: &&str| {
                self.search(&[folder.trim_matches('.').into()], top, import).is_some()
            };
            let own_folder = [".", "src"].into_iter().find(holds).map(String::from);
            self.found
                .external
                .entry(top.into())
                .and_modify(|external| external.own_folder = own_folder);
        }
        let names = import.names.iter().map(|name| format!("{}.{name}", import.module));
        for name in names.chain([import.module.clone()]) {
            for module in self.catalog.implied_by(&name) {
                record(&mut self.found.external, module, certainty.min(Certainty::Conditional));
            }
        }
        None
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

    /// In Python's own order: a package, a source or compiled module, and last a plain folder.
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
