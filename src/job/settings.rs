//! What a user can say about a job. One definition serves the flags and the job file.

use std::collections::BTreeMap;

use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde::de::{self, Deserializer};

use crate::compare::Rule;
use crate::cuda::Version;
use crate::provider::Site;
use crate::resolve::Pick;
use crate::util::typed::{Count, Gigabytes, Money, Span, Word, typed};

typed! {
    Ports((u16, u16)) = |text: &str| {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        let ports = local.trim().parse().ok().zip(remote.trim().parse().ok().filter(|port| *port > 0));
        ports.ok_or(format!("`{text}` is not a port; write it like 8000, or LOCAL:POD"))
    };
    PythonVersion(Version) = |text: &str| {
        let version = text.trim().parse().ok().filter(|version: &Version| version.major == 3 && version.minor >= 7);
        version.ok_or(format!("`{text}` is not a Python version from 3.7 on; write it like 3.11, and in a job file in quotes"))
    };
    Where(Site) = str::parse::<Site>;
    Clouds(CloudChoice) = |text: &str| CloudChoice::from_str(text.trim(), true).map_err(|_| format!("`{text}` is not secure, community or any"));
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum CloudChoice {
    Secure,
    Community,
    Any,
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let word = |value: toml::Value| {
        Word::deserialize(value)
            .map(|word| word.0)
            .map_err(|error| de::Error::custom(error.message()))
    };
    match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(items) => items.into_iter().map(word).collect(),
        one => Ok(vec![word(one)?]),
    }
}

