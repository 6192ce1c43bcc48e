//! What one Python file imports, and whether it changes where imports come from.

use std::io::Read;
use std::path::Path;

use ruff_python_ast::visitor::{self, Visitor};
use ruff_python_ast::{self as ast, Expr, PySourceType, Stmt};

/// A larger file is generated data, and is not parsed.
pub const LARGEST_FILE: u64 = 1 << 20;
/// Python itself refuses brackets nested 200 deep. This limit is higher, because our count includes brackets in strings.
const MAX_BRACKETS: usize = 1000;
const MAX_DEPTH: usize = 200;
/// Dropping a syntax tree recurses to its full depth, and a long expression makes a very deep tree.
pub const STACK_SIZE: usize = 256 << 20;

/// How sure it is that an import runs, and that the job fails without it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// Its failure is caught, or only a type checker reads it.
    Optional,
    /// It is under an `if` or in a function.
    Conditional,
    #[default]
    Certain,
}

/// One imported module in a Python file.
#[derive(Clone, Debug, PartialEq)]
pub struct Import {
    /// Empty for `from . import x`.
    pub module: String,
    /// The number of leading dots.
    pub level: u32,
    /// The names after `from … import`, which may be submodules.
    pub names: Vec<String>,
    pub line: usize,
    pub certainty: Certainty,
}

/// The imports of one Python file, and the things that it does which affect them.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub imports: Vec<Import>,
    /// It changes `sys.path` or `sys.modules`.
    pub changes_path: bool,
    /// It runs `pip install`.
    pub installs: bool,
    pub has_errors: bool,
    /// It mentions `__package__`, by which a script can allow relative imports.
    pub sets_package: bool,
}

/// `None` for a file that cannot be read, or is past the limits.
pub fn read(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file()
        .then(|| std::fs::File::open(path).ok())??
        .take(LARGEST_FILE + 1)
        .read_to_end(&mut bytes)
        .ok()?;
    (bytes.len() as u64 <= LARGEST_FILE).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// Runs `work` on a thread with room for any syntax tree within the limits.
pub fn with_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn_scoped(scope, work);
        thread
            .expect("a thread can be started")
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The file's statements, and whether it parsed without errors.
pub fn syntax_tree(text: &str) -> Option<(ast::ModModule, bool)> {
    let mut depth = 0_usize;
    for byte in text.bytes() {
        match byte {
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_BRACKETS {
            return None;
        }
    }
    let parsed = ruff_python_parser::parse_unchecked_source(text, PySourceType::Python);
    let is_valid = parsed.errors().is_empty();
    Some((parsed.into_syntax(), is_valid))
}

/// The last part of a name such as `os.path.join`.
pub fn last_name(expr: &Expr) -> &str {
    match expr {
        Expr::Name(name) => name.id.as_str(),
        Expr::Attribute(attribute) => attribute.attr.as_str(),
        _ => "",
    }
}

pub fn parse(text: &str) -> Option<Source> {
    let (module, is_valid) = syntax_tree(text)?;
    // If the file has syntax errors, the parser's result is only a guess.
    let certainty = if is_valid { Certainty::Certain } else { Certainty::Conditional };
    let mut finder = Finder { text, certainty, ..Finder::default() };
    finder.visit_body(&module.body);
    Some(Source {
        has_errors: !is_valid,
        sets_package: text.contains("__package__"),
        ..finder.found
    })
}

#[derive(Default)]
struct Finder<'a> {
    text: &'a str,
    certainty: Certainty,
    depth: usize,
    /// An offset, and the number of line ends before it.
    counted: (usize, usize),
    found: Source,
}

impl Finder<'_> {
    fn add(&mut self, module: &str, level: u32, names: &[ast::Alias], offset: usize) {
        let (from, lines) = if offset < self.counted.0 { (0, 0) } else { self.counted };
        let more = memchr::memchr_iter(b'\n', &self.text.as_bytes()[from..offset]).count();
        self.counted = (offset, lines + more);
        let names: Vec<String> = names.iter().map(|alias| alias.name.to_string()).collect();
        self.found.changes_path |= module == "sys" && names.iter().any(|name| name == "path");
        self.found.imports.push(Import {
            module: module.into(),
            level,
            names,
            line: lines + more + 1,
            certainty: self.certainty,
        });
    }
}

/// A test such as `sys.platform == "win32"`.
fn is_for_other_system(test: &Expr) -> bool {
    let Expr::Compare(compare) = test else { return false };
    let system = compare.comparators.first().and_then(Expr::as_string_literal_expr);
    *compare.ops == [ast::CmpOp::Eq]
        && system.is_some_and(|name| {
            ["win32", "nt", "Windows", "darwin", "Darwin"].contains(&name.value.to_str())
        })
}

