//! `fit`: calculates the memory that serving a language model needs, and lists the cheapest GPUs that have it.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::agent::probe;
use crate::catalog::sizing::{Quantization, Serving, ServingTier};
use crate::catalog::{Cloud, Gpu, Offer};
use crate::cli::Context;
use crate::cli::ui::output::{Output, write_files};
use crate::cli::ui::table::table;
use crate::cuda::Version;
use crate::inspect;
use crate::size::fit::{Sizing, UNQUANTIZED, size};
use crate::size::model::Model;
use crate::size::notes;
use crate::size::servers::{Origin, Setup};
use crate::size::tune::script;
use crate::util::typed::Count;
use crate::util::{Exit, Failure, Result, text};

const DEFAULT_CONTEXT: u64 = 8192;
const MAX_LISTED: usize = 5;

/// The arguments of `fit`.
#[derive(clap::Args)]
pub struct Args {
    /// The model: a folder, a config.json, safetensors or GGUF file, a name in Ollama's store, or OWNER/NAME[/FILE] on Hugging Face [default: suggest settings from the GPU's memory alone]
    model: Option<String>,
    /// The GPU to fit the model on [default: list the cheapest that fit]
    #[arg(long, value_name = "NAME")]
    gpu_type: Option<String>,
    /// How many of those GPUs [default: 1]
    #[arg(long, value_name = "N", requires = "gpu_type")]
    gpu_count: Option<Count>,
    /// The context length for each user, in tokens [default: 8192, or the model's own limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000_000))]
    context: Option<u64>,
    /// How many requests are served at once
    #[arg(long, value_name = "N", default_value = "1")]
    users: Count,
    /// How the weights are quantized: none, q8_0, q6_k, q5_k_m, q4_k_m, q4_k_s or q4_0 [default: the best that fits]
    #[arg(long, value_name = "NAME")]
    quantization: Option<String>,
    /// Write ollama-config.yaml, ollama.env, Modelfile and vllm.yaml into this folder
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Use the built-in price list, even if an API key is set
    #[arg(long)]
    offline: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let rules = &context.catalog.serving;
    let named = args.gpu_type.as_deref().map(|name| context.smallest_of(name)).transpose()?;
    let count = args
        .gpu_count
        .as_ref()
        .map(|count| count.0)
        .or(named.as_ref().and_then(|(_, count)| *count))
        .unwrap_or(1);
    let asked =
        args.quantization.as_deref().map(|name| find_quantization(name, rules)).transpose()?;
    let capability = named.as_ref().and_then(|(gpu, _)| gpu.capability);
    let gpu = named.map(|(gpu, _)| (gpu.name, gpu.vram_gb));
    let Some(source) = &args.model else {
        return by_tier(context, &args, gpu, capability, count).await;
    };

    let (model, origin) = inspect::model::read(source, rules).await?;
    let tokens = args.context.unwrap_or(DEFAULT_CONTEXT.min(model.max_context.unwrap_or(u64::MAX)));
    if let Some(most) = model.max_context.filter(|most| tokens > *most) {
        context
            .terminal
            .warn(&format!("the model was made for at most {most} tokens, and vLLM refuses more"));
    }
    let sizes: Vec<Sizing> = quantizations_to_try(asked, &model, rules)?
        .into_iter()
        .map(|quantization| size(&model, quantization, tokens, args.users.0, rules))
        .collect();
    let prices = context.prices(args.offline).await?;
    let fit = Fit { model: &model, sizes, prices, rules, gpu, count, tokens, users: args.users.0 };
    let setup = fit.setup(&origin);
    let mut notes = notes::on_model(&model, tokens, fit.users);
    let capability = capability.or_else(|| fit.offers(fit.chosen()).first()?.0.capability);
    notes.extend(notes::on_servers(&setup, Some(&model), capability, rules));
    let output = with_settings(fit.report(&notes), &setup, &args)?;
    Ok(Output { exit: if fit.fits(fit.chosen()) { Exit::Success } else { Exit::Failed }, ..output })
}

