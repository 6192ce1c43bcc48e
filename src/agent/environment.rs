//! Builds the environment variables of the checks and the job, and makes sure that they lead to a working `libcuda`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::probe;
use crate::checks::observed::{Host, ProbeFailure, Probed};
use crate::cuda::status::{COMPAT_NOT_SUPPORTED, DRIVER_MISMATCH, STUB_LIBRARY, SYSTEM_NOT_READY};
use crate::protocol::{Job, PRIVATE_URLS_VARIABLE, TOKEN_HASH_VARIABLE};
use crate::util::os;
use crate::util::time::secs;

/// The environment variables of a process.
pub type Environment = BTreeMap<OsString, OsString>;

/// The variables in which a cloud gives a pod an API key. A job does not inherit them, and their values are masked
/// in its output. Add each new cloud's variable here: a test in `provider/registry.rs` checks that none is missing.
pub const CLOUD_KEY_VARIABLES: &[&str] = &["RUNPOD_API_KEY", "VAST_API_KEY", "CONTAINER_API_KEY"];

pub const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
const NVIDIA_ENTRYPOINT: &str = "/opt/nvidia/nvidia_entrypoint.sh";
/// Where container runtimes mount the host's driver.
const HOST_DRIVER_DIRS: [&str; 4] =
    ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/local/nvidia/lib64", "/usr/lib/wsl/lib"];
const DRIVER_LIBRARIES: [&str; 3] =
    ["libcuda.so", "libnvidia-ptxjitcompiler.so", "libnvidia-nvvm.so"];

/// The pod's own environment without its keys, overridden by the job's variables.
pub fn for_job(variables: &BTreeMap<String, String>) -> Environment {
    let is_key = |name: &OsString| {
        [TOKEN_HASH_VARIABLE, PRIVATE_URLS_VARIABLE]
            .iter()
            .chain(CLOUD_KEY_VARIABLES)
            .any(|key| name == key)
    };
    let own = std::env::vars_os().filter(|(name, _)| !is_key(name));
    own.chain(variables.iter().map(|(name, value)| (name.into(), value.into()))).collect()
}

/// With `--cache`, moves the caches of Hugging Face and uv to the volume. The job's own variables win.
pub fn add_caches(environment: &mut Environment, job: &Job) {
    let Some(cache) = &job.cache else { return };
    // uv cannot make hard links from another disk.
    let ours = [
        ("HF_HOME", format!("{cache}/huggingface")),
        ("UV_CACHE_DIR", format!("{cache}/uv")),
        ("UV_LINK_MODE", "copy".into()),
    ];
    let ours = ours.into_iter().filter(|(name, _)| !job.env.contains_key(*name));
    environment.extend(ours.map(|(name, value)| (name.into(), value.into())));
}

/// Puts the job's virtual environment first on `PATH`. Packages go there when they cannot go into the image's Python.
pub fn add_venv(environment: &mut Environment, venv: &Path) {
    let mut path = venv.join("bin").into_os_string();
    path.extend(
        environment.get(OsStr::new("PATH")).into_iter().flat_map(|rest| [OsStr::new(":"), rest]),
    );
    environment.insert("PATH".into(), path);
    environment.extend(
        ["GPUDEPLOY_VENV", "UV_PROJECT_ENVIRONMENT"].map(|name| (name.into(), venv.into())),
    );
}

/// Adds what activating the job's conda environment sets, which the installer saved. The job's own variables win.
pub fn activate_conda(
    environment: &mut Environment,
    prefix: &Path,
    own: &BTreeMap<String, String>,
) {
    let saved = std::fs::read(prefix.join("gpudeploy-activation.json")).unwrap_or_default();
    let variables: BTreeMap<String, String> = serde_json::from_slice(&saved).unwrap_or_default();
    let ours = variables.into_iter().filter(|(name, _)| !own.contains_key(name));
    environment.extend(ours.map(|(name, value)| (name.into(), value.into())));
}

/// NVIDIA's images put their toolkit on the library path, where its cuBLAS hides the one that torch's wheel was built for.
/// Other programs still find the toolkit, since those images also list it in ld.so.conf.
pub fn drop_toolkit_libraries(environment: &mut Environment) {
    let Some(path) = environment.get_mut(OsStr::new(LIBRARY_PATH)) else { return };
    let is_toolkit = |folder: &PathBuf| {
        folder.to_string_lossy().starts_with("/usr/local/cuda") && folder.ends_with("lib64")
    };
    let kept: Vec<PathBuf> =
        std::env::split_paths(path).filter(|folder| !is_toolkit(folder)).collect();
    *path = std::env::join_paths(kept).unwrap_or_default();
}

