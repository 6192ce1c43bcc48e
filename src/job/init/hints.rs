//! Guesses from a Python file where it saves its results, and which arguments it requires.

use std::collections::BTreeMap;

use ruff_python_ast::visitor::{self, Visitor};
use ruff_python_ast::{self as ast, Expr, Operator, Stmt};

use crate::inspect::python::source::{last_name, syntax_tree, with_large_stack};

/// Functions whose first argument is the path that they save to.
const SAVES_TO_FIRST: [&str; 11] = [
    "save_pretrained",
    "save_model",
    "savefig",
    "save_weights",
    "save_checkpoint",
    "savez",
    "savez_compressed",
    "savetxt",
    "to_csv",
    "imwrite",
    "imsave",
];
/// Functions whose second argument is the path that they save to.
const SAVES_TO_SECOND: [&str; 2] = ["save_file", "save_image"];
const FOLDER_KEYWORDS: [&str; 2] = ["output_dir", "default_root_dir"];
const MAX_DEPTH: usize = 100;

/// What one Python file shows about its outputs and its command-line arguments.
#[derive(Debug, Default)]
pub struct Hints {
    /// Paths and globs that a framework's save function is given.
    pub saved: Vec<String>,
    /// Files that it opens for writing.
    pub written: Vec<String>,
    /// The defaults of options such as `--save-dir`.
    pub output_folders: Vec<String>,
    pub required_arguments: Vec<String>,
    /// Literal paths such as `../data`.
    pub paths_upward: Vec<String>,
}

#[derive(Default)]
struct Finder {
    /// Variables and command-line options, each with the last path that it was given.
    paths: BTreeMap<String, String>,
    depth: usize,
    has_subcommands: bool,
    found: Hints,
}

pub fn read(text: &str) -> Hints {
    with_large_stack(|| {
        let mut finder = Finder::default();
        if let Some((module, _)) = syntax_tree(text) {
            // Two passes, because options are often defined below the function that uses them.
            for _ in 0..2 {
                finder.found = Hints::default();
                finder.visit_body(&module.body);
            }
        }
        if finder.has_subcommands {
            finder.found.required_arguments.clear();
        }
        finder.found
    })
}

fn literal(expr: &Expr) -> Option<&str> {
    expr.as_string_literal_expr().map(|text| text.value.to_str())
}

/// Turns a path with `*` for each unknown part into an output's path or glob. An unknown folder becomes `**`.
fn as_output(pattern: &str) -> Option<String> {
    let pattern = pattern.trim_start_matches("./").trim_end_matches('/');
    let (folder, name) =
        pattern.rsplit_once('/').filter(|(folder, _)| !folder.is_empty()).unwrap_or(("", pattern));
    let is_plain = pattern.chars().all(|c| c.is_alphanumeric() || "._-/*".contains(c));
    if !is_plain
        || pattern.starts_with('.')
        || pattern.starts_with('/') && pattern.contains('*')
        || pattern.starts_with("/dev/")
        || pattern.starts_with("/proc/")
        || pattern.is_empty()
    {
        return None;
    }
    let mut name = name.to_owned();
    while name.contains("**") {
        name = name.replace("**", "*");
    }
    match (
        folder.contains('*') || folder.is_empty() && name.starts_with('*'),
        name.contains(char::is_alphanumeric),
    ) {
        (true, true) => Some(format!("**/{name}")),
        (true, false) => None,
        (false, false) => Some(folder.into()).filter(|_| !folder.is_empty()),
        (false, true) => Some(if folder.is_empty() { name } else { format!("{folder}/{name}") }),
    }
}

