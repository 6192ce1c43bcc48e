//! Rehearsals in real containers, and the helpers for them. `.ci/roots` builds the images.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// As nvidia/cuda's base image: apt, and no Python, compiler or libgomp.
pub const BARE: &str = "localhost/bare";
/// As runpod/base: Python 3.12, uv, gcc, CMake, git and nvcc.
pub const TOOLS: &str = "localhost/tools";
/// As runpod/pytorch, with PyTorch for the CPU.
pub const TORCH: &str = "localhost/torch";

const ENGINE: &str = "GPUDEPLOY_CONTAINER_ENGINE";
const STATE: &str = "GPUDEPLOY_TEST_PODMAN";

/// A podman that has the roots, and no other test's containers.
pub struct Podman {
    state: tempfile::TempDir,
}

impl Podman {
    /// Makes it the world's engine.
    pub fn for_world(world: &mut World) -> Self {
        // podman limits the length of this path.
        let state = tempfile::tempdir_in("/tmp").unwrap();
        world.set(ENGINE, tool("containers/bin/podman").display());
        world.set(STATE, state.path().display());
        Self { state }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(tool("containers/bin/podman"));
        command.args(args).env(STATE, self.state.path());
        command
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        Started::new(&mut self.command(args)).finish().exits(0).stdout
    }

    /// Makes an image of `base`, with these further lines of a Dockerfile.
    pub fn build(&self, name: &str, base: &str, lines: &str) {
        let folder = tempfile::tempdir().unwrap();
        let dockerfile = format!("FROM {base}\nLABEL test=1\n{lines}");
        fs::write(folder.path().join("Dockerfile"), dockerfile).unwrap();
        let folder = folder.path().to_str().unwrap();
        self.run(&["build", "--pull-never", "--network=host", "-t", name, folder]);
    }

    /// Gives a root the name of an image on Docker Hub, such as one of the catalog's.
    pub fn stand_in(&self, image: &str, root: &str) {
        self.build(&format!("docker.io/{image}"), root, "");
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        let _ = self.command(&["rm", "--all", "--force", "--time=0"]).output();
    }
}

/// A world with no Runpod, whose rehearsals can use the roots.
pub struct WithPodman {
    world: World,
    pub podman: Podman,
}

impl std::ops::Deref for WithPodman {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl std::ops::DerefMut for WithPodman {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl WithPodman {
    pub fn new() -> Self {
        let mut world = World::offline();
        let podman = Podman::for_world(&mut world);
        Self { world, podman }
    }

    /// As `World::start_job`, in a container of `root`.
    pub fn start_in(&self, root: &str, command: &str, more: &[&str]) -> Started {
        self.start_job(command, &[&["--rehearse-image", root], more].concat())
    }

    #[track_caller]
    pub fn job_in(&self, root: &str, command: &str, more: &[&str]) -> Ran {
        self.start_in(root, command, more).finish()
    }

    pub fn stand_in(&self, image: &str, root: &str) {
        self.podman.stand_in(image, root);
    }

    /// How many there are, running or not.
    pub fn containers(&self) -> usize {
        self.podman.run(&["ps", "--all", "--quiet"]).lines().count()
    }

    /// Lets pip and uv install this package, here and in a rehearsal. `code` is its one module.
    pub fn publish_wheel(&mut self, name: &str, version: &str, code: &str) {
        let folder = self.outside("index");
        write_wheel(&Path::new(&folder).join(name), name, version, code);
        let files = files_under(&Path::new(&folder).join(name));
        let wheels = files.iter().filter(|file| file.extension().is_some_and(|end| end == "whl"));
        let link = |wheel: &std::path::PathBuf| {
            format!("<a href=\"{0}\">{0}</a>\n", wheel.file_name().unwrap().display())
        };
        let page: String = wheels.map(link).collect();
        fs::write(format!("{folder}/{name}/index.html"), page).unwrap();
        let index = format!("file://{folder}");
        self.set("UV_DEFAULT_INDEX", &index).set("PIP_INDEX_URL", &index);
    }

