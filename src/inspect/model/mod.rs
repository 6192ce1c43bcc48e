//! A language model's shape, from its headers and its `config.json`. No weight is read.

pub mod gguf;
mod ollama;
pub mod safetensors;
mod source;

use futures_util::{StreamExt, TryStreamExt, stream};
use regex::Regex;
use serde_json::Value;

use self::source::Source;
pub use self::source::{hub_address, hub_token};
use crate::catalog::sizing::Serving;
use crate::size::model::{Model, Weights, from_config};
use crate::size::servers::Origin;
use crate::util::{Cause, Exit, Failure, OrFail, Result, text};

const LARGEST_HEADER: u64 = 128 << 20;
const LARGEST_CONFIG: u64 = 32 << 20;
const MAX_SHARDS: usize = 1000;

fn damaged(name: &str, why: impl std::fmt::Display) -> Failure {
    Failure::new(
        Exit::BadInput,
        Cause::DamagedFile,
        format!("{name} cannot be read as a model: {why}"),
        "check that it is complete, and not a Git LFS pointer",
    )
}

/// `named` is a file or folder, a model in Ollama's store, or a repository or file on Hugging Face.
pub async fn read(named: &str, rules: &Serving) -> Result<(Model, Origin)> {
    if !std::path::Path::new(named).exists()
        && let Some(stored) = ollama::find(named)?
    {
        return Ok((read_stored(stored, rules).await?, Origin::Ollama(named.into())));
    }
    let (source, file) = Source::find(named)?;
    if let Some(file) = file.as_deref()
        && (file.to_lowercase().ends_with(".gguf")
            || source.read(file, 4).await?.is_some_and(|start| start == gguf::MAGIC))
    {
        return Ok((read_gguf(&source, file, rules).await?, source.origin(Some(file))));
    }
    let config_name = file
        .as_deref()
        .filter(|file| file.to_lowercase().ends_with(".json") && !file.ends_with(".index.json"))
        .unwrap_or("config.json");
    let mut model = read_config(&source, config_name, rules).await?.ok_or_else(|| {
        Failure::input(format!("there is no {config_name} for {}", text::excerpt(named)), "check the name; for a repository of GGUF files, name one as OWNER/REPOSITORY/FILE.gguf")
    })?;
    if file.as_deref() != Some(config_name)
        && let Some(weights) = count_shards(&source, named, file).await?
    {
        model.use_counted(weights);
    }
    Ok((model, source.origin(None)))
}

async fn read_stored(stored: ollama::Stored, rules: &Serving) -> Result<Model> {
    let source = Source::Folder(stored.blobs);
    let mut model = if stored.is_gguf {
        read_gguf(&source, &stored.file, rules).await?
    } else {
        let mut model = read_config(&source, &stored.file, rules)
            .await?
            .ok_or_else(|| damaged(&stored.file, "it is missing from Ollama's store"))?;
        model.use_counted(Weights { bytes: 0.0, ..model.weights.clone() });
        model
    };
    model.weights.bytes += stored.other_bytes;
    Ok(model)
}

async fn read_config(source: &Source, name: &str, rules: &Serving) -> Result<Option<Model>> {
    let Some(mut config) = json(source, name).await? else { return Ok(None) };
    // Older ModelOpt checkpoints describe their quantization in a file of its own.
    if let Some(keys) =
        config.as_object_mut().filter(|keys| !keys.contains_key("quantization_config"))
        && let Ok(Some(beside)) = json(source, "hf_quant_config.json").await
    {
        keys.insert("quantization_config".into(), beside["quantization"].clone());
    }
    let next = match config["base_model_name_or_path"].as_str() {
        Some(base) => format!("it is an adapter; name its base model, {}", text::excerpt(base)),
        None => "name a GGUF file of the model".into(),
    };
    from_config(&config, &rules.families)
        .or_fail(format_args!("{name} cannot be sized"), &next)
        .map(Some)
}

