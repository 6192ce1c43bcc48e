//! Finds a model by its name in the files of Ollama's local store. No server is asked.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::util::{Failure, OrFail, Result, env_var, text};

/// Where the Linux service keeps its models: with Ollama's installer, and with distributions' packages.
const SERVICE_FOLDERS: [&str; 4] = [
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/snap/ollama/common/models",
];
const OTHER_NAMES: &str = "name a GGUF file, a folder, or a model on Hugging Face as OWNER/NAME";

/// A model in the store.
pub struct Stored {
    pub blobs: PathBuf,
    /// The blob that describes the model: a GGUF file, or else a config.json.
    pub file: String,
    pub is_gguf: bool,
    /// The size of the weights in other blobs, such as an image encoder.
    pub other_bytes: f64,
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: u64,
    name: Option<String>,
}

impl Layer {
    fn is(&self, kind: &str) -> bool {
        self.media_type.strip_prefix("application/vnd.ollama.image.") == Some(kind)
    }
}

/// The host, namespace, model and tag of `[[HOST/]NAMESPACE/]MODEL[:TAG]`. `None` if it is not such a name.
fn parts(name: &str) -> Option<[&str; 4]> {
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (path, tag) = tagged.unwrap_or((name, "latest"));
    let is_file = [".gguf", ".json", ".safetensors"].iter().any(|ending| path.ends_with(ending));
    let parts = match path.split('/').collect::<Vec<_>>()[..] {
        [model] => ["registry.ollama.ai", "library", model, tag],
        [namespace, model] => ["registry.ollama.ai", namespace, model, tag],
        [host, namespace, model] => [host, namespace, model, tag],
        _ => return None,
    };
    let is_part = |part: &&str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
    };
    (!is_file && parts.iter().all(is_part)).then_some(parts)
}

fn folders() -> Vec<PathBuf> {
    if let Some(folder) = env_var("OLLAMA_MODELS") {
        return vec![folder.into()];
    }
    let own = dirs::home_dir().map(|home| home.join(".ollama").join("models"));
    let of_service = SERVICE_FOLDERS.iter().filter(|_| cfg!(target_os = "linux"));
    own.into_iter().chain(of_service.map(PathBuf::from)).collect()
}

/// Ollama's names ignore case.
fn manifest_in(folder: &Path, parts: [&str; 4]) -> std::io::Result<PathBuf> {
    parts.iter().try_fold(folder.join("manifests"), |path, part| {
        let mut entries = path.read_dir()?.flatten();
        let found = entries.find(|entry| entry.file_name().eq_ignore_ascii_case(part));
        Ok(found.ok_or(ErrorKind::NotFound)?.path())
    })
}

/// `None` if the store lacks the model, and its name could also be a path or a name on Hugging Face.
pub fn find(name: &str) -> Result<Option<Stored>> {
    let Some(parts) = parts(name) else { return Ok(None) };
    let folders = folders();
    let mut unreadable = None;
    for folder in &folders {
        match manifest_in(folder, parts) {
            Ok(manifest) => return read(name, folder, &manifest).map(Some),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => unreadable = Some(folder),
            Err(_) => {}
        }
    }
    if name.contains('/') && !name.contains(':') {
        return Ok(None);
    }
    let name = text::excerpt(name);
    if let Some(folder) = unreadable {
        return Err(Failure::input(
            format!(
                "there is no file or folder {name}, and Ollama's store in {} cannot be read",
                folder.display()
            ),
            format!("join the group that owns that folder, or {OTHER_NAMES}"),
        ));
    }
    Err(Failure::input(
        format!(
            "there is no file or folder {name}, and no such model in Ollama's store on this machine"
        ),
        format!(
            "run `ollama pull {name}`, set OLLAMA_MODELS to the store's folder, or {OTHER_NAMES}"
        ),
    ))
}

fn read(name: &str, folder: &Path, manifest: &Path) -> Result<Stored> {
    let parsed: Manifest = serde_json::from_str(&text::read(manifest)?).or_fail(
        format_args!("{} is not a manifest of Ollama's", manifest.display()),
        "pull the model again",
    )?;
    let layers = parsed.layers.unwrap_or_default();
    let is_config = |layer: &&Layer| layer.name.as_deref() == Some("config.json");
    let main = layers.iter().find(|layer| layer.is("model")).or(layers.iter().find(is_config));
    let main = main.ok_or_else(|| {
        Failure::input(
            format!("Ollama's store has no weights for {name}; it may be a cloud model"),
            OTHER_NAMES,
        )
    })?;
    let has_weights = |layer: &&Layer| {
        ["model", "projector", "adapter", "draft", "tensor"].iter().any(|kind| layer.is(kind))
    };
    let others = layers.iter().filter(has_weights).filter(|layer| layer.digest != main.digest);
    let blobs = folder.join("blobs");
    let file = main.digest.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    if !blobs.join(&file).is_file() {
        return Err(Failure::input(
            format!(
                "Ollama's store lists {name}, but its file is missing from {}",
                blobs.display()
            ),
            "pull the model again",
        ));
    }
    Ok(Stored {
        blobs,
        file,
        is_gguf: main.is("model"),
        other_bytes: others.map(|layer| layer.size as f64).sum(),
    })
}
