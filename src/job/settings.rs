//! The settings of a job. One definition gives the flags, the job file's keys and the job file's schema.

use std::collections::BTreeMap;

use clap::{Args, ValueEnum};
use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize, Serializer};

use crate::checks::gate::Level;
use crate::compare::Rule;
use crate::cuda::Version;
use crate::provider::{Site, Sites};
use crate::resolve::Pick;
use crate::util::typed::{Count, Gigabytes, Money, Span, Word, typed, written_as};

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
    HealthLevel(Level) = |text: &str| Level::from_str(text.trim(), true).map_err(|_| format!("`{text}` is not quick or deep"));
    Where(Sites) = str::parse::<Sites>;
    Clouds(CloudChoice) = |text: &str| CloudChoice::from_str(text.trim(), true).map_err(|_| format!("`{text}` is not secure, community or any"));
}

written_as! {
    Ports = |ports| format!("{}:{}", ports.local(), ports.on_pod());
    PythonVersion = |version| version.0.to_string();
    HealthLevel = |level| format!("{:?}", level.0);
    Where = |site| site.0.to_string();
    Clouds = |clouds| format!("{:?}", clouds.0);
}

impl Ports {
    /// The port on this machine.
    pub fn local(&self) -> u16 {
        self.0.0
    }

    /// The port that the job listens on.
    pub fn on_pod(&self) -> u16 {
        self.0.1
    }
}

/// The value of `--cloud`: which of the provider's clouds a pod may be rented in.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum CloudChoice {
    Secure,
    Community,
    Any,
}

/// Reads a list, or a single value as a list of one.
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

/// Reads a table as pairs of a name and a value.
fn pairs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, String)>, D::Error> {
    Ok(BTreeMap::<String, Word>::deserialize(deserializer)?
        .into_iter()
        .map(|(name, value)| (name, value.0))
        .collect())
}

fn inputs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, String)>, D::Error> {
    let expected = r#"`inputs` is a table, as in inputs = { data = "s3://BUCKET/KEY" }. For files of this machine, did you mean `upload`?"#;
    pairs(deserializer).map_err(|_| serde::de::Error::custom(expected))
}

fn as_table<S: Serializer>(pairs: &[(String, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().cloned().collect::<BTreeMap<_, _>>())
}

/// Parses a flag's `NAME=VALUE`.
pub fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or_else(|| "write it as NAME=VALUE".to_owned())
}

