//! Generates docs/job.schema.json from [`Settings`]. To rewrite that file, run these tests with `GPUDEPLOY_UPDATE=1`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::settings::{Clouds, HealthLevel, Ports, PythonVersion, Settings, Where};
use crate::compare::Rule;
use crate::resolve::Pick;
use crate::util::typed::{Count, Gigabytes, Money, Span, Word};

/// Each `#[serde(alias)]` of [`Settings`], with the key that it stands for. schemars does not list aliases.
const ALIASES: [(&str, &str); 2] = [("smoke", "trial"), ("secret", "secrets")];

/// Stands for a setting that holds one value or a list of values.
pub struct OneOrMany;

/// Gives a schema to types that have their own parser, or that are defined in another module.
macro_rules! schemas {
    ($($name:ty => $schema:expr;)*) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                Schema::try_from($schema).unwrap()
            }
        }
    )*};
}

schemas! {
    Word => scalar();
    OneOrMany => json!({ "type": ["string", "number", "boolean", "array"], "items": scalar() });
    Money => amount();
    Count => amount();
    Gigabytes => amount();
    Ports => amount();
    Span => json!({ "type": ["string", "number"], "examples": ["90s", "10m", "2h30m"] });
    PythonVersion => json!({ "type": ["string", "number"], "examples": ["3.11"] });
    Where => json!({ "type": "string" });
    // It is not an `enum`, because upper case is accepted too.
    Clouds => json!({ "type": "string", "examples": ["secure", "community", "any"] });
    HealthLevel => json!({ "type": "string", "examples": ["quick", "deep"] });
    Pick => json!({ "type": "string", "enum": Pick::value_variants() });
    Rule => metric_rule();
}

fn scalar() -> Value {
    json!({ "type": ["string", "number", "boolean"] })
}

/// A number, or a string such as `"$5"` or `"24GB"`.
fn amount() -> Value {
    json!({ "type": ["number", "string"], "minimum": 0 })
}

fn metric_rule() -> Value {
    let mut within = amount();
    within["description"] = json!("How much worse the metric may be, such as 5%");
    json!({
        "type": "object",
        "additionalProperties": false,
        "properties": {
            "better": { "description": "Which values are better: lower or higher, or same for a limit on both sides", "type": "string" },
            "within": within,
            "pattern": { "description": "A regular expression whose first group is the number", "type": "string" },
            "file": { "description": "An output to read the metric from, in place of the log: a file, or a folder of TensorBoard event files", "type": "string" },
            "take": { "description": "Which of the reported values to use", "enum": ["last", "best", "mean"] },
        },
    })
}

/// TOML has no null. The generated defaults are Rust's empty values, and not the defaults that a run uses.
fn remove_nulls_and_defaults(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.remove("default");
    if let Some(Value::Array(values)) = keywords.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(types)) = keywords.get_mut("type") {
        types.retain(|name| *name != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            keywords.insert("type".into(), only);
        }
    }
    if let Some(Value::Object(properties)) = keywords.get_mut("properties") {
        properties.values_mut().for_each(remove_nulls_and_defaults);
    }
}

fn generate() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<Settings>().to_value();
    remove_nulls_and_defaults(&mut schema);
    schema["title"] = json!("A gpudeploy job");
    for (alias, key) in ALIASES {
        let mut property = schema["properties"][key].clone();
        property["description"] = json!(format!("Another name for `{key}`"));
        schema["properties"][alias] = property;
    }
    schema
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Whether gpudeploy reads this job file, and whether the schema accepts it.
fn is_read_and_is_valid(job: &str, schema: &Value) -> (bool, bool) {
    let as_json: Value = toml::from_str(job).unwrap();
    (toml::from_str::<Settings>(job).is_ok(), jsonschema::is_valid(schema, &as_json))
}

#[test]
fn the_committed_schema_is_up_to_date() {
    let path = in_repository("docs/job.schema.json");
    let schema = generate();
    if std::env::var("GPUDEPLOY_UPDATE").is_ok_and(|value| value == "1") {
        // `Schema` writes its keywords in the usual order.
        let text = serde_json::to_string_pretty(&Schema::try_from(schema.clone()).unwrap());
        std::fs::write(&path, text.unwrap() + "\n").unwrap();
    }
    let committed: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(
        committed == schema,
        "docs/job.schema.json is out of date; run `GPUDEPLOY_UPDATE=1 cargo test --lib job::schema`"
    );
}

#[test]
fn the_schema_has_exactly_the_keys_that_are_read() {
    let schema = generate();
    for (table, pointer) in [
        ("", ""),
        ("[gpu]", "/properties/gpu"),
        ("[budget]", "/properties/budget"),
        ("[metrics.loss]", "/properties/metrics/additionalProperties"),
    ] {
        // The error for an unknown key lists the known keys.
        let error = toml::from_str::<Settings>(&format!("{table}\nunknown = 1")).unwrap_err();
        let read: BTreeSet<&str> = error.message().split('`').skip(3).step_by(2).collect();
        let properties = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap();
        assert_eq!(read, properties.keys().map(String::as_str).collect(), "{table}");
    }
}

#[test]
fn the_schema_accepts_the_examples_and_the_manuals_job() {
    let schema = generate();
    let manual = std::fs::read_to_string(in_repository("docs/jobs.md")).unwrap();
    let in_manual = manual.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let mut jobs = vec![in_manual.to_owned()];
    for example in std::fs::read_dir(in_repository("examples")).unwrap() {
        jobs.push(std::fs::read_to_string(example.unwrap().path().join("gpudeploy.toml")).unwrap());
    }
    for job in jobs {
        assert_eq!(is_read_and_is_valid(&job, &schema), (true, true), "{job}");
    }
}

#[test]
fn the_schema_and_the_reader_agree_on_each_way_to_write_a_value() {
    let schema = generate();
    let cases = [
        ("", true),
        ("smoke = 'true'\nsecret = 'TOKEN'", true),
        ("trial = 'true'\nsecrets = ['A', 'B']", true),
        ("upload = 2024\noutput = ['a', 1, true]", true),
        ("env = { A = 1, B = 'b', C = true }\nparams = { rate = 0.1 }", true),
        ("python = 3.11\nport = 8000\ndisk = 50", true),
        ("python = '3.10'\nport = '80:8000'\ndisk = '50GB'", true),
        ("cloud = 'Secure'\nforce_cpu = false\nrequire_validation = true", true),
        ("gpu = { type = 4090, count = '2', pick = 'speed' }", true),
        ("budget = { max_cost = '$5', max_time = '2h' }", true),
        ("metrics.loss = { better = 'lower', within = 5, take = 'best' }", true),
        ("unknown = 1", false),
        ("gpu = { unknown = 1 }", false),
        ("budget = { unknown = 1 }", false),
        ("metrics.loss = { unknown = 1 }", false),
        ("command = ['a']", false),
        ("upload = [['a']]", false),
        ("env = ['A=1']", false),
        ("gpu = { pick = 'best' }", false),
    ];
    for (job, is_accepted) in cases {
        assert_eq!(is_read_and_is_valid(job, &schema), (is_accepted, is_accepted), "{job}");
    }
}