fn pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, String)>, D::Error> {
    Ok(BTreeMap::<String, Word>::deserialize(deserializer)?
        .into_iter()
        .map(|(name, value)| (name, value.0))
        .collect())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or_else(|| "write it as NAME=VALUE".to_owned())
}

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The job, run by `sh -c` in the folder that holds the uploads
    #[arg(long, value_name = "TEXT", help_heading = "Job")]
    pub command: Option<String>,
    /// A short trial that must exit 0 before the job starts
    #[arg(long, visible_alias = "smoke", value_name = "TEXT", help_heading = "Job")]
    #[serde(alias = "smoke")]
    pub trial: Option<String>,
    /// A name to find the run by
    #[arg(long, help_heading = "Job")]
    pub name: Option<String>,
    /// Also inspect this. A file is uploaded too; a wheel or folder is only judged
    #[arg(long, value_name = "PATH", help_heading = "Job")]
    #[serde(deserialize_with = "one_or_many")]
    pub binary: Vec<String>,
    /// Set a variable for the job
    #[arg(long, value_name = "K=V", value_parser = pair, help_heading = "Job")]
    #[serde(deserialize_with = "pairs")]
    pub env: Vec<(String, String)>,
    /// Hand this local variable to the job, and mask it in the log
    #[arg(long = "secret", value_name = "NAME", help_heading = "Job")]
    #[serde(alias = "secret", deserialize_with = "one_or_many")]
    pub secrets: Vec<String>,
    /// Fill in {K} in the commands, variables and outputs
    #[arg(long = "param", value_name = "K=V", value_parser = pair, help_heading = "Job")]
    #[serde(deserialize_with = "pairs")]
    pub params: Vec<(String, String)>,

    /// A kind of work from `matrix`, whose needs and scaling the plan then uses
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    pub workload: Option<String>,
    /// The tuning profile of the job's gpu_config.json [default: GPU_PROFILE]
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    pub profile: Option<String>,
    /// Offer this HTTP port of the job on localhost; the idle limit is then 30m by default
    #[arg(long, value_name = "[LOCAL:]PORT", help_heading = "Job")]
    pub port: Option<Ports>,

    /// requirements.txt, pyproject.toml, uv.lock or environment.yml: checked before renting, and installed on the pod
    #[arg(long, value_name = "FILE", help_heading = "Environment")]
    pub requirements: Option<String>,
    /// A Python package to install, such as tiktoken or 'numpy<2'
    #[arg(long = "package", value_name = "SPEC", help_heading = "Environment")]
    #[serde(deserialize_with = "one_or_many")]
    pub packages: Vec<String>,
    /// [default: the project's .python-version or requires-python, else the image's]
    #[arg(long, value_name = "X.Y", help_heading = "Environment")]
    pub python: Option<PythonVersion>,
    /// A system package to install with apt-get
    #[arg(long, value_name = "NAME", help_heading = "Environment")]
    #[serde(deserialize_with = "one_or_many")]
    pub apt: Vec<String>,
    /// A shell script to run on the pod before the job, such as a build; it stops at its first error
    #[arg(long, value_name = "TEXT", help_heading = "Environment")]
    pub setup: Option<String>,

    /// Send a file, folder or glob; a folder obeys .gitignore
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    #[serde(deserialize_with = "one_or_many")]
    pub upload: Vec<String>,
    /// Bring back a file, folder or glob, however the job ends
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    #[serde(deserialize_with = "one_or_many")]
    pub output: Vec<String>,
    /// An output that is also saved while the job runs; after a lost host the job starts again with it in place
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    #[serde(deserialize_with = "one_or_many")]
    pub checkpoint: Vec<String>,
    /// How often checkpoints are saved [default: 5m]
    #[arg(long, value_name = "DURATION", help_heading = "Files")]
    pub checkpoint_every: Option<Span>,
    /// Where outputs land [default: gpudeploy-runs/RUN]
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    pub into: Option<String>,
    /// Mount a network volume, by default at /runpod-volume; results are saved on it
    #[arg(long, value_name = "ID[:PATH]", help_heading = "Files")]
    pub volume: Option<String>,
    /// Save results in this bucket, with the usual AWS_* credentials
    #[arg(long, value_name = "s3://BUCKET/PREFIX", help_heading = "Files")]
    pub store: Option<String>,

    #[command(flatten)]
    pub gpu: GpuSettings,
    /// secure, community or any [default: secure]
    #[arg(long, value_name = "WHICH", help_heading = "Pod")]
    pub cloud: Option<Clouds>,
    /// Rent only in this data centre
    #[arg(long, value_name = "ID", help_heading = "Pod")]
    pub data_center: Option<String>,
    /// The container image [default: one that has the program's libraries]
    #[arg(long, value_name = "REF", help_heading = "Pod")]
    pub image: Option<String>,
    /// For a private image: the name or id of a registry login stored in Runpod
    #[arg(long, value_name = "NAME", help_heading = "Pod")]
    pub registry_auth: Option<String>,
    /// The pod's disk [default: 40, or more for large uploads]
    #[arg(long, value_name = "GB", help_heading = "Pod")]
    pub disk: Option<Gigabytes>,
    /// How long a pod may take to start [default: 15m]
    #[arg(long, value_name = "DURATION", help_heading = "Pod")]
    pub boot_timeout: Option<Span>,
    /// How many pods to try [default: 3]
    #[arg(long, value_name = "N", help_heading = "Pod")]
    pub attempts: Option<Count>,
    /// Wait for stock, for 1h unless a time is given; in Slurm's queue, 24h by default
    #[arg(long, value_name = "DURATION", num_args = 0..=1, default_missing_value = "1h", help_heading = "Pod")]
    pub wait: Option<Span>,

    /// runpod, local, ssh://HOST or slurm [default: runpod]
    #[arg(long, value_name = "WHERE", help_heading = "Your own machines")]
    pub on: Option<Where>,
    /// Run without a GPU, and skip the GPU stages
    #[arg(long, help_heading = "Your own machines")]
    pub force_cpu: bool,
    /// What you reckon an hour of the job costs there [default: nothing]
    #[arg(long, value_name = "USD", help_heading = "Your own machines")]
    pub price: Option<Money>,
    /// Start the job on each of so many of Slurm's nodes [default: 1]
    #[arg(long, value_name = "N", help_heading = "Your own machines")]
    pub nodes: Option<Count>,
    /// [default: any that has the GPUs]
    #[arg(long, value_name = "NAME", help_heading = "Your own machines")]
    pub partition: Option<String>,
    /// One more option for sbatch, as in --sbatch=--cpus-per-task=8
    #[arg(
        long,
        value_name = "OPTION",
        allow_hyphen_values = true,
        help_heading = "Your own machines"
    )]
    #[serde(deserialize_with = "one_or_many")]
    pub sbatch: Vec<String>,

    #[command(flatten)]
    pub budget: BudgetSettings,
    /// Keep the pod this long after a failure, for --reuse
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub keep_on_failure: Option<Span>,

    #[arg(skip)]
    pub metrics: BTreeMap<String, Rule>,
    /// Rent only a GPU that the job has passed `validate` on, or has run on before.
    #[arg(skip)]
    pub require_validation: bool,
}

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { type = \"L40S\", count = 1 }")]
pub struct GpuSettings {
    /// Repeatable, or a comma list [default: the cheapest that the program runs on]
    #[arg(long = "gpu-type", value_name = "NAME", help_heading = "Pod")]
    #[serde(rename = "type", deserialize_with = "one_or_many")]
    pub types: Vec<String>,
    /// [default: 1]
    #[arg(long = "gpu-count", value_name = "N", help_heading = "Pod")]
    pub count: Option<Count>,
    /// [default: 16, unless a GPU or a workload is named]
    #[arg(long, value_name = "GB", help_heading = "Pod")]
    pub min_vram: Option<Gigabytes>,
    /// Per hour, for all the pod's GPUs
    #[arg(long, value_name = "USD", help_heading = "Pod")]
    pub max_price: Option<Money>,
    /// Order GPUs by what `validate` measured, or by price alone [default: cost]
    #[arg(long, value_enum, help_heading = "Pod")]
    pub pick: Option<Pick>,
}

