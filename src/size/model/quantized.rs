//! Works out from `quantization_config` how many bits each matrix of a quantized checkpoint takes.

use std::collections::HashSet;

use regex::{Regex, RegexBuilder};
use serde_json::Value;

use super::Unknown;
use super::config::Config;
use crate::util::text;

const ASSUMED_BITS: f64 = 8.0;
/// Each method has its own key for the modules that it leaves as floats.
const SKIPPED: [&str; 7] = [
    "ignore",
    "modules_to_not_convert",
    "exclude_modules",
    "ignored_layers",
    "llm_int8_skip_modules",
    "skip_modules",
    "exclude",
];
/// What some checkpoints call a module, and what we call it.
const OTHER_NAMES: [(&str, &str); 9] = [
    ("language_model.", ""),
    (r"language_model\.", ""),
    ("block_sparse_moe", "mlp"),
    ("feed_forward", "mlp"),
    ("shared_experts", "shared_expert"),
    ("in_proj_qkvz", "in_proj_qkv"),
    (".w1", ".gate_proj"),
    (".w2", ".down_proj"),
    (".w3", ".up_proj"),
];
/// Modules with these words are outside the language model's layers, although their names look alike.
const OTHER_MODELS: [&str; 4] = ["vision", "visual", "audio", "mtp"];
/// Patterns past this many are not used. Plain names have no limit.
const MAX_PATTERNS: usize = 512;
const MAX_GROUPS: usize = 16;

/// A matrix: its layer, its name, and its parameters.
type Matrix = (usize, &'static str, f64);

/// The quantization of a checkpoint.
pub struct Quantized<'a> {
    pub method: String,
    settings: &'a Value,
}

impl<'a> Quantized<'a> {
    pub fn of(config: &Config<'a>) -> Option<Self> {
        let settings = config.get(&["quantization_config", "compression_config", "quantization"]);
        settings.as_object().filter(|settings| !settings.is_empty())?;
        let named = settings["quant_method"].as_str().or(settings["quant_algo"].as_str());
        Some(Self { method: text::excerpt(named.unwrap_or("quantized")).to_lowercase(), settings })
    }

    pub fn unknown(&self) -> Option<Unknown> {
        (self.groups().is_empty() && bits_of(self.settings).is_none())
            .then(|| Unknown::Quantization(self.method.clone()))
    }

    /// compressed-tensors and ModelOpt give the bits for each group of modules.
    fn groups(&self) -> Vec<(&'a Value, f64)> {
        let groups = self.settings["config_groups"].as_object().into_iter().flatten();
        groups
            .filter_map(|(_, group)| Some((&group["targets"], bits_of(&group["weights"])?)))
            .take(MAX_GROUPS)
            .collect()
    }

    /// The bits of all these matrices together.
    pub fn bits(&self, matrices: &[Matrix], float_bits: f64) -> f64 {
        let skipped = Modules::new(SKIPPED.iter().map(|key| &self.settings[key]));
        let groups =
            self.groups().into_iter().map(|(targets, bits)| (Modules::new([targets]), bits));
        // A group that names none of our modules names a class, such as `Linear`, and so takes all the rest.
        let (named, general): (Vec<_>, Vec<_>) =
            groups.partition(|(targets, _)| matrices.iter().any(|matrix| targets.has(matrix)));
        let usual = match general.first() {
            Some((_, bits)) => *bits,
            None if named.is_empty() => bits_of(self.settings).unwrap_or(ASSUMED_BITS),
            None => float_bits,
        };
        let only_experts = self.method == "mxfp4" && matrices.iter().any(is_expert);
        let bits = |matrix: &Matrix| {
            if skipped.has(matrix) || only_experts && !is_expert(matrix) {
                return float_bits;
            }
            named.iter().find(|(targets, _)| targets.has(matrix)).map_or(usual, |(_, bits)| *bits)
        };
        matrices.iter().map(|matrix| matrix.2 * bits(matrix)).sum()
    }
}

fn is_expert((_, name, _): &Matrix) -> bool {
    name.contains(".experts.")
}