/// The highest certainty that an import inside this statement can have.
fn certainty_inside(stmt: &Stmt) -> Certainty {
    let gives_up =
        |ast::ExceptHandler::ExceptHandler(handler): &ast::ExceptHandler| match handler.body.last()
        {
            Some(Stmt::Raise(_)) => true,
            Some(Stmt::Expr(last)) => {
                last.value.as_call_expr().is_some_and(|call| last_name(&call.func) == "exit")
            }
            _ => false,
        };
    let suppresses = |item: &ast::WithItem| {
        item.context_expr.as_call_expr().is_some_and(|call| last_name(&call.func) == "suppress")
    };
    match stmt {
        Stmt::Import(import) if !import.is_lazy => Certainty::Certain,
        Stmt::ImportFrom(import) if !import.is_lazy => Certainty::Certain,
        Stmt::Try(block) if !block.handlers.iter().all(gives_up) => Certainty::Optional,
        Stmt::With(block) if block.items.iter().any(suppresses) => Certainty::Optional,
        Stmt::If(block) if last_name(&block.test) == "TYPE_CHECKING" => Certainty::Optional,
        Stmt::If(block)
            if block.elif_else_clauses.is_empty() && is_for_other_system(&block.test) =>
        {
            Certainty::Optional
        }
        _ => Certainty::Conditional,
    }
}

/// `sys.path`, `sys.modules` and the like, or an item of one.
fn is_import_state(expr: &Expr) -> bool {
    let whole = expr.as_subscript_expr().map_or(expr, |item| &item.value);
    whole.as_attribute_expr().is_some_and(|attribute| {
        ["path", "modules", "meta_path"].contains(&attribute.attr.as_str())
            && last_name(&attribute.value) != "os"
            && last_name(&attribute.value) != "self"
            && last_name(&attribute.value) != "args"
    })
}

impl<'a> Visitor<'a> for Finder<'_> {
    fn visit_stmt(&mut self, stmt: &'a Stmt) {
        let outer = self.certainty;
        self.certainty = outer.min(certainty_inside(stmt));
        match stmt {
            Stmt::Import(import) => {
                for alias in &import.names {
                    self.add(&alias.name, 0, &[], import.range.start().into());
                }
            }
            Stmt::ImportFrom(import) => {
                let module = import.module.as_deref().unwrap_or_default();
                self.add(module, import.level, &import.names, import.range.start().into());
            }
            Stmt::Assign(assign) => {
                self.found.changes_path |= assign.targets.iter().any(is_import_state)
            }
            Stmt::AugAssign(assign) => self.found.changes_path |= is_import_state(&assign.target),
            _ => {}
        }
        visitor::walk_stmt(self, stmt);
        self.certainty = outer;
    }

    fn visit_expr(&mut self, expr: &'a Expr) {
        if let Expr::Call(call) = expr {
            match last_name(&call.func) {
                "insert" | "append" | "extend" | "setdefault" | "update" => {
                    let target = call.func.as_attribute_expr().map(|method| &*method.value);
                    self.found.changes_path |= target.is_some_and(is_import_state);
                }
                "addsitedir" | "setup_root" | "set_root" => self.found.changes_path = true,
                "system" | "run" | "call" | "check_call" | "check_output" | "Popen" | "main" => {
                    let arguments = &self.text[call.arguments.range];
                    self.found.installs |= arguments.contains("install");
                }
                _ => {}
            }
        }
        if self.depth < MAX_DEPTH {
            self.depth += 1;
            visitor::walk_expr(self, expr);
            self.depth -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_import_that_always_runs_and_is_not_caught_is_certain() {
        let cases = [
            ("import a.b, c as d\nfrom e import (\n f)", "a.b:1 c:1 e:2"),
            ("\u{feff}'''\r\nimport no\r\n'''\r\nx = 1; import a # import nor", "a:4"),
            ("def f():\n  import a\nif x:\n  import b\nelse:\n  from . import c", "a:2? b:4? :6?"),
            ("try:\n  import a\nexcept ImportError:\n  import b", "a:2~ b:4~"),
            ("try:\n  import a\nexcept ImportError:\n  sys.exit('no a')", "a:2?"),
            ("with contextlib.suppress(ImportError):\n  import a", "a:2~"),
            ("if sys.platform == 'win32':\n  import a", "a:2~"),
            ("if typing.TYPE_CHECKING:\n  import a", "a:2~"),
            ("import a\nprint 'old'", "a:1?"),
        ];
        for (text, expected) in cases {
            let show = |import: &Import| {
                format!(
                    "{}:{}{}",
                    import.module,
                    import.line,
                    ["~", "?", ""][import.certainty as usize]
                )
            };
            let found: Vec<String> = parse(text).unwrap().imports.iter().map(show).collect();
            assert_eq!(found.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn changes_to_the_search_path_and_installs_are_seen_in_code_and_not_in_text() {
        let cases = [
            ("sys.path.insert(0, 'x')", (true, false)),
            ("sys.path += ['x']", (true, false)),
            ("sys.path[:0] = ['x']", (true, false)),
            ("sys.modules['a'] = b", (true, false)),
            ("subprocess.check_call([sys.executable, '-m', 'pip', 'install', 'a'])", (false, true)),
            (
                "print(sys.path, 'pip install a') # sys.path.append('x')\nself.path = 1",
                (false, false),
            ),
        ];
        for (text, expected) in cases {
            let source = parse(text).unwrap();
            assert_eq!((source.changes_path, source.installs), expected, "{text}");
        }
    }

    #[test]
    fn deep_nesting_is_refused_and_a_long_expression_is_read() {
        assert!(parse(&"(".repeat(100_000)).is_none());
        let long = format!("import a\nx = 1{}", "+1".repeat(200_000));
        assert_eq!(with_large_stack(|| parse(&long)).unwrap().imports.len(), 1);
    }
}
