//! `diagnose`: finds the cause of a failure in a log or a run.

use std::path::Path;

use serde_json::json;

use crate::catalog::FaultOf;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::diagnose::{Diagnosis, Reader};
use crate::util::{Cause, Exit, Failure, OrFail, Result, lines};

/// The arguments of `diagnose`.
#[derive(clap::Args)]
pub struct Args {
    /// What to read: a log file, - for standard input, or a run
    #[arg(value_name = "FILE|-|RUN")]
    source: String,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let (found, simulated) = if args.source == "-" || Path::new(&args.source).exists() {
        let mut reader = Reader::new(&context.catalog.failures)?;
        let read = if args.source == "-" {
            lines::stream(std::io::stdin(), |data| reader.feed(data))
        } else {
            std::fs::File::open(&args.source)
                .and_then(|file| lines::stream(file, |data| reader.feed(data)))
        };
        read.or_fail(
            format_args!("could not read {}", args.source),
            "name a log that is plain text",
        )?;
        (reader.finish().map(|found| found.with_specific_fix(None, &context.catalog)), false)
    } else {
        let neither = |failure: Failure| Failure {
            message: format!("there is no such file, and {}", failure.message),
            ..failure
        };
        let handle = context.without_job_output().find(&args.source).map_err(neither)?.handle;
        let run = handle.run();
        // A failure before the job started is in the run's record, and not in its log.
        let recorded = run.failure.clone().map(|failure| Diagnosis {
            fault_of: if failure.exit == Exit::Provider { FaultOf::Host } else { FaultOf::Job },
            cause: failure.cause,
            line: failure.message,
            line_number: 0,
            fix: failure.next,
        });
        let in_log = run.last_pod().and_then(|attempt| handle.diagnose(attempt.number));
        // The log shows only that a signal came. The record knows why, for example a cap.
        let in_log = in_log.filter(|found| found.cause != Cause::Interrupted || recorded.is_none());
        (in_log.or(recorded), run.simulated)
    };
    let closing = simulated.then(|| "(the run is simulated)".to_owned());
    let Some(found) = found else {
        let healthy = json!({ "cause": "none", "fault_of": null, "line": null, "line_number": null, "fix": null, "simulated": simulated });
        return Ok(Output { closing, ..Output::new(healthy, "No known failure is in this log.") });
    };
    let mut json = json!(found);
    let whose = match found.fault_of {
        FaultOf::Job => "job",
        FaultOf::Host => "host",
        FaultOf::Provider => "provider",
    };
    json["simulated"] = json!(simulated);
    let place =
        if found.line_number > 0 { format!("line {}", found.line_number) } else { "record".into() };
    let text = format!(
        "{}, a fault of the {whose}\n{place}: {}\nfix: {}",
        found.cause, found.line, found.fix
    );
    Ok(Output { exit: Exit::Failed, closing, ..Output::new(json, text) })
}