/// The bits of one weight, with its share of the scales.
fn bits_of(settings: &Value) -> Option<f64> {
    let number = |keys: &[&str]| keys.iter().find_map(|key| settings[key].as_f64());
    let is_on = |key: &str| settings[key] == true || settings[format!("_{key}")] == true;
    let words = ["quant_method", "quant_algo", "type", "dtype"]
        .map(|key| settings[key].as_str().unwrap_or_default());
    let words = words.join(" ").to_lowercase();
    let mentions = |parts: &[&str]| parts.iter().any(|part| words.contains(part));
    let bits = if let Some(stated) = number(&["num_bits", "bits", "weight_bits", "w_bit", "nbits"])
    {
        Some(stated).filter(|bits| (1.0..=32.0).contains(bits))?
    } else if is_on("load_in_4bit") {
        // One 32-bit scale for 64 weights, which may be quantized again.
        return Some(if is_on("bnb_4bit_use_double_quant") { 4.127 } else { 4.5 });
    } else if mentions(&["fp4", "int4", "w4"]) {
        4.0
    } else if is_on("load_in_8bit") || mentions(&["fp8", "int8", "w8"]) {
        8.0
    } else {
        // Quark and HQQ keep the same keys further down.
        let nested = [
            &settings["global_quant_config"]["weight"],
            &settings["quant_config"]["weight_quant_params"],
        ];
        return nested.into_iter().filter(|nested| nested.is_object()).find_map(bits_of);
    };
    let usual_group = match () {
        () if mentions(&["nvfp4"]) => 16.0,
        () if mentions(&["mxfp"]) => 32.0,
        () => 128.0,
    };
    let group = number(&["group_size", "q_group_size"]).or((bits < 8.0).then_some(usual_group));
    let scale_bits = match () {
        () if mentions(&["float", "fp"]) => 8.0,
        // These also keep a zero point.
        () if mentions(&["awq", "gptq"]) || settings["symmetric"] == false => 16.0 + bits,
        () => 16.0,
    };
    Some(bits + group.filter(|group| *group >= 1.0).map_or(0.0, |group| scale_bits / group))
}

/// A list of modules, given by names, by globs, or by regular expressions after `re:`.
#[derive(Default)]
struct Modules {
    names: HashSet<String>,
    patterns: Vec<Regex>,
}

impl Modules {
    fn new<'a>(lists: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut modules = Self::default();
        for listed in
            lists.into_iter().filter_map(Value::as_array).flatten().filter_map(Value::as_str)
        {
            if OTHER_MODELS.iter().any(|word| listed.contains(word)) {
                continue;
            }
            let name = OTHER_NAMES
                .iter()
                .fold(listed.to_owned(), |name, (theirs, ours)| name.replace(theirs, ours));
            let from_layers = name.find("layers.").map_or(&*name, |start| &name[start..]);
            let pattern = if let Some(pattern) = name.strip_prefix("re:") {
                format!("^(?:{pattern})")
            } else if name.contains('*') {
                format!(r"(?:^|\.){}(?:\.|$)", regex::escape(from_layers).replace(r"\*", ".*"))
            } else {
                modules.names.insert(from_layers.into());
                continue;
            };
            if modules.patterns.len() < MAX_PATTERNS {
                modules
                    .patterns
                    .extend(RegexBuilder::new(&pattern).size_limit(1 << 18).build().ok());
            }
        }
        modules
    }

    fn has(&self, (layer, name, _): &Matrix) -> bool {
        // Nemotron-H calls every block its mixer.
        let as_mixer = format!("mixer.{}", name.split_once('.').map_or(*name, |(_, rest)| rest));
        [*name, &as_mixer].iter().any(|name| {
            let whole = format!("model.layers.{layer}.{name}");
            let parts: Vec<&str> = whole.split('.').collect();
            // A name may be any run of whole parts, such as `self_attn` or `layers.0.mlp`.
            let mut runs = (1..parts.len()).flat_map(|length| parts[1..].windows(length));
            runs.any(|run| self.names.contains(&run.join(".")))
                || self.patterns.iter().any(|pattern| pattern.is_match(&whole))
        })
    }
}