#[derive(Args, Clone, Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { max_cost = 12, max_time = \"8h\" }"
)]
pub struct BudgetSettings {
    /// For the whole run, failed pods and disk included
    #[arg(long, value_name = "USD", help_heading = "Budget")]
    pub max_cost: Option<Money>,
    /// From the first create [default with neither cap: 12h, or 10m with no command]
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub max_time: Option<Span>,
    /// Kept before a cap for a checkpoint and for saving, up to a quarter of the cap [default: 4m]
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub save_time: Option<Span>,
    /// End a job whose GPUs do nothing for this long
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub idle_limit: Option<Span>,
    /// How long a finished pod with no volume or store waits for this machine [default: 1h]
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub linger: Option<Span>,
}

impl Settings {
    pub fn site(&self) -> Site {
        self.on.clone().map(|on| on.0).unwrap_or_default()
    }

    /// These settings, with `file` for whatever they leave unsaid. A list replaces the file's; variables and secrets add to it.
    pub fn over(self, file: Self) -> Self {
        let list = |own: Vec<String>, other| if own.is_empty() { other } else { own };
        Self {
            command: self.command.or(file.command),
            trial: self.trial.or(file.trial),
            name: self.name.or(file.name),
            workload: self.workload.or(file.workload),
            profile: self.profile.or(file.profile),
            port: self.port.or(file.port),
            requirements: self.requirements.or(file.requirements),
            packages: list(self.packages, file.packages),
            python: self.python.or(file.python),
            apt: list(self.apt, file.apt),
            setup: self.setup.or(file.setup),
            binary: list(self.binary, file.binary),
            env: [file.env, self.env].concat(),
            secrets: [file.secrets, self.secrets].concat(),
            params: [file.params, self.params].concat(),
            upload: list(self.upload, file.upload),
            output: list(self.output, file.output),
            checkpoint: list(self.checkpoint, file.checkpoint),
            checkpoint_every: self.checkpoint_every.or(file.checkpoint_every),
            into: self.into.or(file.into),
            volume: self.volume.or(file.volume),
            store: self.store.or(file.store),
            gpu: GpuSettings {
                types: list(self.gpu.types, file.gpu.types),
                count: self.gpu.count.or(file.gpu.count),
                min_vram: self.gpu.min_vram.or(file.gpu.min_vram),
                max_price: self.gpu.max_price.or(file.gpu.max_price),
                pick: self.gpu.pick.or(file.gpu.pick),
            },
            cloud: self.cloud.or(file.cloud),
            data_center: self.data_center.or(file.data_center),
            image: self.image.or(file.image),
            registry_auth: self.registry_auth.or(file.registry_auth),
            disk: self.disk.or(file.disk),
            boot_timeout: self.boot_timeout.or(file.boot_timeout),
            attempts: self.attempts.or(file.attempts),
            wait: self.wait.or(file.wait),
            on: self.on.or(file.on),
            force_cpu: self.force_cpu || file.force_cpu,
            price: self.price.or(file.price),
            nodes: self.nodes.or(file.nodes),
            partition: self.partition.or(file.partition),
            sbatch: [file.sbatch, self.sbatch].concat(),
            budget: BudgetSettings {
                max_cost: self.budget.max_cost.or(file.budget.max_cost),
                max_time: self.budget.max_time.or(file.budget.max_time),
                save_time: self.budget.save_time.or(file.budget.save_time),
                idle_limit: self.budget.idle_limit.or(file.budget.idle_limit),
                linger: self.budget.linger.or(file.budget.linger),
            },
            keep_on_failure: self.keep_on_failure.or(file.keep_on_failure),
            metrics: file.metrics,
            require_validation: file.require_validation,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;

    #[test]
    fn the_schema_has_exactly_the_keys_that_are_read_and_accepts_the_examples() {
        let schema: Value =
            serde_json::from_str(include_str!("../../docs/job.schema.json")).unwrap();
        for (table, place) in [
            ("", ""),
            ("[gpu]", "/properties/gpu"),
            ("[budget]", "/properties/budget"),
            ("[metrics.loss]", "/properties/metrics/additionalProperties"),
        ] {
            // The refusal of a key lists those that are known.
            let error = toml::from_str::<Settings>(&format!("{table}\nunknown = 1")).unwrap_err();
            let read: BTreeSet<&str> = error.message().split('`').skip(3).step_by(2).collect();
            assert_eq!(
                read,
                schema.pointer(place).unwrap()["properties"]
                    .as_object()
                    .unwrap()
                    .keys()
                    .map(String::as_str)
                    .collect()
            );
        }
        let manual = include_str!("../../docs/jobs.md")
            .split("```toml")
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap();
        let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap();
        for job in examples
            .map(|example| {
                std::fs::read_to_string(example.unwrap().path().join("gpudeploy.toml")).unwrap()
            })
            .chain([manual.into()])
        {
            toml::from_str::<Settings>(&job).unwrap();
            jsonschema::validate(&schema, &toml::from_str(&job).unwrap()).unwrap();
        }
    }
}
