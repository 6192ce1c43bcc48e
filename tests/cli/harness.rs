//! A scratch home, a project folder and simulated clouds for each test.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_gpudeploy");
pub const KEY: &str = "rpa_ACCOUNTKEY0123456789";
pub const VAST_KEY: &str = "vast0account0key0123456789";
/// Nothing listens there, so a call that should not be made fails at once.
pub const NOWHERE: &str = "http://127.0.0.1:9";

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(name: &str) -> String {
    repository("tests/fixtures").join(name).display().to_string()
}

/// What `.ci/install` put in place.
pub fn tool(path: &str) -> PathBuf {
    Path::new(&std::env::var("GPUDEPLOY_TEST_TOOLS").expect("run this test through .ci/run"))
        .join(path)
}

pub fn shared(path: &str) -> Value {
    serde_json::from_slice(
        &fs::read(repository("../shared").join(path))
            .expect("../shared should be beside the checkout"),
    )
    .unwrap()
}

/// Waits for a condition. The limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut test: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = test() {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(400), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code, code,
            "\nstdout: {:.3000}\nstderr: {:.3000}",
            self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "no `{words}` in:\n{}", self.stderr);
        self
    }

    /// Fails unless stdout is exactly one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A command that is still running, with its output in files.
pub struct Started {
    pub child: Child,
    output: [tempfile::NamedTempFile; 2],
}

/// Under `nohup`, children would inherit the ignoring of hang-ups. They do not inherit a handler that does nothing.
fn let_children_hear_hang_ups() {
    extern "C" fn nothing(_: libc::c_int) {}
    static ONCE: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler touches nothing.
    ONCE.call_once(|| unsafe {
        let before = libc::signal(libc::SIGHUP, nothing as *const () as libc::sighandler_t);
        if before != libc::SIG_IGN {
            libc::signal(libc::SIGHUP, before);
        }
    });
}

impl Started {
    pub fn new(command: &mut Command) -> Self {
        let_children_hear_hang_ups();
        let output = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let child = command
            .stdin(Stdio::null())
            .stdout(output[0].reopen().unwrap())
            .stderr(output[1].reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, output }
    }

    pub fn printed(&self) -> [String; 2] {
        self.output
            .each_ref()
            .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned())
    }

    #[track_caller]
    pub fn wait_for(&mut self, words: &str) -> &mut Self {
        eventually(words, || {
            let (has_exited, printed) =
                (self.child.try_wait().unwrap().is_some(), self.printed().concat());
            assert!(
                printed.contains(words) || !has_exited,
                "exited without saying `{words}`:\n{printed}"
            );
            printed.contains(words).then_some(())
        });
        self
    }

    pub fn signal(&mut self, which: Signal) -> &mut Self {
        signal(self.child.id(), which);
        self
    }

    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        let status = eventually("the command's end", || self.child.try_wait().unwrap());
        let [stdout, stderr] = self.printed();
        Ran { code: status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:.4000}", self.printed().concat());
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub struct World {
    root: tempfile::TempDir,
    simulators: Vec<Child>,
    pub env: Vec<(String, String)>,
}

