//! What the name of a metric says: which way is better, and whether it is worth comparing unasked.

use super::metric::Better;

const RATE_WORDS: &str = "throughput mfu fps";
const TIME_WORDS: &str = "latency time second elapsed duration";
const LOWER_WORDS: &str = "loss error err perplexity ppl mse rmse mae mape smape wer cer nll bpb \
    bpc fid lpips crossentropy";
const HIGHER_WORDS: &str = "acc accuracy accuracies f1 map ap ar auc auroc auprc reward rew return precision \
    prec recall iou miou macc aacc dice bleu chrf rouge rougel rougelsum meteor psnr ssim r2 mcc matthews \
    pearson spearman spearmanr ndcg mrr exact success";
/// Words that are a score even before a whole number. `precision: 32` and `error 404` are not scores.
const CERTAIN_WORDS: &str = "loss perplexity ppl acc accuracy f1 reward rew";
/// Words that leave a score the score of the whole model. `value_loss` is only a part of one.
const MODIFIERS: &str = "train training lm total mean avg average final running epoch metric metrics \
    top macro micro weighted balanced score value rate match correlation roc b m bbox segm coco ema \
    token sparse categorical binary k ep episode episodic rollout charts coefficient";
/// Words that make a score's name mean something else: a setting, a spread or a record.
const NOT_SCORES: &str = "best target min max std stderr var scale weight coef threshold lr count num step \
    interval every size chosen rejected code smoothing";
/// Words for amounts of work and memory, which say nothing of a model's quality.
const AMOUNTS: &str = "len length token sample batch iter it episode epoch mem memory flo seed";
const COUNTERS: &str = "step steps globalstep iter iters iteration iterations epoch epochs batch \
    trainepoch totaltimesteps timesteps vnum rank pid line seed eta";
/// Words that make a different metric when they come before a name, as in `val loss`.
const QUALIFIERS: &str = "best target avg average mean min max total lm aux";
/// What logs call the time of a whole run. A plain `time` is usually one step's.
const DURATIONS: &str = "seconds runtime duration elapsed elapsedtime timeelapsed walltime wallclock \
    wallclocktime totaltime timetaken traintime trainingtime executiontime";

/// The keys and columns that hold a metric's name, where another one called `value` holds its value.
pub const NAME_KEYS: &str = "name tag metric key";

/// How the text after a number is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Score,
    Time,
    Rate,
    Counter,
    Other,
}

pub fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

/// What all spellings of a name share, so that `Val Loss`, `val_loss` and `val/loss` are one metric.
pub fn id(name: &str) -> String {
    let name = plain_thresholds(name);
    name.chars().filter(|c| !" _-/.@()".contains(*c)).flat_map(char::to_lowercase).collect()
}

/// Writes `mAP@0.5:0.95` as `mAP50-95`. Its colon would otherwise start a value.
pub fn plain_thresholds(text: &str) -> std::borrow::Cow<'_, str> {
    if !text.contains("P@") && !text.contains("p@") {
        return text.into();
    }
    let spellings = [
        ("@0.50:0.95", "50-95"),
        ("@0.5:0.95", "50-95"),
        ("@.5:.95", "50-95"),
        ("@0.50", "50"),
        ("@0.5", "50"),
        ("@.5", "50"),
    ];
    spellings.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to)).into()
}

/// The words of a name in lower case. `valLoss` has two, and `mIoU` one.
pub fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut small_letters = 0;
    for c in name.chars() {
        if c.is_uppercase() && small_letters > 1 {
            spaced.push(' ');
        }
        small_letters = if c.is_lowercase() { small_letters + 1 } else { 0 };
        spaced.extend(c.to_lowercase());
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !word.is_empty()).flat_map(unjoined).map(String::from).collect()
}

/// Splits a name that is written with nothing between its words, such as `valacc`.
fn unjoined(word: &str) -> Vec<&str> {
    if word == "eprewmean" {
        return vec!["ep", "rew", "mean"];
    }
    let split = ["val", "valid", "test", "eval", "train"].into_iter().find_map(|stage| {
        let score = word.strip_prefix(stage)?;
        is_form_of(CERTAIN_WORDS, score).then(|| vec![stage, score])
    });
    split.unwrap_or_else(|| vec![word])
}

/// Whether the list has the word, with or without a number or a plural's `s` after it.
fn is_form_of(list: &str, word: &str) -> bool {
    let stem = word.trim_end_matches(|c: char| c.is_ascii_digit());
    [word, stem, stem.strip_suffix('s').unwrap_or(stem)].iter().any(|form| is_listed(list, form))
}

fn has_any(list: &str, words: &[String]) -> bool {
    words.iter().any(|word| is_form_of(list, word))
}

