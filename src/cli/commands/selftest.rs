//! `selftest`.

use std::io::IsTerminal;

use serde_json::json;

use crate::cli::Context;
use crate::cli::launch::ImageFlag;
use crate::cli::launch::LaunchArgs;
use crate::cli::ui::output::{Output, table};
use crate::cli::ui::signals;
use crate::job::prepare::prepare;
use crate::job::settings::{BudgetSettings, GpuSettings, Settings};
use crate::ledger::{Evidence, Run};
use crate::run::launch::PreviousRun;
use crate::run::preflight;
use crate::util::time::{secs, show_duration};
use crate::util::typed::{Count, Gigabytes, Money, Span};
use crate::util::{Clock, Exit, Failure, Result, Usd};
use crate::workflow::selftest::findings::{self, Findings, Item, Status};
use crate::workflow::selftest::pod_test::test_one_pod;

/// Two are needed, since a pod can be ended only once. The third stands in for a bad one.
const MOST_PODS: u32 = 3;
const POD_TIME: std::time::Duration = secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// [default: the cheapest]
    #[arg(long, value_name = "NAME")]
    gpu_type: Vec<String>,
    /// For all its pods together
    #[arg(long, value_name = "USD", default_value = "0.25")]
    max_cost: Money,
    /// Run against a simulator on this machine, for free
    #[arg(
        long,
        default_value_if("rehearse_image", clap::builder::ArgPredicate::IsPresent, "true")
    )]
    rehearse: bool,
    #[command(flatten)]
    image: ImageFlag,
    /// Do not ask before renting
    #[arg(long, short)]
    yes: bool,
}

impl Args {
    fn settings(&self, left: Usd) -> Settings {
        Settings {
            name: Some("selftest".into()),
            gpu: GpuSettings {
                types: self.gpu_type.clone(),
                min_vram: Some(Gigabytes(1)),
                ..Default::default()
            },
            budget: BudgetSettings {
                max_cost: Some(Money(left)),
                max_time: Some(Span(POD_TIME)),
                save_time: Some(Span(secs(40))),
                ..Default::default()
            },
            boot_timeout: Some(Span(POD_TIME / 2)),
            attempts: Some(Count(1)),
            ..Settings::default()
        }
    }
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let (mut findings, mut runs) = (Findings::new(), Vec::new());
    let failure = go_through_pods(context, &args, &mut findings, &mut runs).await.err();
    let Some((last, now)) = runs.last().map(|run| (run, Clock::system().now())) else {
        return Ok(Output::new(json!({ "simulated": args.rehearse }), "").failing(failure));
    };
    if let Some(works) = findings::pod_key_works(&findings) {
        let finding = if works { Evidence::WORKS } else { Evidence::REFUSED };
        let _ = context.ledger().and_then(|ledger| {
            ledger.note(&last.endpoint.api, Evidence::PodKey(&last.key_fingerprint), finding, now)
        });
    }
    Ok(report(findings, &runs, runs.iter().map(|run| run.cost(now)).sum()).failing(failure))
}

async fn go_through_pods(
    context: &Context,
    args: &Args,
    findings: &mut Findings,
    runs: &mut Vec<Run>,
) -> Result<()> {
    let launch = LaunchArgs::new(args.rehearse, args.image.clone(), args.yes);
    let mut left = args.max_cost.0;
    let (mut interrupts, mut outcome) = (None, Ok(()));
    while runs.len() < MOST_PODS as usize && findings.len() < Item::ALL.len() && left > Usd::ZERO {
        let prepared = prepare(args.settings(left), None, false, &context.catalog)?;
        let previous = PreviousRun { is_later: !runs.is_empty(), ..PreviousRun::default() };
        let draft = launch.options().draft(context, prepared, previous).await?;
        if let Some(first) = draft.plan.candidates.first().filter(|_| runs.is_empty()) {
            context.terminal.line(&format!(
                "The selftest rents two pods in turn, or three if one is bad, each for at most {}. On {} at {}/h that is at most {}, and on any GPU {left}.",
                show_duration(POD_TIME), first.gpu, first.usd_per_hour, (preflight::most_cost(&draft.run, first) * MOST_PODS).min(left),
            ));
            if !(args.yes
                || args.rehearse
                || std::io::stdin().is_terminal() && std::io::stderr().is_terminal())
            {
                return Err(Failure::input(
                    "selftest asks before it rents, and there is no terminal to ask on",
                    "pass --yes",
                ));
            }
            launch.confirm()?;
        }
        let plan = draft.plan.clone();
        let launched =
            draft.launch(context, interrupts.get_or_insert_with(signals::listen)).await?;
        let handle = &launched.handle;
        test_one_pod(handle, plan, findings).await;
        let run = handle.run();
        context.terminal.clear();
        context.terminal.line(&run.summary(handle.now()));
        left = left - run.most_spent(handle.now());
        runs.push(Run::clone(&run));
        outcome = run.outcome().map_or(Ok(()), Err);
        match &outcome {
            Err(failure) if failure.exit == Exit::Provider && !run.is_open() => {
                context.terminal.warn(&failure.message)
            }
            Err(_) => break,
            Ok(()) => {}
        }
    }
    outcome
}

fn report(mut findings: Findings, runs: &[Run], cost: Usd) -> Output {
    let exit = findings::verdict(&findings);
    let simulated =
        runs.iter().any(|run| run.simulated || !run.job.target.site.is_real(&run.endpoint));
    let found = Item::ALL.map(|item| {
        let found = findings
            .remove(&item)
            .unwrap_or_else(|| Status::Untried.because("no pod got that far"));
        (item, item.consequence().filter(|_| found.status == Status::Failed), found)
    });
    let items = found.each_ref().map(|(item, consequence, found)| {
        json!({ "item": item, "question": item.question(), "status": found.status, "detail": found.detail, "consequence": consequence })
    });
    let rows = found.map(|(item, consequence, found)| {
        let so = consequence.map(|consequence| format!(". So {consequence}")).unwrap_or_default();
        [item.question().into(), format!("{:?}", found.status).to_lowercase(), found.detail + &so]
    });
    let version = env!("CARGO_PKG_VERSION");
    let closing = match simulated {
        true => {
            format!("SIMULATED: this says nothing of the real Runpod. It would have cost {cost}.")
        }
        false => format!("It cost {cost}, with gpudeploy {version}. This report holds no secret."),
    };
    let text = format!("{}\n\n{closing}", table(["ITEM", "RESULT", "WHAT WAS SEEN"], rows));
    let ids: Vec<&str> = runs.iter().map(|run| run.id.as_str()).collect();
    let json = json!({ "items": items, "simulated": simulated, "cost_usd": cost, "runs": ids, "version": version });
    Output { exit, ..Output::new(json, text) }
}
