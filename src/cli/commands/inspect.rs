//! `inspect`: shows the GPU code in programs, packages and images.

use console::Term;
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::catalog::Toolkits;
use crate::cli::Context;
use crate::cli::sources::Sources;
use crate::cli::ui::output::Output;
use crate::cli::ui::wrap;
use crate::cuda::{Binary, Format, Kind, Module, Runtime, library_stem};
use crate::job::software::SeenImage;
use crate::util::{Result, text};

/// The arguments of `inspect`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// Also list each GPU code module, and the targets in it
    #[arg(long)]
    modules: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let (binaries, image) = args.sources.read(context).await?;
    let toolkits = &context.catalog.toolkits;
    let facts = |has_code: bool| {
        binaries
            .iter()
            .filter(|binary| has_gpu_code(binary) == has_code)
            .map(|binary| facts(binary, toolkits, args.modules))
            .collect::<Vec<_>>()
    };
    let (shown, others): (Vec<_>, Vec<_>) =
        binaries.iter().partition(|binary| args.sources.names(binary) || has_gpu_code(binary));
    let (others, libraries): (Vec<&Binary>, Vec<_>) =
        others.into_iter().partition(|binary| binary.is_packaged);
    let libraries = (!libraries.is_empty()).then(|| {
        let paths = libraries.iter().map(|library| format!("  {}\n", text::excerpt(&library.path)));
        format!(
            "libraries with no GPU code that are uploaded with it\n{}",
            paths.collect::<String>()
        )
    });
    let rest = (shown.is_empty() && image.is_none() || !others.is_empty())
        .then(|| format!("{} with no GPU code", text::plural(others.len(), "native file")));
    let described = shown
        .iter()
        .map(|binary| describe(binary, toolkits, args.modules))
        .chain(libraries)
        .chain(rest);
    let mut json = json!({ "files": facts(true), "files_without_gpu_code": facts(false) });
    let mut parts = Vec::new();
    if let Some(image) = &image {
        let (facts, text) = describe_image(image);
        json["image"] = facts;
        parts.push(text);
    }
    parts.extend(described);
    Ok(Output::new(json, parts.join("\n")))
}

fn has_gpu_code(binary: &Binary) -> bool {
    !binary.modules.is_empty() || binary.format == Format::Described
}

fn describe_image(seen: &SeenImage) -> (Value, String) {
    let variable = |name: &str| seen.found.as_ref().and_then(|found| found.env.get(name)).cloned();
    let facts = &seen.facts;
    let found = seen.found.as_ref();
    let mut json = found.map_or(json!({}), |found| json!(found));
    let more = json!({
        "name": facts.name,
        "from": if seen.code.is_some() { "layers" } else if found.is_some() { "registry" } else { "name" },
        "cuda": variable("CUDA_VERSION"),
        "nvidia_require_cuda": variable("NVIDIA_REQUIRE_CUDA"),
        "min_cuda": facts.cuda,
        "python": facts.python,
        "torch": facts.torch.as_ref().map(|torch| &torch.version),
    });
    for (key, value) in more.as_object().into_iter().flatten() {
        json[key] = value.clone();
    }
    let lines = [
        ("digest", found.map(|found| found.digest.clone())),
        ("platform", found.map(|found| found.platforms.join(", "))),
        (
            "size",
            found.map(|found| {
                format!(
                    "{} in {}",
                    HumanBytes(found.size_bytes),
                    text::plural(found.layers.len(), "layer")
                )
            }),
        ),
        ("user", found.map(|found| found.user.clone())),
        ("login", found.filter(|found| found.is_private).map(|_| "needed".into())),
        ("CUDA", variable("CUDA_VERSION")),
        ("requires", variable("NVIDIA_REQUIRE_CUDA").map(|rule| text::excerpt(&rule))),
        ("host", facts.cuda.map(|cuda| format!("CUDA {cuda} or later"))),
        ("Python", facts.python.map(|python| python.to_string())),
    ];
    (json, labelled(&facts.name, lines.map(|(label, value)| (label, value.unwrap_or_default()))))
}