/// The settings of a job, from flags or from a job file.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The command to run. `sh -c` runs it in the folder that holds the uploads
    #[arg(long, value_name = "TEXT", help_heading = "Job")]
    pub command: Option<String>,
    /// A short command that must exit 0 before the job starts
    #[arg(long, visible_alias = "smoke", value_name = "TEXT", help_heading = "Job")]
    #[serde(alias = "smoke")]
    pub trial: Option<String>,
    /// A name for the run, which other commands accept in place of its id
    #[arg(long, help_heading = "Job")]
    pub name: Option<String>,
    /// Another program or library whose GPU code must run on the pod. A file is also uploaded; a wheel or folder is only inspected
    #[arg(long, value_name = "PATH", help_heading = "Job")]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub binary: Vec<String>,
    /// Set an environment variable for the job
    #[arg(long, value_name = "K=V", value_parser = pair, help_heading = "Job")]
    #[serde(deserialize_with = "pairs", serialize_with = "as_table")]
    #[cfg_attr(test, schemars(with = "BTreeMap<String, Word>"))]
    pub env: Vec<(String, String)>,
    /// Pass this local environment variable to the job, and mask its value in the log
    #[arg(long = "secret", value_name = "NAME", help_heading = "Job")]
    #[serde(alias = "secret", deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub secrets: Vec<String>,
    /// Replace {K} with V in the commands, variables and paths
    #[arg(long = "param", value_name = "K=V", value_parser = pair, help_heading = "Job")]
    #[serde(deserialize_with = "pairs", serialize_with = "as_table")]
    #[cfg_attr(test, schemars(with = "BTreeMap<String, Word>"))]
    pub params: Vec<(String, String)>,

    /// Send one JSON POST to this URL as soon as the job has ended. $NAME takes the URL from that variable
    #[arg(long, value_name = "URL", help_heading = "Job")]
    pub notify: Option<String>,

    /// A kind of work that `matrix` lists. The plan then uses its needs and its speed on each GPU
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    pub workload: Option<String>,
    /// The tuning profile for the job's gpu_config.json [default: the variable GPU_PROFILE]
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    pub profile: Option<String>,
    /// Forward this HTTP port of the job to localhost. The idle limit is then 30m by default
    #[arg(long, value_name = "[LOCAL:]PORT", help_heading = "Job")]
    pub port: Option<Ports>,

    /// requirements.txt, pyproject.toml, uv.lock or environment.yml: checked before renting, and installed on the pod
    #[arg(long, value_name = "FILE", help_heading = "Environment")]
    pub requirements: Option<String>,
    /// A Python package to install, such as tiktoken or 'numpy<2'
    #[arg(long = "package", value_name = "SPEC", help_heading = "Environment")]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub packages: Vec<String>,
    /// The Python version, such as 3.11 [default: the project's .python-version or requires-python, else the image's]
    #[arg(long, value_name = "X.Y", help_heading = "Environment")]
    pub python: Option<PythonVersion>,
    /// A system package to install with apt-get
    #[arg(long, value_name = "NAME", help_heading = "Environment")]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub apt: Vec<String>,
    /// A shell script to run on the pod before the job, such as a build; it stops at its first error
    #[arg(long, value_name = "TEXT", help_heading = "Environment")]
    pub setup: Option<String>,

    /// Upload a file, folder or glob. In a folder, files that .gitignore matches are left out
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub upload: Vec<String>,
    /// Have the pod fetch s3://BUCKET/KEY, hf://OWNER/MODEL[@REV], hf://datasets/OWNER/NAME[@REV] or https://… to PATH
    #[arg(long = "input", value_name = "PATH=URL", help_heading = "Files", value_parser = |text: &str| Ok::<_, String>(pair(text).unwrap_or_default()))]
    #[serde(deserialize_with = "inputs", serialize_with = "as_table")]
    #[cfg_attr(test, schemars(with = "BTreeMap<String, Word>"))]
    pub inputs: Vec<(String, String)>,
    /// Keep inputs, and the caches of Hugging Face and uv, on the --volume for later runs
    #[arg(long, help_heading = "Files")]
    pub cache: bool,
    /// Download a file, folder or glob when the job ends, even if it fails
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub output: Vec<String>,
    /// An output that is also saved while the job runs. If the host is lost, the job restarts with this output restored
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub checkpoint: Vec<String>,
    /// How often checkpoints are saved [default: 5m]
    #[arg(long, value_name = "DURATION", help_heading = "Files")]
    pub checkpoint_every: Option<Span>,
    /// The folder that outputs are downloaded to [default: gpudeploy-runs/RUN]
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    pub into: Option<String>,
    /// Mount a network volume, by default at /runpod-volume; results are saved on it
    #[arg(long, value_name = "ID[:PATH]", help_heading = "Files")]
    pub volume: Option<String>,
    /// Save results in this bucket, with the usual AWS_* credentials. Large uploads wait there too, so that no GPU waits for this machine
    #[arg(long, value_name = "s3://BUCKET/PREFIX", help_heading = "Files")]
    pub store: Option<String>,
    /// Move files between this machine and the pod, even with --store
    #[arg(long, help_heading = "Files")]
    pub direct: bool,

    #[command(flatten)]
    pub gpu: GpuSettings,
    /// Where the job runs: runpod, vast, runpod,vast for the cheaper of both, local, ssh://HOST or slurm [default: runpod]
    #[arg(long, value_name = "WHERE", help_heading = "Pod")]
    pub on: Option<Where>,
    /// On Vast.ai, also bid for GPUs that can be taken away. The job then resumes from its --checkpoint on another
    #[arg(long, help_heading = "Pod")]
    pub spot: bool,
    /// The hosts to rent from: secure (data centres), community (independent owners) or any [default: secure]
    #[arg(long, value_name = "WHICH", help_heading = "Pod")]
    pub cloud: Option<Clouds>,
    /// Rent only in this data centre, or on Vast.ai in this country, such as DE
    #[arg(long, value_name = "ID", help_heading = "Pod")]
    pub data_center: Option<String>,
    /// The container image [default: one that has the program's libraries]
    #[arg(long, value_name = "REF", help_heading = "Pod")]
    pub image: Option<String>,
    /// For a private image: the name or id of a registry login stored in Runpod, or for Vast.ai a variable that holds USER:TOKEN
    #[arg(long, value_name = "NAME", help_heading = "Pod")]
    pub registry_auth: Option<String>,
    /// The size of the pod's disk, in GB [default: 40, or more for large uploads]
    #[arg(long, value_name = "GB", help_heading = "Pod")]
    pub disk: Option<Gigabytes>,
    /// How long a pod may take to start [default: 15m]
    #[arg(long, value_name = "DURATION", help_heading = "Pod")]
    pub boot_timeout: Option<Span>,
    /// How many pods to try before giving up [default: 3, or 8 with Vast.ai]
    #[arg(long, value_name = "N", help_heading = "Pod")]
    pub attempts: Option<Count>,
    /// How thoroughly the GPUs are tested before the job: quick takes about 10s, and deep about 3m [default: quick]
    #[arg(long, value_name = "LEVEL", help_heading = "Pod")]
    pub health: Option<HealthLevel>,
    /// If no GPU is in stock, wait this long for one: 1h if no time is given. In Slurm's queue, the default is 24h
    #[arg(long, value_name = "DURATION", num_args = 0..=1, default_missing_value = "1h", help_heading = "Pod")]
    pub wait: Option<Span>,

    /// Run without a GPU, and skip the GPU stages
    #[arg(long, help_heading = "Your own machines")]
    pub force_cpu: bool,
    /// Your estimate of what one hour of the job costs on that machine [default: 0]
    #[arg(long, value_name = "USD", help_heading = "Your own machines")]
    pub price: Option<Money>,
    /// The number of Slurm nodes. The job starts on each of them [default: 1]
    #[arg(long, value_name = "N", help_heading = "Your own machines")]
    pub nodes: Option<Count>,
    /// The Slurm partition to submit the job to [default: any that has the GPUs]
    #[arg(long, value_name = "NAME", help_heading = "Your own machines")]
    pub partition: Option<String>,
    /// An extra option for sbatch, as in --sbatch=--cpus-per-task=8
    #[arg(
        long,
        value_name = "OPTION",
        allow_hyphen_values = true,
        help_heading = "Your own machines"
    )]
    #[serde(deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub sbatch: Vec<String>,

    #[command(flatten)]
    pub budget: BudgetSettings,
    /// Keep the pod this long after a failure, for --reuse
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub keep_on_failure: Option<Span>,
    /// As --keep-on-failure, but whatever the exit code. Then edit, and run again with --reuse
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub keep: Option<Span>,

    /// Do not tell Runpod when to stop the pod, which is otherwise two minutes after its deadline
    #[arg(long, help_heading = "Budget")]
    pub no_stop_time: bool,
    /// The metrics that `compare` and `validate` judge, by name
    #[arg(skip)]
    pub metrics: BTreeMap<String, Rule>,
    /// Rent only a GPU that the job has passed `validate` on, or has run on before
    #[arg(skip)]
    pub require_validation: bool,
}