/// Counts the weights in the safetensors files. `None` if one of them is absent.
async fn count_shards(
    source: &Source,
    named: &str,
    file: Option<String>,
) -> Result<Option<Weights>> {
    // If the user names one shard, the whole model is meant.
    let only = file.filter(|file| file.ends_with(".safetensors") && !file.contains("-of-"));
    let shards = match (only, json(source, "model.safetensors.index.json").await.ok().flatten()) {
        (Some(only), _) => vec![only],
        (None, Some(index)) => {
            let names = index["weight_map"]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(|(_, shard)| shard.as_str());
            names.map(String::from).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
        }
        (None, None) => vec!["model.safetensors".into()],
    };
    if shards.len() > MAX_SHARDS {
        return Err(damaged(
            named,
            format_args!("it has more than the limit of {MAX_SHARDS} shards"),
        ));
    }
    let counted: Vec<Option<Weights>> = stream::iter(&shards)
        .map(|shard| read_safetensors(source, shard))
        .buffered(8)
        .try_collect()
        .await?;
    Ok(counted.into_iter().collect::<Option<Vec<_>>>().and_then(sum))
}

fn sum(parts: Vec<Weights>) -> Option<Weights> {
    parts.into_iter().reduce(|a, b| Weights {
        parameters: a.parameters + b.parameters,
        in_vectors: a.in_vectors + b.in_vectors,
        in_output: a.in_output.max(b.in_output),
        outside_layers: a.outside_layers + b.outside_layers,
        bytes: a.bytes + b.bytes,
    })
}

async fn json(source: &Source, name: &str) -> Result<Option<Value>> {
    let parse = |bytes: Vec<u8>| {
        // Python writes `Infinity` and `NaN` into JSON, although JSON does not allow them.
        let not_finite =
            Regex::new(r"([:,\[]\s*)-?(?:Infinity|NaN)\b").expect("the pattern is fixed");
        serde_json::from_str(&not_finite.replace_all(&text::decode(&bytes)?, "${1}null"))
            .map_err(|error| error.to_string())
    };
    source
        .read(name, LARGEST_CONFIG)
        .await?
        .map(parse)
        .transpose()
        .map_err(|why| damaged(name, why))
}

async fn read_safetensors(source: &Source, name: &str) -> Result<Option<Weights>> {
    let Some(start) = source.read(name, 8).await? else { return Ok(None) };
    let size = start.try_into().map(u64::from_le_bytes).ok().filter(|size| *size <= LARGEST_HEADER);
    let size =
        size.ok_or_else(|| damaged(name, "its header is absent, or over the limit of 128 MiB"))?;
    let header = source.read(name, 8 + size).await?.unwrap_or_default();
    safetensors::count(header.get(8..).unwrap_or_default())
        .map(Some)
        .map_err(|why| damaged(name, why))
}

/// A header does not say how long it is, so more is read until it ends.
async fn read_gguf_part(source: &Source, name: &str) -> Result<gguf::Header> {
    let mut size = 2 << 20;
    loop {
        let start = source
            .read(name, size)
            .await?
            .ok_or_else(|| Failure::input(format!("there is no {name}"), "check the name"))?;
        match gguf::parse(&start) {
            Err(gguf::Fault::Short) if start.len() as u64 == size && size < LARGEST_HEADER => {
                size *= 4
            }
            parsed => return parsed.map_err(|fault| damaged(name, fault)),
        }
    }
}

async fn read_gguf(source: &Source, name: &str, rules: &Serving) -> Result<Model> {
    let split = name
        .strip_suffix(".gguf")
        .and_then(|stem| stem.rsplit_once("-of-"))
        .and_then(|(start, count)| Some((start.rsplit_once('-')?.0, count.parse::<usize>().ok()?)));
    let names = match split.filter(|(_, count)| (1..=MAX_SHARDS).contains(count)) {
        Some((stem, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    };
    let headers: Vec<gguf::Header> = stream::iter(&names)
        .map(|name| read_gguf_part(source, name))
        .buffered(8)
        .try_collect()
        .await?;
    let model = headers[0].model(&rules.gguf_families).map_err(|why| damaged(name, why))?;
    Ok(Model {
        weights: sum(headers.into_iter().map(|header| header.weights).collect())
            .unwrap_or_default(),
        ..model
    })
}