/// A title, and below it one labelled line for each value that is not empty.
fn labelled<'a>(title: &str, lines: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let width = wrap::width_of(&Term::stdout());
    let mut text = text::excerpt(title) + "\n";
    for (label, value) in lines.into_iter().filter(|(_, value)| !value.is_empty()) {
        text +=
            &wrap::labelled(&format!("  {label:10}"), &value.replace(char::is_control, " "), width);
        text.push('\n');
    }
    text
}

fn runtime_of(binary: &Binary) -> &'static str {
    match binary.runtime {
        Runtime::None => "none",
        Runtime::Shared(_) => "shared",
        Runtime::Static(_) => "static",
    }
}

fn facts(binary: &Binary, toolkits: &Toolkits, lists_modules: bool) -> Value {
    let mut facts = json!({
        "path": binary.path, "format": binary.format, "cpu": binary.cpu, "glibc": binary.glibc,
        "cuda": toolkits.cuda_name(binary), "runtime": runtime_of(binary),
        "sass": binary.targets(Kind::Sass), "ptx": binary.targets(Kind::Ptx), "lto": binary.targets(Kind::Lto), "ptx_isa": binary.ptx_isa(),
        "modules": binary.modules.len(), "modules_with_kernels": binary.with_kernels().count(),
        "needs": binary.needs, "may_open": binary.may_open,
        "opens": binary.opens, "symbol_versions": binary.needed_versions,
    });
    if lists_modules {
        facts["module_list"] = json!(binary.modules);
    }
    facts
}

fn describe(binary: &Binary, toolkits: &Toolkits, lists_modules: bool) -> String {
    let isa = binary.ptx_isa().map(|isa| format!(" (ISA {isa})")).unwrap_or_default();
    let modules = match binary.modules.len() {
        0 if binary.format == Format::TensorrtEngine => {
            "a TensorRT engine, tied to the architecture that built it".into()
        }
        _ if binary.format == Format::Described => "not read; --deep downloads them".into(),
        0 => "none: no GPU code was found".into(),
        all => format!("{all}, {} with kernels", binary.with_kernels().count()),
    };
    let cuda = toolkits.cuda_name(binary).map(|cuda| {
        if binary.runtime == Runtime::None || binary.format == Format::Described {
            cuda
        } else {
            format!("{cuda}, {} runtime", runtime_of(binary))
        }
    });
    let platform =
        binary.cpu.iter().cloned().chain(binary.glibc.map(|glibc| format!("glibc {glibc}")));
    let cxx = binary
        .versions_of("libstdc++.so.6")
        .iter()
        .filter(|version| version.starts_with("GLIBCXX_"));
    let platform = platform.chain(cxx.max_by_key(|version| (version.len(), *version)).cloned());
    let module = |module: &Module| {
        let empty = if module.has_kernels { "" } else { " (no kernels)" };
        (
            "module",
            format!("at byte {}: {}{empty}", module.offset, text::join(&module.entries, " ")),
        )
    };
    let is_unnamed = |stem: &&String| !binary.opens.iter().any(|name| library_stem(name) == *stem);
    let may_open = binary.opens.iter().chain(binary.may_open.iter().filter(is_unnamed));
    let lines = [
        ("CUDA", cuda.unwrap_or_default()),
        ("SASS", binary.targets(Kind::Sass).join(" ")),
        ("PTX", binary.targets(Kind::Ptx).join(" ") + &isa),
        ("LTO", binary.targets(Kind::Lto).join(" ")),
        ("modules", modules),
        ("needs", binary.needs.join(" ")),
        ("may open", text::join(may_open, " ")),
        ("platform", text::join(platform, ", ")),
    ];
    labelled(
        &binary.path,
        lines.into_iter().chain(binary.modules.iter().filter(|_| lists_modules).map(module)),
    )
}
