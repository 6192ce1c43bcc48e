//! A language model's shape, and how to read it from `config.json`.

use serde_json::Value;

/// A limit on dimensions: larger than in any real model, and small enough that their products do not overflow.
pub const LARGEST_DIMENSION: f64 = 1e8;

/// The size of a model's weights. The counts are floats, since they are used only for estimates.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    pub parameters: f64,
    /// The parameters in norms and biases, which are never quantized.
    pub in_vectors: f64,
    /// The parameters in the output matrix, which is quantized less than the others.
    pub in_output: f64,
    pub bytes: f64,
}

/// The facts about a language model that decide how much memory it needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub weights: Weights,
    /// The quantization method. `None` if the weights are plain floats.
    pub quantization: Option<String>,
    /// The hidden size.
    pub width: f64,
    /// How many numbers the KV cache holds for one token, over all layers.
    pub cached_per_token: f64,
    pub max_context: Option<u64>,
    pub attention_heads: u64,
    pub experts: u64,
    /// The weights were counted in a file's header, and not calculated from the configuration.
    pub is_counted: bool,
    pub has_sliding_window: bool,
}

/// Families whose feed-forward layer has two matrices. The others have a third one, the gate.
const UNGATED_FAMILIES: [&str; 12] = [
    "gpt2",
    "gpt_neo",
    "gptj",
    "gpt_neox",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "phi",
    "starcoder2",
    "mpt",
    "bert",
];
/// Families that store an embedding for each position.
const POSITION_EMBEDDING_FAMILIES: [&str; 5] = ["gpt2", "gpt_neo", "gpt_bigcode", "opt", "bert"];

/// Reads the shape of a decoder-only transformer. Each family of models has its own names for the keys.
pub fn from_config(file: &Value) -> Result<Model, String> {
    let config = Config::of(file);
    if config.flag("is_encoder_decoder") == Some(true) {
        return Err("it describes an encoder-decoder model, which these servers do not run".into());
    }
    let width = config.required(&["hidden_size", "n_embd", "d_model"])?;
    let layers = config.required(&["num_hidden_layers", "n_layer", "num_layers", "n_layers"])?;
    let heads = config.required(&["num_attention_heads", "n_head", "n_heads"])?;
    let vocabulary = config.required(&["vocab_size"])?;
    let attention = config.attention(width, heads)?;
    let feed_forward = config.feed_forward(width, layers);

    let max_context =
        config.number(&["max_position_embeddings", "n_positions", "max_seq_len", "n_ctx"]);
    let positions =
        max_context.filter(|_| config.is_family(&POSITION_EMBEDDING_FAMILIES)).unwrap_or(0.0);
    let embedding_matrices = if config.ties_embeddings() { 1.0 } else { 2.0 };
    let in_vectors = width * (2.0 * layers + 1.0);
    let parameters = width * (vocabulary * embedding_matrices + positions)
        + layers * attention.parameters
        + feed_forward.in_dense_layers
        + feed_forward.in_expert_layers
        + in_vectors;

    let embeddings = width * vocabulary * embedding_matrices;
    let bits = (parameters - embeddings) * config.weight_bits() + embeddings * config.float_bits();
    Ok(Model {
        weights: Weights {
            parameters,
            in_vectors,
            in_output: width * vocabulary,
            bytes: bits / 8.0,
        },
        quantization: config.quantization_method().map(String::from),
        width,
        cached_per_token: (layers - config.layers_without_cache()).max(0.0)
            * attention.cached_per_token,
        max_context: max_context.map(|tokens| tokens as u64),
        attention_heads: heads as u64,
        experts: feed_forward.experts as u64,
        is_counted: false,
        has_sliding_window: config.number(&["sliding_window"]).is_some()
            && config.flag("use_sliding_window") != Some(false),
    })
}

/// A `config.json`.
struct Config<'a> {
    file: &'a Value,
    /// The section about the language model. It is the whole file, unless the model is multimodal.
    text_model: &'a Value,
}

/// The size of one attention layer.
struct Attention {
    parameters: f64,
    cached_per_token: f64,
}

/// The parameters of all feed-forward layers.
struct FeedForward {
    in_dense_layers: f64,
    in_expert_layers: f64,
    /// The number of experts in a layer. Zero for a dense model.
    experts: f64,
}

impl<'a> Config<'a> {
    fn of(file: &'a Value) -> Self {
        let section = |key: &str| file.get(key).filter(|section| section.is_object());
        Self { file, text_model: section("text_config").or(section("llm_config")).unwrap_or(file) }
    }

    /// The value of the first of these keys that holds a number, if it is a possible size.
    fn number(&self, keys: &[&str]) -> Option<f64> {
        keys.iter()
            .find_map(|key| self.text_model.get(key)?.as_f64())
            .filter(|size| (1.0..=LARGEST_DIMENSION).contains(size))
    }

