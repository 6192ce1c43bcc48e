//! Run records that cannot be parsed, and what can still be told about them.

use serde_json::Value;

use crate::ledger::Run;
use crate::util::{Cause, Exit, Failure, text};

/// A run whose record in the ledger cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("the record of run {id} in the ledger is damaged ({problem})")]
pub struct DamagedRun {
    pub id: String,
    problem: String,
    record: String,
}

/// A row of the table of runs.
pub type Parsed = Result<Run, DamagedRun>;

pub fn parse(id: &str, record: &[u8]) -> Parsed {
    let problem = match serde_json::from_slice::<Run>(record) {
        Ok(run) if run.id == id => return Ok(run),
        // Every field has a default, so even `{}` is parsed.
        Ok(_) => "it does not have the run's id".into(),
        Err(error) => text::excerpt(&error.to_string()),
    };
    Err(DamagedRun { id: id.into(), problem, record: String::from_utf8_lossy(record).into() })
}

impl DamagedRun {
    /// The warning of a command that goes on with the other runs.
    pub fn warning(&self) -> String {
        format!("{self}, so that run and its cost are left out")
    }

    /// The error of a command that names this run.
    pub fn failure(&self) -> Failure {
        let next = "other runs are not affected; if `gpudeploy ps` shows that this run has a pod, `gpudeploy down --all` terminates it with all the others";
        Failure::new(Exit::BadInput, Cause::LedgerUnusable, self.to_string(), next)
    }

    /// The error of a sweep that may have started this run.
    pub fn failure_of_sweep(&self, sweep: &str) -> Failure {
        Failure::new(
            Exit::BadInput,
            Cause::LedgerUnusable,
            format!("{self}, so it is not known how much sweep {sweep} has spent"),
            "check `gpudeploy ps` for pods that still bill, then start a new sweep with --fresh",
        )
    }

    /// `None` if too little of the record is left to tell.
    fn is_in_series(&self, series: &str) -> Option<bool> {
        if self.record.contains(series) {
            return Some(true);
        }
        let record: Value = serde_json::from_str(&self.record).ok()?;
        let own = record.get("series")?;
        (own.is_null() || own["id"].is_string()).then_some(false)
    }
}

/// Finds a damaged run that may belong to a series. `rows` come newest first, and their readable runs all belong to it.
pub fn in_series<'a>(rows: &'a [Parsed], series: &str) -> Option<&'a DamagedRun> {
    let oldest_own = rows.iter().rposition(Result::is_ok);
    let is_first = |run: &Run| run.series.as_ref().is_some_and(|series| series.trial == 0);
    let has_first_run = rows.iter().flatten().any(is_first);
    rows.iter().enumerate().find_map(|(index, row)| {
        let damaged = row.as_ref().err()?;
        // A run from before the series began must not stop it.
        let is_of_its_time = oldest_own.is_some_and(|oldest| index < oldest || !has_first_run);
        damaged.is_in_series(series).unwrap_or(is_of_its_time).then_some(damaged)
    })
}

#[cfg(test)]
mod tests {
    use crate::ledger::{Ledger, Run, Series};

    /// Runs `old`, then `first` and `second` of the sweep `abc123`, then `new`. One record is replaced by an SQL expression.
    fn ledger_with_damage(id: &str, record: &str) -> Ledger {
        let ledger = Ledger::in_memory();
        for (id, trial) in [("old", None), ("first", Some(0)), ("second", Some(1)), ("new", None)] {
            let series =
                trial.map(|trial| Series { id: "abc123".into(), trial, ..Series::default() });
            ledger.put(&Run { id: id.into(), series, ..Run::default() }).unwrap();
        }
        let statement = format!("UPDATE runs SET record = {record} WHERE id = '{id}'");
        ledger.with(|connection| Ok(connection.execute(&statement, [])?)).unwrap();
        ledger
    }

    const WRONG_TYPE: &str = "json_set(record, '$.state', 7)";
    const DAMAGE: [&str; 5] =
        [WRONG_TYPE, "substr(record, 1, 40)", "'{}'", "''", "CAST(x'ff00fe' AS TEXT)"];

    #[test]
    fn a_damaged_run_is_left_out_of_lists_and_is_an_error_by_name() {
        for damage in DAMAGE {
            let ledger = ledger_with_damage("old", damage);
            assert_eq!(ledger.runs(false).unwrap().len(), 3, "{damage}");
            assert_eq!(ledger.damaged_runs(false).unwrap()[0].id, "old");
            assert_eq!(ledger.runs_where("$.id", "new").unwrap().len(), 1);
            assert!(ledger.find("old").unwrap_err().message.contains("run old in the ledger"));
        }
    }

    #[test]
    fn a_series_cannot_be_listed_without_a_run_that_may_be_its_own() {
        for damage in DAMAGE {
            let cases =
                [("old", true), ("first", false), ("second", false), ("new", damage == WRONG_TYPE)];
            for (id, can_be_listed) in cases {
                let ledger = ledger_with_damage(id, damage);
                let listed = ledger.runs_where("$.series.id", "abc123");
                assert_eq!(listed.is_ok(), can_be_listed, "{id}: {damage}");
                assert!(ledger.runs_where("$.series.id", "def456").unwrap().is_empty());
            }
        }
    }
}
