//! `ssh-config`: prints the settings with which OpenSSH reaches a run's pod.

use serde_json::json;

use crate::cli::Context;
use crate::cli::ui::output::Output;
use crate::run::viewer::ssh;
use crate::util::text::simulated_mark;
use crate::util::{OrFail, Result, text};

/// The arguments of `ssh-config`.
#[derive(clap::Args)]
pub struct Args {
    /// The run: its id, a unique prefix of the id, its name, or `last`
    #[arg(default_value = "last")]
    run: String,
    /// Be the block's ProxyCommand. Users keep that line in their files, so it must go on working
    #[arg(long, hide = true)]
    proxy: bool,
}

/// OpenSSH gives the line to a shell, after it has replaced what starts with `%`.
fn word(text: &str) -> String {
    let text = text.replace('%', "%%");
    if cfg!(windows) { format!("\"{text}\"") } else { text::quote(&text) }
}

pub async fn run(context: &Context, args: Args) -> Result<Output> {
    let handle = context.find(&args.run)?.handle;
    let pod = handle.viewer().enter_pod();
    if args.proxy {
        let pod = pod?;
        // OpenSSH hangs up on this process as it exits, and the pod's streams must still be closed.
        let _caught = crate::cli::ui::signals::listen();
        let served =
            ssh::serve(pod.link.clone(), tokio::io::join(tokio::io::stdin(), tokio::io::stdout()));
        handle.viewer().while_pod_lives(&pod, served).await?;
        return Ok(Output::new(json!({}), ""));
    }
    let run = handle.run();
    if !run.is_open() {
        pod?;
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let host = format!(
        "gpudeploy-{}",
        run.name.as_ref().unwrap_or(&run.id).replace(|c| !is_plain(c), "-")
    );
    // By its name, so that the block also leads to the next run of that name.
    let by_name =
        run.name.clone().filter(|name| name.chars().all(is_plain) && !name.starts_with('-'));
    let wanted = by_name.filter(|name| {
        context.ledger().and_then(|ledger| ledger.find(name)).is_ok_and(|found| found.id == run.id)
    });
    let program = std::env::current_exe()
        .or_fail("gpudeploy cannot find its own file", "start it by its path")?;
    // An editor that is started from the desktop does not have this shell's variables.
    let home = std::env::var_os("GPUDEPLOY_HOME").filter(|_| cfg!(unix));
    let home =
        home.map(|_| format!("env GPUDEPLOY_HOME={} ", word(&context.home.data.to_string_lossy())));
    let lines = [
        format!(
            "# Run {}{}. The connection goes through gpudeploy, which holds the run's token, so no SSH key is used.",
            run.id,
            simulated_mark(run.simulated)
        ),
        format!("Host {host}"),
        "  User root".into(),
        format!(
            "  ProxyCommand {}{} ssh-config --proxy {}",
            home.unwrap_or_default(),
            word(&program.to_string_lossy()),
            wanted.as_ref().unwrap_or(&run.id)
        ),
        "  StrictHostKeyChecking no".into(),
        format!("  UserKnownHostsFile {}", if cfg!(windows) { "NUL" } else { "/dev/null" }),
        "  CheckHostIP no".into(),
        "  LogLevel ERROR".into(),
    ];
    let config = lines.join("\n");
    Ok(Output::verbatim(
        json!({ "run": run.id, "simulated": run.simulated, "host": host, "config": config }),
        config,
    ))
}
