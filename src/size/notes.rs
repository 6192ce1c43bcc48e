//! What a user should know about a model's size, and about the servers' settings for it.

use super::fit::{GIB, cache_bytes, quantized_bytes, vllm_weights_gb};
use super::model::Model;
use super::servers::{Origin, Setup};
use crate::catalog::sizing::Serving;
use crate::cuda::Version;

/// How the model's size was worked out.
pub fn on_model(model: &Model, context: u64, users: u32) -> Vec<String> {
    let cache = &model.cache;
    let without_windows = cache_bytes(model, context, users, context);
    // llama.cpp uses a window only in models that also have full layers.
    let server = if cache.per_token == 0.0 { "Ollama keeps" } else { "some servers keep" };
    let notes = [
        (!model.is_counted).then(|| {
            "the weights are estimated from config.json; name the folder or repository to have them counted".into()
        }),
        (without_windows > cache_bytes(model, context, users, 0)).then(|| {
            format!(
                "layers with a sliding window cache only that window; {server} the whole context in them, which makes the cache {:.2} GiB",
                without_windows / GIB
            )
        }),
        (cache.state > 0.0).then(|| {
            "its recurrent layers keep a fixed state for each user, which is counted in the KV cache".into()
        }),
        (model.experts > 0).then(|| "all its experts are counted, since all are in memory".into()),
    ];
    notes.into_iter().flatten().collect()
}

/// Where a server cannot do exactly what was sized. `capability` is that of the GPU.
pub fn on_servers(
    setup: &Setup,
    model: Option<&Model>,
    capability: Option<Version>,
    rules: &Serving,
) -> Vec<String> {
    let is_safetensors = setup.origin.is_some_and(Origin::is_safetensors);
    let is_in_store = matches!(setup.origin, Some(Origin::Ollama(_)));
    let other_tag = setup.to_apply.filter(|_| is_in_store).map(|chosen| {
        format!(
            "Ollama cannot quantize a model in its store; pull its {} tag, and name that instead",
            chosen.name
        )
    });
    let stored_as = model.and_then(|model| model.quantization.as_ref()).filter(|_| is_safetensors);
    let is_recurrent = model.is_some_and(|model| model.cache.state > 0.0);
    let for_vllm = if capability.is_some_and(|capability| capability < rules.vllm_min_capability) {
        Some(format!(
            "vLLM needs a GPU of compute capability {} or more",
            rules.vllm_min_capability
        ))
    } else if setup.origin.is_some() && !is_safetensors {
        Some("for vLLM, name the model's safetensors repository; it reads GGUF only with a plugin, and not Ollama's store".into())
    } else {
        model.and_then(|model| vllm_size(setup, model, rules))
    };
    let notes = [
        other_tag,
        stored_as.map(|method| format!("Ollama needs a GGUF file, and converting this checkpoint ({method}) may fail or make it larger; for Ollama, name a GGUF file of the model")),
        (is_recurrent && setup.users > 1).then(|| "Ollama answers one request at a time with most models that have recurrent layers".into()),
        for_vllm,
    ];
    notes.into_iter().flatten().collect()
}

/// vLLM's own types give another size than the GGUF type that was chosen.
fn vllm_size(setup: &Setup, model: &Model, rules: &Serving) -> Option<String> {
    let chosen = setup.to_apply?;
    let method = chosen.vllm.as_ref()?;
    let weights_gb = vllm_weights_gb(model, *rules.vllm_bits.get(method)?);
    let more_gb = weights_gb - quantized_bytes(model, chosen.bits) / GIB;
    let spare_gb = setup.room_gb.map(|(_, spare_gb)| spare_gb * f64::from(setup.gpu_count));
    let verdict =
        if spare_gb.is_some_and(|spare_gb| spare_gb < more_gb * (1.0 + rules.margin_share)) {
            ", and the model then does not fit"
        } else {
            ""
        };
    Some(format!(
        "vLLM quantizes to {method} instead, in which the weights take {weights_gb:.2} GiB{verdict}"
    ))
}
