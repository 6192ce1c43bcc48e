//! The settings of Ollama and vLLM for a model.

use serde_json::{Value, json};

use super::fit::GIB;
use crate::catalog::sizing::Quantization;
use crate::util::text;

/// The share of GPU memory that `ollama-config.yaml` allows.
const OLLAMA_SHARE: f64 = 0.8;
const LONGEST_OLLAMA_TAG: usize = 80;

/// Where a model is, which decides how a server names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// A GGUF file, or a folder of safetensors files.
    Local { path: String, is_gguf: bool },
    /// A Hugging Face repository, or one GGUF file in it.
    Hub { repository: String, revision: Option<String>, gguf: Option<String> },
    /// A name in Ollama's store.
    Ollama(String),
}

impl Origin {
    pub fn is_safetensors(&self) -> bool {
        matches!(self, Self::Local { is_gguf: false, .. } | Self::Hub { gguf: None, .. })
    }

    /// The value of a Modelfile's `FROM`, and the command that must download the model first, if there is one.
    fn for_ollama(&self) -> (String, Option<String>) {
        let (repository, revision, gguf) = match self {
            Self::Local { path: name, .. } | Self::Ollama(name) => return (name.clone(), None),
            Self::Hub { repository, revision, gguf } => (repository, revision, gguf.as_deref()),
        };
        let shards = gguf.and_then(|file| file.rsplit_once("-of-")?.0.rsplit_once('-'));
        // Ollama pulls only a single GGUF file from the top of the main branch.
        let is_pulled = |file: &&str| {
            revision.is_none()
                && shards.is_none()
                && !file.contains('/')
                && file.len() <= LONGEST_OLLAMA_TAG
        };
        if let Some(file) = gguf.filter(is_pulled) {
            return (format!("hf.co/{repository}:{file}"), None);
        }
        let folder = format!("./{}", repository.replace('/', "--"));
        let (only, inside) = match (gguf, shards) {
            (Some(file), Some((stem, _))) => {
                (format!(" --include '{stem}-*'"), file.rsplit_once('/').map(|(folder, _)| folder))
            }
            (Some(file), None) => (format!(" {file}"), Some(file)),
            (None, _) => (String::new(), None),
        };
        let revision =
            revision.as_ref().map(|name| format!(" --revision {name}")).unwrap_or_default();
        let download = format!("hf download {repository}{only}{revision} --local-dir {folder}");
        (text::join([&*folder].into_iter().chain(inside), "/"), Some(download))
    }
}

/// The settings to write into a model server's configuration.
pub struct Setup<'a> {
    pub origin: Option<&'a Origin>,
    pub quantization: &'a str,
    /// The quantization that the server must apply, since the model is not stored that way.
    pub to_apply: Option<&'a Quantization>,
    pub context: u64,
    pub users: u32,
    pub gpu_count: u32,
    /// Zero if the number is not known.
    pub attention_heads: u64,
    /// For one GPU: its memory, and how much of that the model leaves free.
    pub room_gb: Option<(u32, f64)>,
}

impl Setup<'_> {
    /// The text of `ollama-config.yaml`. Users' own scripts read that file; Ollama does not.
    pub fn ollama_config(&self) -> String {
        format!(
            "gpu:\n  enabled: true\n  memory_limit: \"{:.0}%\"\n  model_swap: true\n  quantization: {}\n",
            OLLAMA_SHARE * 100.0,
            json!(self.quantization)
        )
    }

    pub fn ollama_env(&self) -> std::collections::BTreeMap<String, String> {
        let mut env = vec![
            ("OLLAMA_CONTEXT_LENGTH", self.context.to_string()),
            ("OLLAMA_NUM_PARALLEL", self.users.to_string()),
            ("OLLAMA_MAX_LOADED_MODELS", "1".into()),
        ];
        // Do not reserve so much that layers which would fit on the GPU move to the CPU.
        let kept_free = self.room_gb.map(|(vram_gb, spare_gb)| {
            (f64::from(vram_gb) * (1.0 - OLLAMA_SHARE)).min(spare_gb).max(0.0)
        });
        env.extend(kept_free.map(|gb| ("OLLAMA_GPU_OVERHEAD", ((gb * GIB) as u64).to_string())));
        env.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    pub fn modelfile(&self) -> String {
        let (from, download) =
            self.origin.map_or(("./model.gguf".into(), None), Origin::for_ollama);
        let download = download.map(|command| format!("# In this folder, first run: {command}\n"));
        let flag = self.to_apply.and_then(|known| known.ollama.as_ref());
        format!(
            "{}# ollama create NAME -f Modelfile{}\nFROM {}\nPARAMETER num_ctx {}\n",
            download.unwrap_or_default(),
            flag.map(|name| format!(" --quantize {name}")).unwrap_or_default(),
            from.replace(char::is_control, " "),
            self.context
        )
    }

    /// The keys of `vllm serve --config`.
    pub fn vllm(&self) -> Value {
        // vLLM divides the attention heads evenly. Any further GPUs must each take some of the layers.
        let divides = |count: &u32| {
            self.gpu_count.is_multiple_of(*count)
                && self.attention_heads.is_multiple_of(u64::from(*count))
        };
        let tensor_parallel = (1..=self.gpu_count).rfind(divides).unwrap_or(1);
        let mut settings = json!({
            "max-model-len": self.context, "max-num-seqs": self.users, "gpu-memory-utilization": 0.95, "tensor-parallel-size": tensor_parallel,
        });
        if tensor_parallel < self.gpu_count {
            settings["pipeline-parallel-size"] = json!(self.gpu_count / tensor_parallel);
        }
        if let Some(method) = self.to_apply.and_then(|known| known.vllm.as_ref()) {
            settings["quantization"] = json!(method);
        }
        if let Some(Origin::Hub { revision: Some(revision), .. }) = self.origin {
            settings["revision"] = json!(revision);
        }
        settings
    }
}