/// The settings that choose the GPU: the `gpu` table of a job file.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a table such as { type = \"L40S\", count = 1 }")]
pub struct GpuSettings {
    /// The GPU model, such as L40S. Repeat it, or use commas, to allow several [default: the cheapest that the program runs on]
    #[arg(long = "gpu-type", value_name = "NAME", help_heading = "Pod")]
    #[serde(rename = "type", deserialize_with = "one_or_many")]
    #[cfg_attr(test, schemars(with = "super::schema::OneOrMany"))]
    pub types: Vec<String>,
    /// The number of GPUs in the pod [default: 1]
    #[arg(long = "gpu-count", value_name = "N", help_heading = "Pod")]
    pub count: Option<Count>,
    /// The least memory that each GPU must have, in GB [default: 16, unless a GPU or a workload is named]
    #[arg(long, value_name = "GB", help_heading = "Pod")]
    pub min_vram: Option<Gigabytes>,
    /// The highest price per hour to accept, for all the pod's GPUs together
    #[arg(long, value_name = "USD", help_heading = "Pod")]
    pub max_price: Option<Money>,
    /// How to rank GPUs: by the cost or speed that `choose` or `validate` measured, or by hourly price alone [default: cost]
    #[arg(long, value_enum, help_heading = "Pod")]
    pub pick: Option<Pick>,
}