impl Finder {
    /// The path that an expression stands for, with `*` for each unknown part.
    fn pattern(&self, expr: &Expr, depth: usize) -> String {
        let inner = |expr| if depth < 8 { self.pattern(expr, depth + 1) } else { "*".into() };
        // A folder in a variable counts as unknown, because a configuration file often changes it.
        let folder = |expr: &'_ Expr| {
            Some(self.pattern(expr, 8))
                .filter(|_| !expr.is_name_expr() && !expr.is_attribute_expr())
                .unwrap_or("*".into())
        };
        match expr {
            Expr::StringLiteral(text) => text.value.to_str().into(),
            Expr::Name(_) | Expr::Attribute(_) => {
                self.paths.get(last_name(expr)).cloned().unwrap_or("*".into())
            }
            Expr::FString(text) => {
                let part = |element: &ast::InterpolatedStringElement| {
                    element.as_literal().map_or("*", |text| &text.value).to_owned()
                };
                text.value.elements().map(part).collect()
            }
            Expr::BinOp(both) if both.op == Operator::Div && depth < 8 => {
                format!("{}/{}", folder(&both.left), inner(&both.right))
            }
            Expr::BinOp(both) if both.op == Operator::Add => {
                inner(&both.left) + &inner(&both.right)
            }
            Expr::Call(call) => match (last_name(&call.func), &*call.arguments.args) {
                ("join", [first, .., last]) if depth < 8 => {
                    format!("{}/{}", folder(first), inner(last))
                }
                ("Path" | "str", [only]) => literal(only).map_or_else(|| inner(only), String::from),
                _ => "*".into(),
            },
            _ => "*".into(),
        }
    }

    fn output(&self, expr: Option<&Expr>) -> Option<String> {
        as_output(&self.pattern(expr?, 0))
    }

    /// Reads a call of argparse's `add_argument`.
    fn option(&mut self, call: &ast::ExprCall) {
        let keyword = |name| call.arguments.find_keyword(name).map(|keyword| &keyword.value);
        let Some(flag) =
            call.arguments.args.iter().filter_map(literal).max_by_key(|flag| flag.len())
        else {
            return;
        };
        if let Some(default) = keyword("default").and_then(literal) {
            let is_for_output = ["out", "save", "result", "work"]
                .iter()
                .any(|word| flag.trim_start_matches('-').starts_with(word));
            let is_folder = ["dir", "folder"].iter().any(|word| flag.ends_with(word));
            self.found
                .output_folders
                .extend(as_output(default).filter(|_| is_for_output && is_folder));
            self.paths.insert(flag.trim_start_matches('-').replace('-', "_"), default.into());
        }
        let is_required = match flag.starts_with('-') {
            true => keyword("required")
                .and_then(Expr::as_boolean_literal_expr)
                .is_some_and(|value| value.value),
            false => keyword("nargs").is_none_or(|count| literal(count) == Some("+")),
        };
        if is_required {
            self.found.required_arguments.push(flag.to_owned());
        }
    }

    fn call(&mut self, call: &ast::ExprCall) {
        let name = last_name(&call.func);
        let arguments = &call.arguments.args;
        let owner = call.func.as_attribute_expr().map_or("", |method| last_name(&method.value));
        let path = match name {
            "add_argument" => return self.option(call),
            "add_subparsers" => {
                self.has_subcommands = true;
                return;
            }
            "open" if arguments.get(1).and_then(literal).is_some_and(|mode| mode.contains('w')) => {
                return self.found.written.extend(self.output(arguments.first()));
            }
            "save" | "dump" if ["torch", "joblib", "accelerator"].contains(&owner) => {
                arguments.get(1)
            }
            "write_text" | "write_bytes" => {
                return self.found.written.extend(
                    self.output(call.func.as_attribute_expr().map(|method| &*method.value)),
                );
            }
            name if SAVES_TO_SECOND.contains(&name) => arguments.get(1),
            name if name == "save" || SAVES_TO_FIRST.contains(&name) => arguments.first(),
            "TrainingArguments" => arguments.first(),
            _ => None,
        };
        let folders = FOLDER_KEYWORDS
            .iter()
            .filter_map(|name| call.arguments.find_keyword(name))
            .map(|keyword| &keyword.value);
        let outputs: Vec<String> =
            path.into_iter().chain(folders).filter_map(|path| self.output(Some(path))).collect();
        self.found.saved.extend(outputs);
    }
}

impl<'a> Visitor<'a> for Finder {
    fn visit_stmt(&mut self, stmt: &'a Stmt) {
        let assigned = match stmt {
            Stmt::Assign(assign) => assign.targets.first().zip(Some(&*assign.value)),
            Stmt::AnnAssign(assign) => Some(&*assign.target).zip(assign.value.as_deref()),
            _ => None,
        };
        if let Some((target, value)) = assigned {
            let pattern = self.pattern(value, 0);
            if pattern != "*" && pattern.len() < 256 && !last_name(target).is_empty() {
                self.paths.insert(last_name(target).into(), pattern);
            }
        }
        visitor::walk_stmt(self, stmt);
    }

    fn visit_expr(&mut self, expr: &'a Expr) {
        if let Expr::Call(call) = expr {
            self.call(call);
        }
        let is_upward = |path: &&str| {
            path.strip_prefix("../").is_some_and(|rest| rest.starts_with(char::is_alphanumeric))
        };
        self.found.paths_upward.extend(literal(expr).filter(is_upward).map(String::from));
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
    fn a_saved_path_is_exact_where_it_can_be_and_a_glob_where_it_cannot() {
        let cases = [
            ("torch.save(m, './model.pt')", "model.pt"),
            ("out = 'out'\ntorch.save(m, os.path.join(out, 'ckpt.pt'))", "**/ckpt.pt"),
            ("torch.save(m, f'checkpoints/epoch{n}.pt')", "checkpoints/epoch*.pt"),
            ("np.save(Path('runs') / name, a)", "runs"),
            (
                "def f(a):\n  m.save_pretrained(a.out_dir)\np.add_argument('--out-dir', default='tuned')",
                "tuned",
            ),
            ("TrainingArguments(output_dir='runs/a')", "runs/a"),
            (
                "torch.save(m, path)\ntorch.save(m, '/abs/x.pt')\nplt.savefig('../up.png')",
                "/abs/x.pt",
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(read(text).saved.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn required_arguments_are_named() {
        let text = "p.add_argument('data')\np.add_argument('-c', '--config', required=True)\np.add_argument('--lr')\np.add_argument('rest', nargs='*')";
        assert_eq!(read(text).required_arguments, ["data", "--config"]);
    }
}