impl World {
    /// No key, and no Runpod.
    pub fn offline() -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (home, cache) =
            (root.path().join("home"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        [&home, &cache, &root.path().join("project"), &root.path().join("outside")]
            .iter()
            .for_each(|folder| fs::create_dir_all(folder).unwrap());
        // The agent is packed once for all tests.
        std::os::unix::fs::symlink(cache, home.join("cache")).unwrap();
        let mut world = Self { root, simulators: Vec::new(), env: Vec::new() };
        for name in [
            "GPUDEPLOY_RUNPOD_URL",
            "GPUDEPLOY_RUNPOD_PROXY",
            "GPUDEPLOY_RUNPOD_S3_URL",
            "GPUDEPLOY_VAST_URL",
            "AWS_ENDPOINT_URL",
        ] {
            world.set(name, NOWHERE);
        }
        world
            .set("GPUDEPLOY_REGISTRY_MIRROR", "127.0.0.1:9")
            .set("UV_DEFAULT_INDEX", NOWHERE)
            .set("UV_HTTP_RETRIES", 0)
            .set("HF_ENDPOINT", NOWHERE);
        world
            .set("PATH", std::env::var("PATH").unwrap())
            .set("HOME", home.display())
            .set("GPUDEPLOY_HOME", home.display());
        world
    }

    pub fn new(scenario: Value) -> Self {
        Self::offline().with_runpod(scenario)
    }

    pub fn with_runpod(mut self, scenario: Value) -> Self {
        let endpoint = self.start_simulator("runpod", KEY, scenario);
        self.set("GPUDEPLOY_RUNPOD_URL", endpoint["api"].as_str().unwrap())
            .set("RUNPOD_API_KEY", KEY);
        self.set("GPUDEPLOY_RUNPOD_PROXY", endpoint["proxy"].as_str().unwrap());
        self
    }

    pub fn with_vast(mut self, scenario: Value) -> Self {
        let endpoint = self.start_simulator("vast", VAST_KEY, scenario);
        self.set("GPUDEPLOY_VAST_URL", endpoint["api"].as_str().unwrap())
            .set("VAST_API_KEY", VAST_KEY);
        self
    }

    fn start_simulator(&mut self, cloud: &str, key: &str, mut scenario: Value) -> Value {
        let scratch = self.root.path().join(if cloud == "runpod" { "pods" } else { cloud });
        (scenario["key"], scenario["journal"], scenario["scratch"]) =
            (json!(key), json!(true), json!(scratch));
        let mut child = self
            .command(&["internal", "simulator", cloud])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        writeln!(child.stdin.as_ref().unwrap(), "{scenario}").unwrap();
        let ready: Value = serde_json::from_str(
            &BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
        )
        .unwrap();
        self.simulators.push(child);
        assert!(
            ready["is_sandboxed"] == true || scenario["sandbox"] != true,
            "bubblewrap does not work here"
        );
        ready["endpoint"].clone()
    }

    /// Another machine with the same key.
    pub fn elsewhere(&self) -> Self {
        let mut other = Self::offline();
        other.env.extend(
            self.env
                .iter()
                .filter(|(name, _)| name.contains("RUNPOD") || name.contains("VAST"))
                .cloned(),
        );
        other
    }

    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.env.retain(|(other, _)| other != name);
        self.env.push((name.into(), value.to_string()));
        self
    }