/// The limits on cost and time: the `budget` table of a job file.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { max_cost = 12, max_time = \"8h\" }"
)]
pub struct BudgetSettings {
    /// The most that the whole run may cost, including failed pods, disk and traffic
    #[arg(long, value_name = "USD", help_heading = "Budget")]
    pub max_cost: Option<Money>,
    /// The longest that the run may take, counted from the request for its first pod [default with neither cap: 12h, or 10m with no command]
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub max_time: Option<Span>,
    /// Time to reserve before a cap for a checkpoint and for saving results, up to a quarter of the cap [default: 4m, or more for large outputs]
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub save_time: Option<Span>,
    /// Stop the job when its GPUs have been idle for this long
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub idle_limit: Option<Span>,
    /// How long a finished pod with no volume or store waits for this machine to download its outputs [default: 1h]
    #[arg(long, value_name = "DURATION", help_heading = "Budget")]
    pub linger: Option<Span>,
}

impl Settings {
    /// The first of the sites. Where there are several, all are clouds.
    pub fn site(&self) -> Site {
        self.sites().first
    }

    pub fn sites(&self) -> Sites {
        self.on.clone().map(|on| on.0).unwrap_or_default()
    }

    /// Merges these settings with the job file's, which fill in whatever is not set.
    /// A list replaces the file's list, but variables, secrets, parameters, inputs and sbatch options are added to the file's.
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
            inputs: [file.inputs, self.inputs].concat(),
            cache: self.cache || file.cache,
            direct: self.direct || file.direct,
            notify: self.notify.or(file.notify),
            gpu: self.gpu.over(file.gpu),
            cloud: self.cloud.or(file.cloud),
            data_center: self.data_center.or(file.data_center),
            image: self.image.or(file.image),
            registry_auth: self.registry_auth.or(file.registry_auth),
            disk: self.disk.or(file.disk),
            boot_timeout: self.boot_timeout.or(file.boot_timeout),
            attempts: self.attempts.or(file.attempts),
            health: self.health.or(file.health),
            wait: self.wait.or(file.wait),
            on: self.on.or(file.on),
            spot: self.spot || file.spot,
            force_cpu: self.force_cpu || file.force_cpu,
            price: self.price.or(file.price),
            nodes: self.nodes.or(file.nodes),
            partition: self.partition.or(file.partition),
            sbatch: [file.sbatch, self.sbatch].concat(),
            budget: self.budget.over(file.budget),
            keep: self.keep.or(file.keep.filter(|_| self.keep_on_failure.is_none())),
            keep_on_failure: self.keep_on_failure.or(file.keep_on_failure),
            no_stop_time: self.no_stop_time || file.no_stop_time,
            metrics: file.metrics,
            require_validation: file.require_validation,
        }
    }
}

impl GpuSettings {
    fn over(self, file: Self) -> Self {
        Self {
            types: if self.types.is_empty() { file.types } else { self.types },
            count: self.count.or(file.count),
            min_vram: self.min_vram.or(file.min_vram),
            max_price: self.max_price.or(file.max_price),
            pick: self.pick.or(file.pick),
        }
    }
}

impl BudgetSettings {
    fn over(self, file: Self) -> Self {
        Self {
            max_cost: self.max_cost.or(file.max_cost),
            max_time: self.max_time.or(file.max_time),
            save_time: self.save_time.or(file.save_time),
            idle_limit: self.idle_limit.or(file.idle_limit),
            linger: self.linger.or(file.linger),
        }
    }
}