/// A model's size at each quantization, and the GPUs that it is compared with.
struct Fit<'a> {
    model: &'a Model,
    /// Best quality first. There is at least one.
    sizes: Vec<Sizing>,
    prices: Vec<(Gpu, Offer)>,
    rules: &'a Serving,
    /// The name and memory of the GPU that the user named.
    gpu: Option<(String, u32)>,
    /// How many of that GPU.
    count: u32,
    /// The context length for each user.
    tokens: u64,
    users: u32,
}

impl Fit<'_> {
    fn offers(&self, sizing: &Sizing) -> Vec<(&Gpu, &Offer, u32)> {
        cheapest(sizing, self.model, &self.prices, self.rules)
    }

    /// Whether it fits on the named GPU, or else on any that can be rented.
    fn fits(&self, sizing: &Sizing) -> bool {
        match &self.gpu {
            Some((_, vram_gb)) => sizing.spare_gb(*vram_gb, self.count, self.rules) >= 0.0,
            None => !self.offers(sizing).is_empty(),
        }
    }

    /// The best quantization that fits, or else the smallest.
    fn chosen(&self) -> &Sizing {
        let smallest = &self.sizes[self.sizes.len() - 1];
        self.sizes.iter().find(|sizing| self.fits(sizing)).unwrap_or(smallest)
    }

    /// The server settings for the named GPU, or else for the cheapest that fits.
    fn setup<'a>(&'a self, origin: &'a Origin) -> Setup<'a> {
        let chosen = self.chosen();
        let (vram_gb, count) = match (&self.gpu, self.offers(chosen).first()) {
            (Some((_, vram_gb)), _) => (Some(*vram_gb), self.count),
            (None, Some((gpu, _, count))) => (Some(gpu.vram_gb), *count),
            (None, None) => (None, 1),
        };
        let spare_gb = |vram_gb| chosen.spare_gb(vram_gb, count, self.rules) / f64::from(count);
        Setup {
            origin: Some(origin),
            quantization: &chosen.quantization,
            to_apply: self.rules.quantizations.iter().find(|known| {
                known.name == chosen.quantization && self.model.quantization.is_none()
            }),
            attention_heads: self.model.attention_heads,
            context: self.tokens,
            users: self.users,
            gpu_count: count,
            room_gb: vram_gb.map(|vram_gb| (vram_gb, spare_gb(vram_gb))),
        }
    }

    fn report(&self, notes: &[String]) -> Output {
        let chosen = self.chosen();
        let mut parts = vec![
            format!(
                "{:.2} billion parameters; {} of {} tokens. Sizes are in GiB.",
                self.model.weights.parameters / 1e9,
                text::plural(self.users as usize, "user"),
                self.tokens
            ),
            self.size_table(),
        ];
        let unknowns: Vec<String> = self.model.unknowns.iter().map(ToString::to_string).collect();
        parts.extend(listed(notes));
        parts.push(self.conclusion(chosen));
        if !unknowns.is_empty() {
            parts.push(format!("This is only a guess: {}.", unknowns.join("; ")));
        }
        let offer_json = |(gpu, offer, count): (&Gpu, &Offer, u32)| {
            json!({
                "gpu": gpu.name, "count": count, "vram_gb": gpu.vram_gb,
                "usd_per_hour": offer.usd_per_gpu_hour * count, "price_date": offer.date,
            })
        };
        let gpus: Vec<Value> = self.offers(chosen).into_iter().map(offer_json).collect();
        Output::new(json!(chosen), parts.join("\n\n")).with(json!({
            "fits": self.fits(chosen), "gpu": self.gpu.as_ref().map(|(name, _)| name), "gpus": gpus,
            "sizes": self.sizes, "notes": ([&unknowns, notes].concat()),
            "architecture": self.model.architecture, "understood": unknowns.is_empty(),
            "parameters": self.model.weights.parameters as u64, "experts": self.model.experts,
        }))
    }

    fn size_table(&self) -> String {
        let row = |sizing: &Sizing| {
            let cheapest =
                self.offers(sizing).first().map_or("none".into(), |(gpu, offer, count)| {
                    format!("{count} x {}, {}/h", gpu.name, offer.usd_per_gpu_hour * *count)
                });
            let figures =
                [sizing.weights_gb, sizing.kv_cache_gb, sizing.margin_gb, sizing.total_gb]
                    .map(|gb| format!("{gb:.2}"));
            [sizing.quantization.clone()].into_iter().chain(figures).chain([cheapest])
        };
        let header =
            ["quantization", "weights", "KV cache", "margin", "total", "cheapest that fits"];
        table(header, self.sizes.iter().map(row))
    }

    /// Says whether it fits on the named GPU, or else lists the cheapest GPUs that it fits on.
    fn conclusion(&self, chosen: &Sizing) -> String {
        let stored_as = if chosen.quantization == UNQUANTIZED {
            "unquantized".into()
        } else {
            format!("as {}", chosen.quantization)
        };
        if let Some((name, _)) = &self.gpu {
            let verdict = if self.fits(chosen) { "It fits on" } else { "It does not fit on" };
            return format!("{verdict} {} x {name}, {stored_as}.", self.count);
        }
        let rows = self.offers(chosen).into_iter().map(|(gpu, offer, count)| {
            [
                format!("{count} x {}", gpu.name),
                (gpu.vram_gb * count).to_string(),
                (offer.usd_per_gpu_hour * count).to_string(),
            ]
        });
        table([&*format!("fits {stored_as}"), "GB", "per hour"], rows)
    }
}