    /// Returns an image like `root`, whose apt sees only these packages, on loopback.
    /// Each is a name and the script that it installs as /usr/bin/NAME.
    pub fn root_with_debs(&self, root: &str, packages: &[(&str, &str)]) -> String {
        let folder = self.outside("debs");
        let mut index = String::new();
        for (name, script) in packages {
            let control = format!(
                "Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: test\n"
            );
            self.write(&format!("../outside/debs/{name}/DEBIAN/control"), &control);
            write_script(Path::new(&format!("{folder}/{name}/usr/bin/{name}")), script);
            let mut pack = Command::new("dpkg-deb");
            Started::new(pack.args(["--build", name]).current_dir(&folder)).finish().exits(0);
            let deb = fs::read(format!("{folder}/{name}.deb")).unwrap();
            let digest = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&deb));
            index += &format!(
                "{control}Filename: {name}.deb\nSize: {}\nSHA256: {digest}\n\n",
                deb.len()
            );
        }
        fs::write(format!("{folder}/Packages"), index).unwrap();
        let address = crate::http::serve(move |head| {
            let name = head[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            match fs::read(format!("{folder}/{name}")) {
                Ok(content) => ("200 OK".into(), content),
                Err(_) => ("404 Not Found".into(), Vec::new()),
            }
        });
        let image = format!("{root}-with-debs");
        let source = format!("RUN echo 'deb [trusted=yes] {address} ./' >/etc/apt/sources.list");
        self.podman.build(&image, root, &source);
        image
    }
}

fn write_script(path: &Path, script: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Written by a child, since a file that this process has open for writing cannot be run by another test's child.
    let mut write = Command::new("sh");
    write.args(["-c", r#"printf '#!/bin/sh\n%s\n' "$2" >"$1""#, "sh"]).arg(path).arg(script);
    assert!(write.status().unwrap().success());
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

pub fn write_wheel(folder: &Path, name: &str, version: &str, code: &str) {
    fs::create_dir_all(folder).unwrap();
    let stem = format!("{}-{version}", name.replace('-', "_"));
    let module = format!("{}.py", name.replace('-', "_"));
    let metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
    let tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n";
    let files = [
        (format!("{stem}.dist-info/METADATA"), metadata),
        (format!("{stem}.dist-info/WHEEL"), tags.into()),
        (format!("{stem}.dist-info/RECORD"), format!("{module},,\n")),
        (module, code.into()),
    ];
    let file = fs::File::create(folder.join(format!("{stem}-py3-none-any.whl"))).unwrap();
    let mut wheel = zip::ZipWriter::new(file);
    for (path, content) in files {
        wheel.start_file(path, zip::write::SimpleFileOptions::default()).unwrap();
        wheel.write_all(content.as_bytes()).unwrap();
    }
    wheel.finish().unwrap();
}

#[test]
#[ignore = "needs podman"]
fn the_job_runs_in_the_image_and_everything_says_that_it_is_simulated() {
    let mut world = WithPodman::new();
    world.set("HF_TOKEN", "stays-here").set("HF_ENDPOINT", "http://127.0.0.1:9/it's $here");
    let job = r#"! command -v python3 && printf %s "$GPUDEPLOY_SIMULATED_IMAGE $HF_ENDPOINT $HF_TOKEN" >seen"#;
    let ran = world.job_in(BARE, job, &["--output", "seen"]).exits(0);
    let report = ran.says("in a podman container of localhost/bare").says("SIMULATED run").json();
    assert_eq!(report["simulated"], true);
    assert_eq!(report["rehearsal_image"], BARE);
    assert_eq!(world.read("out/seen"), "1 http://127.0.0.1:9/it's $here ");
    assert_eq!(world.containers(), 0);
}

#[test]
#[ignore = "needs podman"]
fn the_roots_hold_what_the_catalogs_images_do_and_no_more() {
    let world = WithPodman::new();
    let questions = [
        ("command -v apt-get", [true, true, true]),
        ("command -v python3 || command -v gcc", [false, true, true]),
        ("ldconfig -p | grep libgomp", [false, true, true]),
        (
            "python -V | grep 3.12 && python3.10 -V && python3.11 -V && python3.13 -V",
            [false, true, true],
        ),
        (
            "for p in pip uv g++ make cmake git curl; do command -v $p || exit; done",
            [false, true, true],
        ),
        (
            "echo '__global__ void k() {} int main() {}' >k.cu && nvcc k.cu && ./a.out",
            [false, true, true],
        ),
        (
            "command -v conda || command -v micromamba || command -v cargo || command -v ninja",
            [false; 3],
        ),
        ("python3 -c 'import hf_transfer'", [false; 3]),
        ("python3 -c 'import numpy'", [false, false, true]),
        (
            "command -v torchrun && python3 -c 'import torch, torchvision, torchaudio'",
            [false, false, true],
        ),
        ("uv pip show --system torch | grep 'Version: 2.8.0'", [false, false, true]),
    ];
    let ask = |(question, _): &(&str, _)| {
        format!("({question}) >/dev/null 2>&1 && echo true || echo false\n")
    };
    let script: String = questions.iter().map(ask).collect();
    for (index, root) in [BARE, TOOLS, TORCH].into_iter().enumerate() {
        let answers =
            world.podman.run(&["run", "--rm", "--network=host", root, "sh", "-c", &script]);
        let answers: Vec<bool> = answers.lines().map(|line| line == "true").collect();
        assert_eq!(answers, questions.map(|(_, expected)| expected[index]), "{root}");
    }
}

#[test]
#[ignore = "needs podman and uv"]
fn apt_and_pip_install_from_the_sources_that_the_users_variables_name() {
    let mut world = WithPodman::new();
    world.set("PATH", crate::python::path_with_uv());
    let root = world.root_with_debs(TOOLS, &[("greet", "echo from-apt")]);
    world.publish_wheel("by-uv", "1.0", "print('from-uv')");
    world.publish_wheel("by-pip", "1.0", "print('from-pip')");
    world.write("requirements.txt", "by-uv");
    let job = "apt-get update -qq && apt-get install -y greet && pip install by-pip && \
               { greet; python3 -c 'import by_uv, by_pip'; } >seen";
    world.job_in(&root, job, &["--requirements", "requirements.txt", "--output", "seen"]).exits(0);
    assert_eq!(world.read("out/seen"), "from-apt\nfrom-uv\nfrom-pip\n");
}

/// The parent of the script that keeps this world's container.
fn simulator_of(world: &WithPodman) -> u32 {
    let name = world.podman.run(&["ps", "--format={{.Names}}"]);
    let parent_of_keeper = |process: fs::DirEntry| {
        let words = String::from_utf8(fs::read(process.path().join("cmdline")).ok()?).ok()?;
        let status = fs::read_to_string(process.path().join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
        let is_simulator =
            fs::read(format!("/proc/{parent}/cmdline")).ok()?.ends_with(b"simulator\0runpod\0");
        (is_simulator && words.contains(name.trim())).then(|| parent.parse().unwrap())
    };
    fs::read_dir("/proc").unwrap().flatten().find_map(parent_of_keeper).unwrap()
}

#[test]
#[ignore = "needs podman"]
fn no_container_outlives_its_run() {
    let job = "echo at' 'work; until [ -e /v/done ]; do sleep 0.1; done";
    each(["ctrl-c", "down", "detached", "client killed", "simulator killed"], |ending| {
        let world = WithPodman::new();
        let volume = world.outside("");
        let mut args = vec!["--volume", "data:/v", "--rehearse-volume", &volume];
        args.extend(["down", "detached"].contains(&ending).then_some("--detach"));
        let mut client = world.start_in(BARE, job, &args);
        if args.contains(&"--detach") {
            client.finish().exits(0);
        } else {
            client.wait_for("at work");
        }
        assert_eq!(world.containers(), 1, "{ending}");
        match ending {
            "ctrl-c" => drop(client.signal(Signal::INT).finish().exits(130)),
            "down" => drop(world.run(&["down", "last"]).exits(0)),
            "simulator killed" => signal(simulator_of(&world), Signal::KILL),
            _ => {
                client.signal(Signal::KILL);
                fs::write(world.outside("done"), "").unwrap();
            }
        }
        if ["ctrl-c", "down"].contains(&ending) {
            assert_eq!(world.containers(), 0, "{ending}");
        }
        eventually(ending, || (world.containers() == 0).then_some(()));
    });
}

#[test]
#[ignore = "needs podman"]
fn a_kept_container_is_reused_only_as_what_it_is() {
    let world = WithPodman::new();
    world.job_in(BARE, "touch /etc/mark; false", &["--keep-on-failure", "10m"]).exits(1);
    world.job_in(TOOLS, "true", &["--reuse"]).exits(2).says("runs localhost/bare, and not");
    let report = world.job("test -e /etc/mark", &["--rehearse", "--reuse"]).exits(0).json();
    assert_eq!(report["rehearsal_image"], BARE);
    assert_eq!(world.containers(), 0);

    world.job("false", &["--rehearse", "--keep-on-failure", "10m"]).exits(1);
    world.job_in(BARE, "true", &["--reuse"]).exits(2).says("is not a container");
    world.run(&["down", "last"]).exits(0);
}

#[test]
#[ignore = "needs podman and an S3 server"]
fn a_volume_a_port_and_a_store_on_loopback_all_work() {
    let mut world = WithPodman::new();
    world.set("AWS_ENDPOINT_URL", std::env::var("GPUDEPLOY_TEST_S3").unwrap());
    world.set("AWS_ACCESS_KEY_ID", "test").set("AWS_SECRET_ACCESS_KEY", "test-secret-key");
    world.write("my: data/index.html", "from the volume");
    let free_port =
        || std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (here, there) = (free_port(), free_port());
    let job = format!(
        "python3 -u -m http.server -b 127.0.0.1 -d /data {there} & \
         until [ -e /data/done ]; do sleep 0.1; done; echo saved >model; echo written >/data/new"
    );
    let port = format!("{here}:{there}");
    let volume = ["--volume", "data:/data", "--rehearse-volume", "my: data"];
    let more = ["--port", &port, "--store", "s3://results/containers", "--output", "model"];
    let mut client = world.start_in(TOOLS, &job, &[&volume[..], &more].concat());
    client.wait_for("Serving HTTP");
    let page = crate::harness::client().get(format!("http://127.0.0.1:{here}")).send().unwrap();
    assert_eq!(page.text().unwrap(), "from the volume");
    world.write("my: data/done", "");
    client.finish().exits(0).says("the pod can write, read and delete there");
    assert_eq!(world.read("my: data/new"), "written\n");
    assert_eq!(world.read("out/model"), "saved\n");
}

#[test]
#[ignore = "needs podman"]
fn sweep_validate_and_selftest_rehearse_in_containers_too() {
    let job = "test $GPUDEPLOY_SIMULATED_IMAGE = 1 && echo loss={lr}";
    let commands: [&[&str]; 3] = [
        &["sweep", "--gpu-type", "L40S", "--command", job, "--param", "lr=1,2", "--max-cost", "5"],
        &["validate", "--from", "A6000", "--to", "L40S", "--command", job, "--param", "lr=1"],
        &["selftest"],
    ];
    each(commands, |command| {
        let world = WithPodman::new();
        let ran = world.run(&[command, &["--json", "--rehearse-image", BARE]].concat());
        assert_eq!(ran.json()["simulated"], true, "{ran:?}");
        let runs = world.run(&["ps", "--all", "--json"]).exits(0).json();
        let runs = runs["runs"].as_array().unwrap();
        let is_good = |run: &Value| run["rehearsal_image"] == BARE && run["state"] == "succeeded";
        assert!(runs.len() > 1 && runs.iter().all(is_good), "{runs:?}\n{ran:?}");
        assert_eq!(world.containers(), 0);
    });
}

#[test]
#[ignore = "needs podman and a registry"]
fn the_planned_image_is_pulled_once_and_a_missing_one_is_explained() {
    let mut world = WithPodman::new();
    let registry = std::env::var("GPUDEPLOY_TEST_REGISTRY").unwrap();
    let config = world.outside("registries.conf");
    let mirror = format!(
        "[[registry]]\nprefix = 'docker.io'\nlocation = '{registry}/hub'\ninsecure = true\n"
    );
    fs::write(&config, mirror).unwrap();
    world.set("CONTAINERS_REGISTRIES_CONF", config);
    let rehearse = || world.job("test -e /etc/debian_version", &["--rehearse-image"]);
    let missing = rehearse().exits(2).says("podman could not pull docker.io/").json();
    assert_eq!((&missing["cause"], &missing["pods"]), (&json!("image-pull-failed"), &json!([])));
    world.job_in("localhost/none", "true", &[]).exits(2).says("has no image called localhost/none");

    let plan = ["plan", "--json", "--rehearse-image", "--gpu-type", "L40S", "--command"];
    let plan = world.run(&[&plan[..], &["test -e /etc/debian_version"]].concat()).exits(0).json();
    let image = plan["candidates"][0]["image"].as_str().unwrap();
    world.podman.run(&["push", "--tls-verify=false", BARE, &format!("{registry}/hub/{image}")]);
    let report = rehearse().exits(0).says("Pulling docker.io/").json();
    assert_eq!(report["rehearsal_image"], format!("docker.io/{image}"));
    assert!(!rehearse().exits(0).stderr.contains("Pulling"));
}

#[test]
#[ignore = "needs podman"]
fn an_image_that_cannot_start_is_refused_before_the_run() {
    let world = WithPodman::new();
    world.podman.build("localhost/no-shell", BARE, "RUN rm /bin/sh");
    let ran = world.job_in("localhost/no-shell", "true", &[]).exits(2);
    assert_eq!(ran.says("could not start /bin/sh").json()["cause"], "image-unusable");
    assert_eq!(world.containers(), 0);
}

#[test]
#[ignore = "needs podman"]
fn a_container_that_the_engine_cannot_start_fails_at_once_with_the_engines_reason() {
    let world = WithPodman::new();
    // A folder cannot be mounted on a file.
    let ran = world.job_in(BARE, "true", &["--volume", "data:/etc/debian_version"]).exits(4);
    assert_eq!(ran.says("/etc/debian_version").json()["cause"], "container-refused");
    assert_eq!(world.containers(), 0);
}

/// A simulated Runpod whose hosts start their pods with these options.
fn on_hosts_with(root: &str, changes: &str, options: &[&str]) -> WithPodman {
    let WithPodman { world, podman } = WithPodman::new();
    podman.build("localhost/changed", root, changes);
    let container =
        json!({ "engine": world.get(ENGINE), "image": "localhost/changed", "options": options });
    WithPodman {
        world: world.with_runpod(json!({ "hosts": [{ "container": container }] })),
        podman,
    }
}

#[test]
#[ignore = "needs podman"]
fn the_bootstrap_works_in_restricted_containers() {
    let cases: [(&str, &str, &[&str]); 5] = [
        (BARE, "RUN rm /usr/bin/perl*", &[]),
        (TOOLS, "RUN rm /usr/bin/perl*", &[]),
        (BARE, "", &["--user=1000:1000"]),
        (BARE, "", &["--read-only"]),
        (BARE, "", &["--cap-drop=all"]),
    ];
    each(cases, |(root, changes, options)| {
        let world = on_hosts_with(root, changes, options);
        // The job's orphan ends first, and must not stay as a zombie.
        let job =
            "(sleep 0.1 &); sleep 1; ! grep -s '^State:.Z' /proc/*/status && echo saved >model";
        world.job(job, &["--output", "model"]).exits(0);
        assert_eq!(world.read("out/model"), "saved\n", "{root} {changes} {options:?}");
        world.assert_no_pod_is_left();
        assert_eq!(world.containers(), 0);
    });
}

#[test]
#[ignore = "needs podman"]
fn a_container_with_no_writable_folder_is_ended_at_once() {
    let options = ["--read-only", "--read-only-tmpfs=false"];
    let world = on_hosts_with(BARE, "", &options);
    assert_eq!(world.job("true", &[]).exits(2).json()["cause"], "image-unusable");
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs podman"]
fn a_job_that_outgrows_its_containers_memory_is_diagnosed_and_its_output_saved() {
    let world = on_hosts_with(BARE, "", &["--memory=200m", "--memory-swap=200m"]);
    let job = "echo half >model; perl -e 'push @all, 1 x 1e7 while 1'";
    let report = world.job(job, &["--output", "model"]).exits(1).json();
    assert_eq!(
        (&report["exit_code"], &report["cause"]),
        (&json!(137), &json!("host-out-of-memory"))
    );
    assert_eq!(world.read("out/model"), "half\n");
    assert!(!world.path("oom").exists());
}

#[test]
fn with_no_working_engine_nothing_starts_and_the_error_says_why() {
    let mut world = World::offline();
    let folder = world.outside("bin");
    world.set("PATH", &folder);
    let refusal = |words: &str| {
        let report = world.job("true", &["--rehearse-image"]).exits(2).says(words).json();
        assert_eq!(report["cause"], "no-container-engine");
        assert_eq!(report["simulated"], true);
    };
    refusal("podman or docker was not found");
    write_script(&Path::new(&folder).join("docker"), "echo 'Is the daemon running?' >&2; exit 1");
    refusal("`docker info` failed: Is the daemon running?");
}

#[test]
fn a_job_after_the_flag_is_not_taken_for_an_image() {
    let world = World::offline();
    world.write("trainer/gpudeploy.toml", "command = 'true'");
    for (word, complaint) in [
        ("job.toml", "`job.toml --rehearse-image`"),
        ("trainer", "`trainer --rehearse-image`"),
        ("No Image", "not an image's name"),
    ] {
        world.run(&["--rehearse-image", word]).exits(2).says(complaint);
    }
}

#[test]
#[ignore = "needs bubblewrap and Debian's python3"]
fn a_plain_rehearsal_runs_the_python3_on_the_path_or_says_that_it_cannot() {
    let mut world = World::offline();
    let scratch = tempfile::tempdir_in("/tmp").unwrap();
    let venv = scratch.path().join("env").display().to_string();
    for folder in [&venv, ".venv"] {
        let mut make = world.program("/usr/bin/python3", &["-m", "venv", "--without-pip", folder]);
        Started::new(&mut make).finish().exits(0);
    }
    world.set("PATH", format!("{venv}/bin:/usr/bin:/bin"));
    // Only that Python has this torch, which stands in for the image's.
    let lib = std::fs::read_dir(format!("{venv}/lib")).unwrap().next().unwrap().unwrap().path();
    let torch = &format!("MARK = 'of the PATH'\n{}", crate::python::STAND_IN_TORCH);
    for (path, content) in [
        ("torch/__init__.py", torch.as_str()),
        ("torch-2.8.0.dist-info/METADATA", "Name: torch\nVersion: 2.8.0\n"),
        ("torch-2.8.0.dist-info/RECORD", "torch/__init__.py,,\n"),
    ] {
        let path = lib.join("site-packages").join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    world.write("train.py", "import torch\nprint(torch.MARK, end='')\n");
    let flags = ["--rehearse", "--upload", "train.py", "--output", "seen"];
    let ran = world.job("python3 train.py >seen", &flags).exits(0).says("in a sandbox");
    assert_eq!(world.read("out/seen"), "of the PATH");
    assert!(!ran.stderr.contains("another python3"));

    world.set("PATH", ".venv/bin:/usr/bin:/bin");
    world.job("true", &["--rehearse"]).exits(0).says(".venv/bin/python3 is on your PATH");
}
