//! The record of every run, in SQLite, shared by all gpudeploy processes of one user.

mod damage;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

use self::damage::{DamagedRun, Parsed};
use super::validation::Validation;
use super::{Run, State};
use crate::util::os::create_private_dir;
use crate::util::{Cause, Exit, Failure, Home, Result, Time, lock, text};

const FILE: &str = "ledger.sqlite";
const OPEN_OR_ALL: &str = "is_open OR NOT ?1";
/// Step N takes the format from version N to N + 1. Released steps never change.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE runs (id TEXT PRIMARY KEY, name TEXT, is_open INTEGER NOT NULL, record TEXT NOT NULL) STRICT;
    CREATE TABLE evidence (api TEXT NOT NULL, subject TEXT NOT NULL, finding TEXT NOT NULL, at INTEGER NOT NULL,
                           PRIMARY KEY (api, subject)) STRICT;
    CREATE TABLE validations (id TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
"];

/// A subject that earlier runs learned something about.
///
/// It is stored under the API's address, so that what a simulator showed says nothing about the real provider.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// A GPU that failed, by its UUID. The finding is the cause of the failure.
    BadGpu(&'a str),
    /// A market's machine that failed, by its id. The finding is the cause of the failure.
    BadHost(&'a str),
    /// An account, by its key's fingerprint. The finding is whether a pod's own key could terminate the pod.
    PodKey(&'a str),
    /// An account, by its key's fingerprint. The finding is whether a pod's stop time moved without a restart.
    StopTime(&'a str),
    /// A GPU model. The finding is its speed in earlier runs.
    Speeds(&'a str),
    /// A program. The finding is what `choose` measured for it.
    Choice(&'a str),
    /// This machine. The finding is the bytes a second that its last upload to a pod reached.
    UploadRate,
}

impl Evidence<'_> {
    pub const WORKS: &'static str = "works";
    pub const REFUSED: &'static str = "refused";

    fn subject(self) -> String {
        match self {
            Self::BadGpu(uuid) => format!("bad-gpu {uuid}"),
            Self::BadHost(machine) => format!("bad-host {machine}"),
            Self::PodKey(fingerprint) => format!("pod-key {fingerprint}"),
            Self::StopTime(fingerprint) => format!("stop-time {fingerprint}"),
            Self::Speeds(model) => format!("speeds {model}"),
            Self::Choice(program) => format!("choice {program}"),
            Self::UploadRate => "upload-rate".into(),
        }
    }
}

type DbResult<T> = Result<T, Box<dyn std::error::Error>>;

/// An open connection to the ledger.
pub struct Ledger {
    connection: Mutex<Connection>,
    /// A record and its parsed form. Processes poll their run's record, which seldom changes.
    last_read: Mutex<Option<(Vec<u8>, Run)>>,
    path: PathBuf,
}

impl Ledger {
    pub fn exists(home: &Home) -> bool {
        home.data.join(FILE).exists()
    }

    pub fn open(home: &Home) -> Result<Self> {
        let path = home.data.join(FILE);
        let open = || -> DbResult<Connection> {
            create_private_dir(&home.data)?;
            migrate(Connection::open(&path)?)
        };
        Ok(Self {
            connection: Mutex::new(open().map_err(|error| unusable(&path, &*error))?),
            last_read: Mutex::default(),
            path,
        })
    }

    #[cfg(test)]
    pub fn in_memory() -> Self {
        Self {
            connection: Mutex::new(migrate(Connection::open_in_memory().unwrap()).unwrap()),
            last_read: Mutex::default(),
            path: PathBuf::new(),
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> DbResult<T>) -> Result<T> {
        work(&mut lock(&self.connection)).map_err(|error| match error.downcast::<DamagedRun>() {
            Ok(damaged) => damaged.failure(),
            Err(error) => unusable(&self.path, &*error),
        })
    }

    /// Fails if the file is damaged anywhere, so that no pod is rented without a safe record.
    pub fn check(&self) -> Result<()> {
        self.with(|connection| {
            match connection
                .query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))?
            {
                report if report == "ok" => Ok(()),
                report => Err(report.into()),
            }
        })
    }

    /// Adds the run, or replaces what is stored of it.
    pub fn put(&self, run: &Run) -> Result<()> {
        self.with(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let closed = transaction
                .prepare_cached("SELECT id, record FROM runs WHERE id = ?1 AND NOT is_open")?
                .query_row([&run.id], parse)
                .optional()?;
            if matches!(closed, Some(Err(_))) && run.state == State::Running {
                // See `stop_if_damaged`.
                let stopped = Run { stop_requested: true, stopped_by_down: true, ..run.clone() };
                write(&transaction, &stopped)?;
            } else {
                write(&transaction, run)?;
            }
            Ok(transaction.commit()?)
        })
    }

    /// Requests the stop of a run whose record cannot hold the request, by closing its row.
    ///
    /// Its supervisor may be alive, and write the record again from memory. It must not then replace the pod.
    pub fn stop_if_damaged(&self, id: &str) -> Result<()> {
        self.with(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            if read(&transaction, id).is_err_and(|error| error.is::<DamagedRun>()) {
                transaction.execute("UPDATE runs SET is_open = false WHERE id = ?1", [id])?;
            }
            Ok(transaction.commit()?)
        })
    }

    pub fn get(&self, id: &str) -> Result<Run> {
        self.with(|connection| {
            let mut statement =
                connection.prepare_cached("SELECT record FROM runs WHERE id = ?1")?;
            let record: Vec<u8> = statement
                .query_row([id], |row| Ok(row.get_ref(0)?.as_bytes().unwrap_or_default().into()))?;
            let mut last = lock(&self.last_read);
            match last.as_ref().filter(|(text, run)| *text == record && run.id == id) {
                Some((_, run)) => Ok(run.clone()),
                None => {
                    let run = damage::parse(id, &record)?;
                    Ok(last.insert((record, run)).1.clone())
                }
            }
        })
    }

    /// Changes several runs as one step, which is on disk when this returns.
    pub fn update<const N: usize>(
        &self,
        ids: [&str; N],
        change: impl FnOnce(&mut [Run]),
    ) -> Result<Vec<Run>> {
        self.with(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let mut runs =
                ids.iter().map(|id| read(&transaction, id)).collect::<DbResult<Vec<Run>>>()?;
            change(&mut runs);
            runs.iter().try_for_each(|run| write(&transaction, run))?;
            transaction.commit()?;
            Ok(runs)
        })
    }

    /// Newest first. Damaged runs are left out, so warn of [`Self::damaged_runs`].
    pub fn runs(&self, only_open: bool) -> Result<Vec<Run>> {
        Ok(self.select(OPEN_OR_ALL, [only_open])?.into_iter().flatten().collect())
    }

    /// The runs whose records cannot be parsed, newest first.
    pub fn damaged_runs(&self, only_open: bool) -> Result<Vec<DamagedRun>> {
        Ok(self.select(OPEN_OR_ALL, [only_open])?.into_iter().filter_map(Result::err).collect())
    }

    /// The runs that have this value at a JSON path such as `$.series.id`, newest first.
    ///
    /// Damaged runs are left out. But a series adds up its runs' costs, so for that path one of its own is an error.
    pub fn runs_where(&self, path: &str, value: &str) -> Result<Vec<Run>> {
        // Also selects the rows that are too damaged to be compared.
        let condition = "CASE WHEN json_valid(record) THEN record ->> ?1 = ?2 OR record ->> '$.id' IS NOT id ELSE true END";
        let rows = self.select(condition, [path, value])?;
        if path == "$.series.id"
            && let Some(damaged) = damage::in_series(&rows, value)
        {
            return Err(damaged.failure_of_sweep(value));
        }
        Ok(rows.into_iter().flatten().collect())
    }

    /// Newest first. A damaged one is an error, since leaving it out could let an older verdict count.
    pub fn validations(&self) -> Result<Vec<Validation>> {
        self.with(|connection| {
            let mut statement =
                connection.prepare("SELECT id, record FROM validations ORDER BY rowid DESC")?;
            let parse = |row: &rusqlite::Row| -> DbResult<Validation> {
                let id: String = row.get(0)?;
                serde_json::from_slice(row.get_ref(1)?.as_bytes()?).map_err(|error| {
                    format!("the record of validation {id} is damaged ({error})").into()
                })
            };
            statement.query_and_then([], parse)?.collect()
        })
    }

    pub fn put_validation(&self, validation: &Validation) -> Result<()> {
        let statement =
            "INSERT INTO validations VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET record = ?2";
        self.with(|connection| {
            Ok(connection
                .execute(statement, [&validation.id, &serde_json::to_string(validation)?])
                .map(drop)?)
        })
    }

    fn select(&self, condition: &str, values: impl rusqlite::Params) -> Result<Vec<Parsed>> {
        let query = format!("SELECT id, record FROM runs WHERE {condition} ORDER BY rowid DESC");
        self.with(|connection| {
            Ok(connection.prepare(&query)?.query_map(values, parse)?.collect::<Result<_, _>>()?)
        })
    }

    /// Finds a run by its id, a unique prefix, its name or `last`. A name means its newest run.
    pub fn find(&self, wanted: &str) -> Result<Run> {
        let known: Vec<(String, Option<String>)> = self.with(|connection| {
            let mut statement =
                connection.prepare("SELECT id, name FROM runs ORDER BY rowid DESC")?;
            Ok(statement
                .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
                .collect::<Result<_, _>>()?)
        })?;
        let exact = known
            .iter()
            .find(|(id, name)| wanted == "last" || id == wanted || name.as_deref() == Some(wanted));
        let by_prefix: Vec<&String> = known
            .iter()
            .map(|(id, _)| id)
            .filter(|id| !wanted.is_empty() && id.starts_with(wanted))
            .collect();
        match (exact, by_prefix.as_slice()) {
            (Some((id, _)), _) | (None, &[id]) => self.get(id),
            (None, []) => Err(Failure::input(
                format!("there is no run `{}`", text::excerpt(wanted)),
                "`gpudeploy ps --all` lists them",
            )),
            (None, several) => Err(Failure::input(
                format!("`{wanted}` is the start of several run ids"),
                format!("use one of {}", text::join(several, ", ")),
            )),
        }
    }

    /// Stores a finding, in place of any earlier one on the same subject.
    pub fn note(&self, api: &str, about: Evidence, finding: &str, at: Time) -> Result<()> {
        let values = params![api, about.subject(), finding, at.0];
        self.with(|connection| {
            Ok(connection
                .execute("INSERT OR REPLACE INTO evidence VALUES (?1, ?2, ?3, ?4)", values)
                .map(drop)?)
        })
    }

    /// The machines of a market that have failed since then, newest first.
    pub fn bad_hosts(&self, api: &str, since: Time) -> Vec<String> {
        let query = "SELECT substr(subject, length(?2) + 1) FROM evidence WHERE api = ?1 AND instr(subject, ?2) = 1 AND at >= ?3 ORDER BY at DESC";
        let values = params![api, Evidence::BadHost("").subject(), since.0];
        self.with(|connection| {
            Ok(connection
                .prepare(query)?
                .query_map(values, |row| row.get(0))?
                .collect::<Result<_, _>>()?)
        })
        .unwrap_or_default()
    }

    pub fn upload_rate(&self, api: &str) -> Option<f64> {
        self.recall(api, Evidence::UploadRate)?.0.parse().ok().filter(|rate| *rate >= 1.0)
    }

    /// The stored finding on a subject, and when it was made.
    pub fn recall(&self, api: &str, about: Evidence) -> Option<(String, Time)> {
        let query = "SELECT finding, at FROM evidence WHERE api = ?1 AND subject = ?2";
        let row = |row: &rusqlite::Row| Ok((row.get(0)?, Time(row.get(1)?)));
        self.with(|connection| {
            Ok(connection.query_row(query, params![api, about.subject()], row).optional()?)
        })
        .ok()
        .flatten()
    }
}

fn migrate(mut connection: Connection) -> DbResult<Connection> {
    connection.busy_timeout(Duration::from_secs(10))?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    let version = |connection: &Connection| {
        connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))
    };
    if version(&connection)? as usize != MIGRATIONS.len() {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let steps = MIGRATIONS
            .get(version(&transaction)? as usize..)
            .ok_or("it was written by a newer gpudeploy")?;
        steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
        transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
        transaction.commit()?;
    }
    Ok(connection)
}

fn parse(row: &rusqlite::Row) -> rusqlite::Result<Parsed> {
    Ok(damage::parse(&row.get::<_, String>(0)?, row.get_ref(1)?.as_bytes().unwrap_or_default()))
}

fn read(connection: &Connection, id: &str) -> DbResult<Run> {
    let mut statement = connection.prepare_cached("SELECT id, record FROM runs WHERE id = ?1")?;
    Ok(statement.query_row([id], parse)??)
}

fn write(connection: &Connection, run: &Run) -> DbResult<()> {
    let statement = "INSERT INTO runs VALUES (?1, ?2, ?3, ?4) ON CONFLICT (id) DO UPDATE SET is_open = ?3, record = ?4";
    connection.prepare_cached(statement)?.execute(params![
        run.id,
        run.name,
        run.is_open(),
        serde_json::to_string(run)?
    ])?;
    Ok(())
}

fn unusable(path: &Path, error: &dyn std::error::Error) -> Failure {
    let next = "free some disk space, update gpudeploy, or move a damaged file aside; `gpudeploy down --all` and `gc` work without it";
    Failure::new(
        Exit::BadInput,
        Cause::LedgerUnusable,
        format!("the ledger {} cannot be used: {error}", path.display()),
        next,
    )
}