/// Guesses from a name which direction is better, and whether it measures speed.
pub fn implied_by(name: &str) -> (Option<Better>, bool) {
    let words = words(name);
    // A longer word may be joined to another, as in `valloss` and `runtime`.
    let has = |list: &str| {
        let mut long = list.split(' ').filter(|known| known.len() > 3);
        has_any(list, &words) || long.any(|known| words.iter().any(|word| word.ends_with(known)))
    };
    let spaced = name.to_lowercase().replace([' ', '-', '(', ')'], "_").replace('/', "_per_") + "_";
    let is_rate = has(RATE_WORDS)
        || ["s", "sec", "second"].iter().any(|unit| spaced.contains(&format!("_per_{unit}_")));
    let is_time = has(TIME_WORDS)
        || spaced.starts_with("ms_per_")
        || spaced.contains("_ms_per_")
        || spaced.trim_end_matches('_').ends_with("_ms");
    let is_top_k = || ["top1", "top5"].iter().any(|top| id(name).ends_with(top));
    match (has(LOWER_WORDS), has(HIGHER_WORDS), is_time) {
        _ if has("loss") => (Some(Better::Lower), false),
        (false, false, _) if is_rate => (Some(Better::Higher), true),
        (false, false, true) => (Some(Better::Lower), true),
        (true, false, _) => (Some(Better::Lower), false),
        (false, true, false) => (Some(Better::Higher), false),
        (false, false, false) if is_top_k() || is_coco_list(name) => (Some(Better::Higher), false),
        _ => (None, false),
    }
}

/// Whether it names the twelve values of pycocotools, as DETR logs them. The first is the AP.
pub fn is_coco_list(name: &str) -> bool {
    name.contains("coco_eval_")
}

pub fn kind(name: &str) -> Kind {
    match implied_by(name) {
        _ if is_listed(COUNTERS, &id(&core(name))) => Kind::Counter,
        (Some(Better::Lower), true) => Kind::Time,
        (Some(_), true) => Kind::Rate,
        (Some(_), false) => Kind::Score,
        (None, _) if is_duration(name) => Kind::Time,
        (None, _) => Kind::Other,
    }
}

/// The held-out data that a word names, in its short form.
pub fn held_out_stage(word: &str) -> Option<&'static str> {
    let stages = [
        ("val", "val valid validation validating validate dev holdout heldout"),
        ("test", "test testing"),
        ("eval", "eval evaluation evaluating"),
    ];
    stages.into_iter().find(|(_, forms)| is_listed(forms, word)).map(|(stage, _)| stage)
}

pub fn is_training(word: &str) -> bool {
    is_listed("train training", word)
}

pub fn is_held_out(name: &str) -> bool {
    words(name).iter().any(|word| held_out_stage(word).is_some())
}

pub fn is_qualifier(word: &str) -> bool {
    is_training(word)
        || held_out_stage(word).is_some()
        || is_listed(QUALIFIERS, word)
        || is_listed("top1 top5 top-1 top-5", word)
}

/// The name without its section and its bracket: `mAP50` of `metrics/mAP50(B)`.
pub fn core(name: &str) -> String {
    let name = name.split_once('(').filter(|_| name.ends_with(')')).map_or(name, |(name, _)| name);
    match name.rsplit_once('/') {
        Some((section, last)) if last.len() > 1 && !is_held_out(section) => {
            let is_suffix = is_qualifier(last) || is_listed("sec second step iter it epoch", last);
            if is_suffix { name } else { last }
        }
        _ => name,
    }
    .trim()
    .into()
}

/// The name under which a column of Ultralytics' console table is kept, from its header or from its CSV file.
pub fn column_of(name: &str) -> Option<String> {
    match name {
        "P" | "Box(P" | "Box(P)" => Some("precision".into()),
        "R" => Some("recall".into()),
        _ => Some(name.strip_prefix("metrics/")?.strip_suffix("(B)")?.into()),
    }
}

/// Whether it names the time of a whole run.
pub fn is_duration(name: &str) -> bool {
    let words = words(&core(name));
    let is_it = |words: &[String]| is_listed(DURATIONS, &words.concat());
    let without_unit = match &words[..] {
        [rest @ .., unit] if super::quantity::seconds_in(unit).is_some() => rest,
        all => all,
    };
    [&words[..], without_unit].into_iter().any(|words| match words {
        [first, rest @ ..] if is_training(first) || first == "total" => is_it(words) || is_it(rest),
        _ => is_it(words),
    })
}

/// Whether a duration's name says that it is of all the work. A plain `elapsed` may be of one part.
pub fn is_whole_duration(name: &str) -> bool {
    words(name).iter().any(|word| is_training(word) || is_listed("total wall", word))
}

/// Whether the metric is compared when the user names none. `is_measured` says that it is no mere whole number.
pub fn is_usual(name: &str, stage: &str, is_measured: bool) -> bool {
    let words = words(name);
    let is_plain = |word: &String| {
        [LOWER_WORDS, HIGHER_WORDS, MODIFIERS].iter().any(|list| is_form_of(list, word))
            || word.bytes().all(|byte| byte.is_ascii_digit())
    };
    // A `loss value` is the loss, but a `value loss` is one part of it.
    let is_part = words.windows(2).any(|pair| pair == ["value", "loss"]);
    let is_certain = has_any(CERTAIN_WORDS, &words)
        || !name.contains(' ') && (is_held_out(name) || id(name).ends_with("successrate"));
    kind(name) == Kind::Score
        && !has_any(NOT_SCORES, &words)
        && (is_measured || is_certain)
        && (is_held_out(name) || is_held_out(stage) || !is_part && words.iter().all(is_plain))
}

/// Whether it may be a score on held-out data, although its name gives no direction.
pub fn is_unknown_score(name: &str) -> bool {
    let words = words(name);
    kind(name) == Kind::Other
        && words.len() > 1
        && is_held_out(name)
        && !has_any(NOT_SCORES, &words)
        && !has_any(AMOUNTS, &words)
}