/// Best quality first. `asked` is the value of --quantization, and a quantization of `None` is the model as it is stored.
fn quantizations_to_try<'a>(
    asked: Option<Option<&'a Quantization>>,
    model: &Model,
    rules: &'a Serving,
) -> Result<Vec<Option<&'a Quantization>>> {
    match (asked, &model.quantization) {
        (Some(asked), Some(stored)) if asked.is_none_or(|asked| asked.name != *stored) => {
            Err(Failure::input(
                format!("the model is already quantized, as {stored}"),
                "name the original model, or leave out --quantization",
            ))
        }
        (_, Some(_)) => Ok(vec![None]),
        (Some(asked), None) => Ok(vec![asked]),
        (None, None) => {
            let quantized = rules.quantizations.iter().filter(|known| known.tried).map(Some);
            Ok([None].into_iter().chain(quantized).collect())
        }
    }
}

/// Looks up a quantization by name. `None` means that the model is not quantized.
fn find_quantization<'a>(name: &str, rules: &'a Serving) -> Result<Option<&'a Quantization>> {
    let found = rules.quantizations.iter().find(|known| known.name.eq_ignore_ascii_case(name));
    if found.is_none() && !name.eq_ignore_ascii_case(UNQUANTIZED) {
        let known = text::join(rules.quantizations.iter().map(|known| &known.name), ", ");
        return Err(Failure::input(
            format!("no quantization is called `{}`", text::excerpt(name)),
            format!("use {UNQUANTIZED}, or one of {known}"),
        ));
    }
    Ok(found)
}

/// The notes as one paragraph, if there are any.
fn listed(notes: &[String]) -> Option<String> {
    (!notes.is_empty()).then(|| text::join(notes.iter().map(|note| format!("Note: {note}.")), "\n"))
}

/// The cheapest offers that fit, each with the fewest GPUs needed.
///
/// vLLM divides the attention heads evenly among the GPUs, so their number must be a multiple of the count.
fn cheapest<'a>(
    sizing: &Sizing,
    model: &Model,
    prices: &'a [(Gpu, Offer)],
    rules: &Serving,
) -> Vec<(&'a Gpu, &'a Offer, u32)> {
    let fewest = |(gpu, offer): &'a (Gpu, Offer)| {
        let most = if gpu.name.contains("MIG") { 1 } else { offer.max_count };
        let is_enough = |count: &u32| {
            *count <= most
                && model.attention_heads.is_multiple_of(u64::from(*count))
                && sizing.spare_gb(gpu.vram_gb, *count, rules) >= 0.0
        };
        Some((gpu, offer, [1, 2, 4, 8].into_iter().find(is_enough)?))
    };
    let rentable = prices.iter().filter(|(gpu, offer)| {
        gpu.capability.is_some() && offer.in_stock && offer.cloud == Cloud::Secure
    });
    let mut fitting: Vec<_> = rentable.filter_map(fewest).collect();
    fitting.sort_by_key(|(_, offer, count)| (offer.usd_per_gpu_hour * *count, *count));
    fitting.truncate(MAX_LISTED);
    fitting
}