    pub fn get(&self, name: &str) -> &str {
        &self.env.iter().find(|(other, _)| other == name).unwrap().1
    }

    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("project").join(name)
    }

    /// A path that both the test and an unsandboxed job can reach.
    pub fn outside(&self, name: &str) -> String {
        self.root.path().join("outside").join(name).display().to_string()
    }

    /// A shell command that returns once the test has called `open_gate`.
    pub fn gate(&self) -> String {
        format!("until [ -e '{}' ]; do sleep 0.05; done", self.outside("gate"))
    }

    pub fn open_gate(&self) {
        fs::write(self.outside("gate"), "").unwrap();
    }

    /// Returns once a job has made this file outside its pod.
    #[track_caller]
    pub fn wait_for_mark(&self, name: &str) {
        eventually(name, || fs::metadata(self.outside(name)).ok());
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.program(BINARY, args)
    }

    /// Any program, in the project's folder and with this world's variables alone.
    pub fn program(&self, name: &str, args: &[&str]) -> Command {
        let mut command = Command::new(name);
        command.args(args).env_clear().envs(self.env.iter().cloned()).current_dir(self.path(""));
        command
    }

    pub fn start(&self, args: &[&str]) -> Started {
        Started::new(&mut self.command(args))
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Ran {
        self.start(args).finish()
    }

    /// Starts a job on an L40S, with its outputs in `out` and its report as JSON.
    pub fn start_job(&self, command: &str, more: &[&str]) -> Started {
        self.start(
            &[&["--json", "--gpu-type", "L40S", "--into", "out", "--command", command], more]
                .concat(),
        )
    }

    #[track_caller]
    pub fn job(&self, command: &str, more: &[&str]) -> Ran {
        self.start_job(command, more).finish()
    }

    /// Starts a dev pod on an L40S, and returns its report.
    #[track_caller]
    pub fn dev(&self, more: &[&str]) -> Value {
        self.run(
            &[&["dev", "--detach", "--json", "--gpu-type", "L40S", "--into", "out"], more].concat(),
        )
        .exits(0)
        .json()
    }

    /// Runs a shell line in the project's folder. `$GPUDEPLOY` is the binary.
    #[track_caller]
    pub fn sh(&self, line: &str) -> Ran {
        Started::new(self.program("sh", &["-ec", line]).env("GPUDEPLOY", BINARY)).finish()
    }

    /// Runs a shell line on the last run's pod, and returns what it printed.
    #[track_caller]
    pub fn on_pod(&self, line: &str) -> String {
        self.run(&["exec", "last", "--", "sh", "-c", line]).exits(0).stdout
    }

    /// Makes every recorded run and validation look like one on real hardware, which no test can have.
    pub fn pretend_all_was_real(&self) {
        let ledger = rusqlite::Connection::open(self.home().join("ledger.sqlite")).unwrap();
        let choices = r#"UPDATE evidence SET subject = replace(subject, ' true', ' false'), finding = replace(finding, '"simulated":true', '"simulated":false')"#;
        ledger.execute(choices, []).unwrap();
        for table in ["runs", "validations"] {
            ledger.execute(&format!(r#"UPDATE {table} SET record = replace(record, '"simulated":true', '"simulated":false')"#), []).unwrap();
        }
    }

    /// Fails if any file of gpudeploy's own, or beside the outputs, holds the secret.
    #[track_caller]
    pub fn assert_nowhere(&self, secret: &str) {
        let folders = [self.home(), self.path("out"), self.path("gpudeploy-runs")];
        for file in folders.iter().flat_map(|folder| files_under(folder)) {
            let content = fs::read(&file).unwrap_or_default();
            assert!(
                memchr::memmem::find(&content, secret.as_bytes()).is_none(),
                "{} holds it",
                file.display()
            );
        }
        assert!(!json!(self.journal()).to_string().contains(secret), "it was sent to the provider");
    }

    pub fn post(&self, path: &str, body: &Value) -> reqwest::blocking::Response {
        client()
            .post(format!("{}{path}", self.get("GPUDEPLOY_RUNPOD_URL")))
            .bearer_auth(KEY)
            .json(body)
            .send()
            .unwrap()
    }

    /// Controls the simulated Runpod, or in a world without one the simulated Vast.
    pub fn control(&self, order: Value) -> Value {
        if self.get("GPUDEPLOY_RUNPOD_URL") == NOWHERE {
            return self.control_vast(order);
        }
        self.post("/control", &order).error_for_status().unwrap().json().unwrap()
    }

    pub fn control_vast(&self, order: Value) -> Value {
        let request = client().post(format!("{}/control", self.get("GPUDEPLOY_VAST_URL")));
        request
            .bearer_auth(VAST_KEY)
            .json(&order)
            .send()
            .unwrap()
            .error_for_status()
            .unwrap()
            .json()
            .unwrap()
    }

    /// Every pod that ever was, as its cloud knows it.
    pub fn pods(&self) -> Vec<Value> {
        serde_json::from_value(self.control(json!("state"))["pods"].take()).unwrap()
    }

    pub fn journal(&self) -> Vec<Value> {
        serde_json::from_value(self.control(json!("state"))["journal"].take()).unwrap()
    }

    pub fn creates(&self) -> Vec<Value> {
        self.journal()
            .into_iter()
            .filter(|call| call["method"] == "POST" && call["path"] == "/v2/pods")
            .map(|mut call| call["request"].take())
            .collect()
    }

    #[track_caller]
    pub fn assert_no_pod_is_left(&self) {
        assert!(self.pods().iter().all(|pod| pod["is_deleted"] == true), "a pod is left");
    }

    /// Returns the pods once none of them bills.
    #[track_caller]
    pub fn wait_until_nothing_bills(&self) -> Vec<Value> {
        eventually("the end of all pods", || {
            Some(self.pods()).filter(|pods| {
                !pods.is_empty() && pods.iter().all(|pod| !pod["ended_at"].is_null())
            })
        })
    }

    /// Those that still hold their lock, so that a process id is never stale.
    pub fn guardians(&self) -> Vec<u32> {
        let files = fs::read_dir(self.home().join("runs"))
            .into_iter()
            .flatten()
            .map(|run| run.unwrap().path().join("guardian.pid"));
        let is_held =
            |path: &PathBuf| fs::File::open(path).is_ok_and(|file| file.try_lock_shared().is_err());
        files
            .filter_map(|path| {
                fs::read_to_string(&path).ok()?.parse().ok().filter(|_| is_held(&path))
            })
            .collect()
    }

    /// As when the laptop is shut.
    pub fn kill_guardian(&self) {
        signal(eventually("a guardian", || self.guardians().pop()), Signal::KILL);
        eventually("its death", || self.guardians().is_empty().then_some(()));
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.guardians().into_iter().for_each(|pid| signal(pid, Signal::KILL));
        for mut simulator in self.simulators.drain(..) {
            signal(simulator.id(), Signal::TERM);
            let _ = simulator.wait();
        }
    }
}

pub fn client() -> reqwest::blocking::Client {
    reqwest::blocking::Client::builder()
        .no_proxy()
        .user_agent("tests")
        .tls_certs_only([])
        .build()
        .unwrap()
}

/// `host=passed smoke=failed …`
pub fn stages(report: &Value) -> String {
    let word = |stage: &Value| {
        format!("{}={}", stage["name"].as_str().unwrap(), stage["status"].as_str().unwrap())
    };
    report["stages"].as_array().unwrap().iter().map(word).collect::<Vec<_>>().join(" ")
}

/// Runs the cases side by side, since most of their time is spent waiting.
pub fn each<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let cases = std::sync::Mutex::new(cases.into_iter().collect::<Vec<_>>());
    let next = || cases.lock().unwrap().pop();
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| std::iter::from_fn(next).for_each(&test)))
    });
}

