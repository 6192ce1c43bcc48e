//! `cost`: shows what was spent, next to the provider's own bill.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use super::ps::warn_of_damaged_runs;
use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::cli::ui::table::table;
use crate::ledger::costs::{Bill, By, Row, rows};
use crate::run::CloudAccount;
use crate::util::text::{or_dash, simulated_mark};
use crate::util::time::show_duration;
use crate::util::typed::Span;
use crate::util::{Clock, Result, Time, Usd, text};

/// The arguments of `cost`.
#[derive(clap::Args)]
pub struct Args {
    /// How to group the costs. --json gives all three groupings
    #[arg(long, value_enum, default_value = "run")]
    by: By,
    /// Include only runs that started within this time, such as 30d
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    /// Print the table as CSV
    #[arg(long)]
    csv: bool,
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let ledger = context.ledger()?;
    let damaged = warn_of_damaged_runs(context, &ledger, false)?;
    let mut runs = ledger.runs(false)?;
    let now = Clock::system().now();
    runs.retain(|run| args.since.as_ref().is_none_or(|since| now.since(run.created_at) <= since.0));
    let billed_runs =
        runs.iter().filter(|run| !run.is_rehearsal && run.job.capabilities().is_rented);
    let bill = match billed_runs.map(|run| run.created_at).min() {
        Some(since) => providers_bill(context, since).await?,
        None => Bill::new(),
    };
    let by = |by| rows(&runs, by, &bill, now);
    let total = |simulated: bool| {
        let mut total = Row { key: "total".into(), simulated, ..Row::default() };
        for row in by(By::Run).iter().filter(|row| row.simulated == simulated) {
            total.add(row);
        }
        total
    };
    let with_share = |row: &Row| {
        let mut json = json!(row);
        json["lost_pct"] = json!(row.lost_pct());
        json
    };
    let listed = |kind| by(kind).iter().map(with_share).collect::<Vec<_>>();
    let json = json!({
        "runs": listed(By::Run), "gpus": listed(By::Gpu), "days": listed(By::Day),
        "total": with_share(&total(false)), "simulated_total": with_share(&total(true)),
        "damaged_runs": damaged,
    });
    let heading = ["run", "gpu", "day"][args.by as usize];
    if args.csv {
        return Ok(Output::verbatim(json, as_csv(heading, &by(args.by))));
    }
    let totals = [total(false), total(true)]
        .into_iter()
        .filter(|total| !total.simulated || total.seconds > 0.0);
    let mut header =
        vec![heading, "NAME", "TIME", "COST", "BOOT", "BAD HOSTS", "LOST", "CLOUD'S BILL"];
    let rows: Vec<Row> = by(args.by).into_iter().chain(totals).collect();
    header.extend(rows.iter().any(|row| row.traffic_usd > Usd::ZERO).then_some("TRAFFIC"));
    let cells = rows.into_iter().map(|row| table_row(row).into_iter().take(header.len()));
    Ok(Output::new(
        json,
        table(header.clone(), cells) + "\nA cloud's own bill lags by an hour or more.",
    ))
}

fn table_row(row: Row) -> [String; 9] {
    [
        format!("{}{}", row.key, simulated_mark(row.simulated)),
        row.name.clone().unwrap_or_default(),
        show_duration(Duration::from_secs_f64(row.seconds)),
        row.cost_usd.to_string(),
        row.boot_usd.to_string(),
        row.bad_hosts_usd.to_string(),
        format!("{:.0}%", row.lost_pct()),
        or_dash(row.billed_usd),
        row.traffic_usd.to_string(),
    ]
}

async fn providers_bill(context: &Context, since: Time) -> Result<Bill> {
    let mut bill = Bill::new();
    let ask = async |cloud: &CloudAccount| {
        let Some(billing) = cloud.provider.billing() else { return Vec::new() };
        let both = async {
            Ok(tokio::join!(billing.charges(since), context.warn_of_overdue_pods(&*cloud.provider))
                .0?)
        };
        let charges = cloud.ask(context, both).await.unwrap_or_else(|error| {
            context.warn(&format!("{}'s own bill is left out: {error}", cloud.site.title()));
            None
        });
        charges.unwrap_or_default()
    };
    for charges in join_all(context.clouds()?.iter().map(ask)).await {
        for charge in charges {
            let sum = bill.entry((charge.pod, charge.day.day())).or_default();
            *sum = *sum + charge.amount;
        }
    }
    Ok(bill)
}

fn as_csv(heading: &str, rows: &[Row]) -> String {
    let header = [
        heading,
        "name",
        "simulated",
        "seconds",
        "cost_usd",
        "boot_usd",
        "bad_hosts_usd",
        "lost_pct",
        "billed_usd",
    ];
    let dollars = |amount: Usd| format!("{:.6}", amount.dollars());
    let line = |row: &Row| {
        [
            row.key.clone(),
            row.name.clone().unwrap_or_default(),
            row.simulated.to_string(),
            format!("{:.1}", row.seconds),
            dollars(row.cost_usd),
            dollars(row.boot_usd),
            dollars(row.bad_hosts_usd),
            format!("{:.1}", row.lost_pct()),
            row.billed_usd.map(dollars).unwrap_or_default(),
        ]
    };
    text::csv([header.map(String::from)].into_iter().chain(rows.iter().map(line)))
}