/// Without a model, suggests settings from the GPU's memory alone.
async fn by_tier(
    context: &Context,
    args: &Args,
    named: Option<(String, u32)>,
    capability: Option<Version>,
    count: u32,
) -> Result<Output> {
    let rules = &context.catalog.serving;
    let gpu = match named {
        Some(named) => Some(named),
        None => probe::hardware()
            .await
            .unwrap_or_default()
            .devices
            .iter()
            .map(|card| card.model(&context.catalog))
            .min_by_key(|(_, vram_gb)| *vram_gb),
    };
    let vram_gb = gpu.as_ref().map_or(0, |(_, vram_gb)| *vram_gb);
    let tier = tier_of(vram_gb * count, rules)?;
    let quantization = args.quantization.as_ref().unwrap_or(&tier.quantization).to_lowercase();
    let setup = Setup {
        origin: None,
        quantization: &quantization,
        to_apply: rules.quantizations.iter().find(|known| known.name == quantization),
        attention_heads: 0,
        context: args.context.unwrap_or(tier.context),
        users: args.users.0,
        gpu_count: count,
        room_gb: gpu.as_ref().map(|_| (vram_gb, f64::MAX)),
    };
    let notes = notes::on_servers(&setup, None, capability, rules);
    let rows = rules.tiers.iter().map(|tier| {
        [tier.from_gb.to_string(), tier.quantization.clone(), tier.context.to_string()]
    });
    let which = gpu.as_ref().map_or("With no GPU found or named".into(), |(name, vram_gb)| {
        format!("For {name}, with {vram_gb} GB")
    });
    let text = format!(
        "{}\n\n{which}: quantization `{quantization}`, and a context of {} tokens. Name a model to see how much memory it needs.",
        table(["from GB", "quantization", "context"], rows),
        setup.context
    );
    let json = json!({
        "quantization": quantization, "context": setup.context, "weights_gb": null, "kv_cache_gb": null, "fits": null,
        "gpu": gpu.as_ref().map(|(name, _)| name), "tiers": rules.tiers, "notes": notes,
    });
    let text = text::join([text].into_iter().chain(listed(&notes)), "\n\n");
    with_settings(Output::new(json, text), &setup, args)
}

fn tier_of(vram_gb: u32, rules: &Serving) -> Result<&ServingTier> {
    let tiers = rules.tiers.iter().filter(|tier| vram_gb >= tier.from_gb);
    tiers.max_by_key(|tier| tier.from_gb).ok_or_else(|| {
        Failure::input("the catalog has no tier for this GPU", "restore serving.toml")
    })
}

/// Adds the Ollama and vLLM settings to the output, and writes their files if --into was given.
fn with_settings(mut output: Output, setup: &Setup, args: &Args) -> Result<Output> {
    let env = setup.ollama_env();
    let vllm = setup.vllm();
    let vllm_file = vllm
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| format!("{key}: {value}\n"))
        .collect();
    let files = [
        ("ollama-config.yaml", setup.ollama_config()),
        ("ollama.env", script(&env)),
        ("Modelfile", setup.modelfile()),
        ("vllm.yaml", vllm_file),
    ];
    match &args.into {
        Some(folder) => output.text += &format!("\n\n{}", write_files(Some(folder), &files)?),
        None => output.closing = Some("--into DIR writes the settings for Ollama and vLLM.".into()),
    }
    Ok(output
        .with(json!({ "ollama": { "env": env, "modelfile": setup.modelfile() }, "vllm": vllm })))
}
