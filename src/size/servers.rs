//! The settings of Ollama and vLLM for a model.

use serde_json::{Value, json};

use super::fit::GIB;
use crate::catalog::sizing::Quantization;
use crate::util::text;

/// The share of GPU memory that `ollama-config.yaml` allows.
const OLLAMA_SHARE: f64 = 0.8;
const LONGEST_OLLAMA_TAG: usize = 80;
const CONVERTED: &str = "./converted.gguf";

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

    /// The name by which Ollama can pull the model as it is stored.
    fn name_in_ollama(&self) -> Option<String> {
        match self {
            Self::Ollama(name) => Some(name.clone()),
            // Ollama pulls only a single GGUF file from the top of the main branch.
            Self::Hub { repository, revision: None, gguf: Some(file) }
                if all_shards(file).is_none()
                    && !file.contains('/')
                    && file.len() <= LONGEST_OLLAMA_TAG =>
            {
                Some(format!("hf.co/{repository}:{file}"))
            }
            _ => None,
        }
    }

    /// The model's file or folder, and the command that must download it first, if there is one.
    fn on_disk(&self) -> (String, Option<String>) {
        let (repository, revision, gguf) = match self {
            Self::Local { path, .. } | Self::Ollama(path) => return (path.clone(), None),
            Self::Hub { repository, revision, gguf } => (repository, revision, gguf.as_deref()),
        };
        let folder = format!("./{}", repository.replace('/', "--"));
        let mut words = vec!["hf", "download", repository];
        let shards = gguf.and_then(all_shards);
        match &shards {
            Some(shards) => words.extend(["--include", shards]),
            None => words.extend(gguf),
        }
        words.extend(revision.iter().flat_map(|name| ["--revision", name]));
        words.extend(["--local-dir", &folder]);
        let download = text::join(words.into_iter().map(text::quote), " ");
        (text::join([&*folder].into_iter().chain(gguf), "/"), Some(download))
    }
}

/// A wildcard for every shard of a split GGUF file. `None` if the file is not split.
fn all_shards(file: &str) -> Option<String> {
    let (stem, number) = file.rsplit_once("-of-")?.0.rsplit_once('-')?;
    number.parse::<u32>().ok().map(|_| format!("{stem}-*.gguf"))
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
        let (from, mut commands) = self.gguf_for_ollama();
        commands.push("ollama create NAME -f Modelfile".into());
        let lines = ["# In this folder, run:".into()]
            .into_iter()
            .chain(commands.iter().map(|command| format!("#   {command}")))
            .chain([format!("FROM {from}"), format!("PARAMETER num_ctx {}", self.context)]);
        lines.map(|line: String| line.replace(char::is_control, " ") + "\n").collect()
    }

    /// The value of `FROM`, and the commands that make that file. They use llama.cpp's tools, since
    /// Ollama neither converts safetensors to GGUF nor quantizes GGUF.
    fn gguf_for_ollama(&self) -> (String, Vec<String>) {
        let unnamed = Origin::Local { path: "./model.gguf".into(), is_gguf: true };
        let origin = self.origin.unwrap_or(&unnamed);
        let is_used_as_stored = self.to_apply.is_none() || matches!(origin, Origin::Ollama(_));
        if let Some(name) = origin.name_in_ollama().filter(|_| is_used_as_stored) {
            return (name, Vec::new());
        }
        let (mut path, download) = origin.on_disk();
        let mut commands = Vec::from_iter(download);
        if origin.is_safetensors() {
            let folder = text::quote(&std::mem::replace(&mut path, CONVERTED.into()));
            commands
                .push(format!("python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {path}"));
        }
        let Some(Quantization { name, .. }) = self.to_apply else {
            return (all_shards(&path).unwrap_or(path), commands);
        };
        let quantized = format!("./model-{name}.gguf");
        let kind = name.to_uppercase();
        commands.push(format!("llama-quantize {} {quantized} {kind}", text::quote(&path)));
        (quantized, commands)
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
