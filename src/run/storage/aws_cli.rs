//! Gets the credentials of an SSO, role or `credential_process` profile from the AWS CLI.
//!
//! Nothing that the command prints is ever quoted, since even its errors can hold a key.

use std::io;
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::Credentials;
use crate::util::time::{secs, show_duration};
use crate::util::{Failure, Result, Time, lock, os, text};

const TIME_LIMIT: Duration = secs(30);
/// Credentials are renewed this long before they expire, since this machine's clock may be a little slow.
const RENEW_EARLY: Duration = secs(120);
/// The shortest time between two runs of the command, so that one that fails or hangs does not block every caller.
const SHORTEST_REUSE: Duration = secs(30);

/// The last answer of the command, and when to ask again. `None` is never.
#[derive(Default)]
struct Cache(Option<(Result<Credentials>, Option<Time>)>);

impl Cache {
    fn get(
        &mut self,
        now: impl Fn() -> Time,
        fetch: impl FnOnce() -> Result<Credentials>,
    ) -> Result<Credentials> {
        if let Some((answer, renew_at)) = &self.0
            && renew_at.is_none_or(|renew_at| now() < renew_at)
        {
            return answer.clone();
        }
        let answer = fetch();
        let soonest = now() + SHORTEST_REUSE;
        let renew_at = match &answer {
            Ok(credentials) => credentials.expiry.map(|expiry| soonest.max(expiry - RENEW_EARLY)),
            Err(_) => Some(soonest),
        };
        self.0 = Some((answer.clone(), renew_at));
        answer
    }
}

/// Runs the command once, and again only when its credentials expire. A process has only one profile.
pub fn credentials(profile: &str) -> Result<Credentials> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache(None));
    let fetch = || {
        let mut command = Command::new("aws");
        command.args(["configure", "export-credentials", "--format", "process"]);
        command.arg(format!("--profile={profile}"));
        read_answer(profile, run(command, TIME_LIMIT))
    };
    lock(&CACHE).get(|| SystemTime::now().into(), fetch)
}

/// Runs a command without a terminal, so that it behaves as it will in the guardian and cannot wait for a password.
fn run(mut command: Command, limit: Duration) -> io::Result<Output> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    os::in_new_session(&mut command);
    let wait = async move {
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
        #[cfg(unix)]
        let group = child.id().and_then(|id| rustix::process::Pid::from_raw(id as i32));
        let output = std::pin::pin!(child.wait_with_output());
        tokio::time::timeout(limit, output).await.unwrap_or_else(|elapsed| {
            // What hangs is often the profile's own `credential_process`, which is a child of the command.
            #[cfg(unix)]
            if let Some(group) = group {
                let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
            }
            Err(elapsed.into())
        })
    };
    // The caller may be inside a runtime, where another cannot run.
    let thread = std::thread::Builder::new().spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(wait)
    })?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn read_answer(profile: &str, answer: io::Result<Output>) -> Result<Credentials> {
    let install = "install a current version 2 of the AWS CLI, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    let name = text::quote(profile);
    let try_by_hand = format!(
        "run `aws sts get-caller-identity --profile {name}` to see why, or to enter an MFA code"
    );
    let (why, next) = match answer {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            (format!("did not finish within {}", show_duration(TIME_LIMIT)), try_by_hand)
        }
        Err(error) => (format!("could not be started: {error}"), install.into()),
        Ok(output) if output.status.success() => match parse(&output.stdout) {
            Some(credentials) => return Ok(credentials),
            None => ("did not print valid credentials".into(), try_by_hand),
        },
        Ok(output) => {
            let printed = String::from_utf8_lossy(&output.stderr).to_lowercase();
            if printed.contains("invalid choice") {
                ("is not in this version of the AWS CLI".into(), install.into())
            } else if printed.contains(" sso") {
                ("found no valid SSO login".into(), format!("run `aws sso login --profile {name}`"))
            } else {
                (format!("failed ({})", output.status), try_by_hand)
            }
        }
    };
    let message = format!(
        "there are no credentials for the AWS profile {profile}: `aws configure export-credentials` {why}"
    );
    Err(Failure::input(message, next))
}

fn parse(json: &[u8]) -> Option<Credentials> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Printed {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
        expiration: Option<String>,
    }
    let printed: Printed = serde_json::from_slice(json).ok()?;
    let credentials = Credentials {
        key_id: printed.access_key_id,
        secret: printed.secret_access_key,
        session_token: printed.session_token.filter(|token| !token.is_empty()),
        expiry: match printed.expiration {
            Some(expiration) => Some(Time::parse(&expiration)?),
            None => None,
        },
    };
    // These go into a header, and `object_store` panics on one that is not valid.
    let is_valid = |text: &String| !text.is_empty() && http::HeaderValue::from_str(text).is_ok();
    let are_valid = credentials.session_token.iter().chain([&credentials.key_id]).all(is_valid);
    are_valid.then_some(credentials)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expiring_at(expiration: &str) -> Option<Credentials> {
        let json = format!(
            r#"{{"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c", "Expiration": "{expiration}"}}"#
        );
        parse(json.as_bytes())
    }

    #[test]
    fn the_expiry_is_read_as_python_prints_it_and_is_never_dropped() {
        for text in ["1970-01-01T01:00:00+00:00", "1970-01-01T03:00:00.000000+02:00"] {
            assert_eq!(expiring_at(text).unwrap().expiry, Some(Time::from_secs(3600)));
        }
        assert!(expiring_at("soon").is_none());
    }

    #[test]
    fn the_command_runs_again_only_near_the_expiry_or_some_time_after_a_failure() {
        let for_an_hour = Ok(expiring_at("1970-01-01T01:00:00+00:00").unwrap());
        let for_ever = for_an_hour.clone().map(|key| Credentials { expiry: None, ..key });
        let failed = Err(Failure::input("no", "no"));
        for (answer, expected) in [
            (for_an_hour, vec![0, 3500, 9000]),
            (for_ever, vec![0]),
            (failed, vec![0, 3000, 3500, 9000]),
        ] {
            let mut cache = Cache::default();
            let mut ran_at = Vec::new();
            for second in [0, 1, 3000, 3500, 3501, 9000] {
                let fetch = || {
                    ran_at.push(second);
                    answer.clone()
                };
                assert_eq!(cache.get(|| Time::from_secs(second), fetch).is_ok(), answer.is_ok());
            }
            assert_eq!(ran_at, expected);
        }
    }

    #[cfg(unix)]
    #[test]
    fn a_command_that_never_ends_is_stopped() {
        let mut command = Command::new("sh");
        command.args(["-c", "sleep 1000 & wait"]);
        let answer = read_answer("work", run(command, Duration::from_millis(50)));
        assert!(answer.err().unwrap().message.contains("did not finish"));
    }
}