/// Every file under a folder, by its path.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .filter(|path| !path.is_symlink());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// A folder with links to these programs alone, as the `PATH` of a bare image.
pub fn only_tools(world: &World, more: &[&str]) -> String {
    let (folder, basics) = (
        world.outside("bin"),
        "sh date sleep mkdir chmod rm mv cat tar gzip sha256sum base64 true",
    );
    fs::create_dir_all(&folder).unwrap();
    for name in basics.split(' ').chain(more.iter().copied()) {
        let found = ["/usr/bin", "/bin"]
            .map(|bin| Path::new(bin).join(name))
            .into_iter()
            .find(|path| path.exists());
        std::os::unix::fs::symlink(
            found.unwrap_or_else(|| panic!("{name} is not installed")),
            Path::new(&folder).join(name),
        )
        .unwrap();
    }
    folder
}

/// Bytes that nothing on the way can compress or guess.
pub fn noise(size: usize) -> Vec<u8> {
    let mut data = vec![0; size];
    blake3::Hasher::new().update(&size.to_le_bytes()).finalize_xof().fill(&mut data);
    data
}

/// The names of the files under a folder, in order, without those that gpudeploy leaves beside the outputs.
pub fn names_under(folder: &Path) -> Vec<String> {
    let name = |file: &PathBuf| file.strip_prefix(folder).unwrap().display().to_string();
    let mut names: Vec<String> = files_under(folder).iter().map(name).collect();
    names.retain(|name| {
        !["SIMULATED.txt", "gpudeploy-run.json", ".gitignore"]
            .iter()
            .any(|ours| name.ends_with(ours))
    });
    names.sort();
    names
}

/// The paths in a report's `unsaved`.
pub fn unsaved(report: &Value) -> Vec<&str> {
    report["unsaved"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file["path"].as_str().unwrap())
        .collect()
}