    fn required(&self, keys: &[&str]) -> Result<f64, String> {
        self.number(keys).ok_or_else(|| format!("it has no usable `{}`", keys[0]))
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.text_model.get(key).or(self.file.get(key)).and_then(Value::as_bool)
    }

    fn family(&self) -> &str {
        self.text_model["model_type"].as_str().unwrap_or_default()
    }

    fn is_family(&self, families: &[&str]) -> bool {
        families.contains(&self.family())
    }

    fn attention(&self, width: f64, heads: f64) -> Result<Attention, String> {
        // Latent attention caches one short vector in place of every head's keys and values.
        if let Some(rank) = self.number(&["kv_lora_rank"]) {
            let rope = self.required(&["qk_rope_head_dim"])?;
            let plain = self.required(&["qk_nope_head_dim"])?;
            let value = self.required(&["v_head_dim"])?;
            let queries = heads * (rope + plain);
            let to_queries = self
                .number(&["q_lora_rank"])
                .map_or(width * queries, |rank| rank * (width + queries));
            let parameters = to_queries
                + width * (rank + rope)
                + rank * heads * (plain + value)
                + heads * value * width;
            return Ok(Attention { parameters, cached_per_token: rank + rope });
        }
        let is_multi_query = self.flag("multi_query") == Some(true)
            && self.flag("new_decoder_architecture") != Some(true);
        let kv_heads = if is_multi_query {
            1.0
        } else {
            self.number(&["num_key_value_heads", "num_kv_heads", "n_head_kv"]).unwrap_or(heads)
        };
        let head_size = self.number(&["head_dim"]).unwrap_or(width / heads);
        Ok(Attention {
            parameters: 2.0 * width * head_size * (heads + kv_heads),
            cached_per_token: 2.0 * kv_heads * head_size,
        })
    }

    fn feed_forward(&self, width: f64, layers: f64) -> FeedForward {
        let matrices = if self.is_family(&UNGATED_FAMILIES) { 2.0 } else { 3.0 };
        let parameters_of = |inner: f64| width * inner * matrices;
        let inner = self
            .number(&["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"])
            .unwrap_or(4.0 * width);
        let experts =
            self.number(&["num_local_experts", "num_experts", "n_routed_experts"]).unwrap_or(0.0);
        let expert_size = self.number(&["moe_intermediate_size"]).unwrap_or(inner);
        let shared = self.number(&["shared_expert_intermediate_size"]).unwrap_or(0.0)
            + self.number(&["n_shared_experts"]).unwrap_or(0.0) * expert_size;
        let dense_layers = if experts > 0.0 {
            self.number(&["first_k_dense_replace"]).unwrap_or(0.0).min(layers)
        } else {
            layers
        };
        // Every expert is in memory, although a token uses only a few of them.
        let expert_layer = parameters_of(experts * expert_size + shared) + width * experts;
        FeedForward {
            in_dense_layers: dense_layers * parameters_of(inner),
            in_expert_layers: (layers - dense_layers) * expert_layer,
            experts,
        }
    }

    /// Whether the input embedding and the output layer share one matrix.
    fn ties_embeddings(&self) -> bool {
        self.flag("tie_word_embeddings").unwrap_or(
            self.is_family(&UNGATED_FAMILIES) && !self.is_family(&["gptj", "gpt_neox", "phi"])
                || self.family().starts_with("gemma")
                || self.family().starts_with("cohere"),
        )
    }

    fn quantization(&self) -> Option<&Value> {
        self.file.get("quantization_config").or(self.text_model.get("quantization_config"))
    }

    fn quantization_method(&self) -> Option<&str> {
        Some(self.quantization()?["quant_method"].as_str().unwrap_or("quantized"))
    }

    /// The bits of a weight that is not quantized.
    fn float_bits(&self) -> f64 {
        let dtype = ["dtype", "torch_dtype"]
            .iter()
            .find_map(|key| self.text_model[key].as_str().or(self.file[key].as_str()));
        match dtype {
            Some("float32") | None => 32.0,
            Some(_) => 16.0,
        }
    }

    /// The bits of a weight outside the embeddings.
    fn weight_bits(&self) -> f64 {
        let Some(settings) = self.quantization() else { return self.float_bits() };
        let is_four = settings["load_in_4bit"] == true
            || self.quantization_method().is_some_and(|method| method.contains('4'));
        let bits = settings["bits"].as_f64().unwrap_or(if is_four { 4.0 } else { 8.0 });
        // Below eight bits, the scales of each group add about a quarter of a bit.
        if bits < 8.0 { bits + 0.25 } else { bits }
    }

    fn layers_without_cache(&self) -> f64 {
        let kinds = self.text_model["layer_types"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        kinds
            .filter(|kind| ["linear", "mamba", "conv"].iter().any(|word| kind.contains(word)))
            .count() as f64
    }
}