/// NGC images set up forward compatibility in their entrypoint, which our bootstrap replaces.
/// It is run once and what it exports is kept, so that its banner stays out of the job's output.
pub async fn through_entrypoint(environment: Environment) -> Environment {
    const MARK: &[u8] = b"\0gpudeploy\0";
    if !Path::new(NVIDIA_ENTRYPOINT).exists() {
        return environment;
    }
    let mut command = tokio::process::Command::new(NVIDIA_ENTRYPOINT);
    command
        .args(["/bin/sh", "-c", r"printf '\0gpudeploy\0'; exec env -0"])
        .env_clear()
        .envs(&environment);
    let output =
        tokio::time::timeout(secs(60), command.stdin(Stdio::null()).kill_on_drop(true).output())
            .await;
    let output = output
        .ok()
        .and_then(Result::ok)
        .filter(|output| output.status.success())
        .map(|output| output.stdout)
        .unwrap_or_default();
    let Some(start) = memchr::memmem::find(&output, MARK) else { return environment };
    let pair = |entry: &[u8]| {
        let (name, value) = entry.split_at(memchr::memchr(b'=', entry)?);
        Some((os::os_string(name.into()), os::os_string(value[1..].into())))
    };
    output[start + MARK.len()..].split(|&byte| byte == 0).filter_map(pair).collect()
}

/// Runs the host check, and repairs `environment` if that helps. Errors 803 and 804 usually come from the image's
/// compat folder and not from the host, so the host's own `libcuda` is tried before the check fails.
pub async fn check_host_with_repair(environment: &mut Environment, scratch: &Path) -> Probed<Host> {
    let mut observed = probe::host(environment).await;
    for _ in 0..3 {
        if matches!(observed, Err(ProbeFailure::Cuda { code: SYSTEM_NOT_READY, .. })) {
            tokio::time::sleep(secs(5)).await;
            observed = probe::host(environment).await;
        }
    }
    let Err(ProbeFailure::Cuda {
        code: code @ (STUB_LIBRARY | DRIVER_MISMATCH | COMPAT_NOT_SUPPORTED),
        ..
    }) = observed
    else {
        return observed;
    };
    let repaired = with_host_driver(environment, scratch);
    let Ok(host) = probe::host(&repaired).await else { return observed };
    let path = repaired.get(OsStr::new(LIBRARY_PATH)).cloned().unwrap_or_default();
    let repair = format!(
        "a compat or stub libcuda failed with error {code}; the host's own works, with {LIBRARY_PATH}={}",
        path.display()
    );
    *environment = repaired;
    Ok(Host { repair: Some(repair), ..host })
}

fn with_host_driver(environment: &Environment, scratch: &Path) -> Environment {
    let current = environment.get(OsStr::new(LIBRARY_PATH)).cloned().unwrap_or_default();
    let is_suspect = |folder: &PathBuf| {
        folder.iter().any(|part| {
            ["compat", "stubs"].iter().any(|word| part.to_string_lossy().ends_with(word))
        })
    };
    let mut folders: Vec<PathBuf> = std::env::split_paths(&current)
        .filter(|folder| !is_suspect(folder) && *folder != Path::new(""))
        .collect();
    // ld.so.conf may put the compat folder first too. Linking only the driver's files leaves every other library as it was.
    let has_driver = |folder: &Path| folder.join("libcuda.so.1").exists();
    let host = HOST_DRIVER_DIRS.iter().map(Path::new).find(|folder| has_driver(folder));
    if let Some(host) = host.filter(|_| !folders.iter().any(|folder| has_driver(folder))) {
        let links = scratch.join("host-driver");
        let _ = std::fs::create_dir_all(&links);
        for file in std::fs::read_dir(host).into_iter().flatten().flatten() {
            if DRIVER_LIBRARIES
                .iter()
                .any(|start| file.file_name().to_string_lossy().starts_with(start))
            {
                let _ = os::symlink(file.path(), links.join(file.file_name()));
            }
        }
        folders.insert(0, links);
    }
    let mut repaired = environment.clone();
    repaired.insert(LIBRARY_PATH.into(), std::env::join_paths(folders).unwrap_or_default());
    repaired
}
