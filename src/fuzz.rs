//! The entry point for `cargo fuzz`. None of our parsers may panic, hang or fill memory.

use std::time::Duration;

use crate::catalog::Catalog;
use crate::cluster;
use crate::compare;
use crate::compare::{Metric, Rule};
use crate::diagnose;
use crate::inspect;
use crate::inspect::model::{gguf, safetensors};
use crate::job;
use crate::monitor;
use crate::size;

/// Runs the parser that `PARSER` names. One is run at a time, so that those with a slow setup do not slow the rest.
pub fn parse(data: &[u8]) {
    let parser = std::env::var("PARSER").unwrap();
    let catalog = Catalog::built_in();
    let text = String::from_utf8_lossy(data);
    match parser.as_str() {
        "program" => _ = inspect::bytes("program", data),
        "wheel" => _ = inspect::wheel::read("package.whl", data, None),
        "layer" => _ = inspect::layers::scan(data, data.len() as u64),
        "gguf" => _ = gguf::parse(data).map(|header| header.model()),
        "safetensors" => _ = safetensors::count(data),
        "config" => {
            _ = serde_json::from_slice(data).map(|config| size::model::from_config(&config))
        }
        "name" => _ = catalog.find_gpus(&text),
        "command" => _ = job::command::started(&text),
        "sinfo" => _ = cluster::pools(&cluster::slurm::node_gpus(&text), catalog),
        "log" => {
            let mut reader = diagnose::Reader::new(&catalog.failures).unwrap();
            reader.feed(data);
            reader.finish();
        }
        "metrics" => {
            let mut reader =
                compare::Reader::new([&Metric::new("loss", &Rule::default()).unwrap()]).unwrap();
            reader.feed(data);
            _ = reader.finish();
        }
        "events" => _ = compare::events::EventReader::new([]).read("events", data),
        "smi" => {
            let mut log = monitor::smi::Log::new(None, Duration::from_secs(1));
            text.lines().for_each(|line| log.line(line, true, |_, _| {}));
            log.flush(|_, _| {});
        }
        other => panic!("there is no parser `{other}`"),
    }
}
