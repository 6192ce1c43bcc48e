//! Follows the manual's two guides as a reader would, against the simulator.
//!
//! A `console` block holds commands, each after `$ ` and before its output. Any other block is a
//! file, named by the comment on its first line. Two kinds of command are not run: `cargo install`,
//! because the binary under test is on the `PATH`, and `export RUNPOD_API_KEY`, which is replaced by
//! setting the simulator's key.

use serde_json::json;

use crate::harness::*;

/// The commands that the guides show failing. They exit with code 1, and all others with 0.
const FAILING: [&str; 2] =
    ["gpudeploy --rehearse --param epochs=ten", "gpudeploy check ./squares --gpu-type A100"];

/// A reader with an empty folder and no API key yet. These tools are on the `PATH`, also on the pods.
fn reader(tools: &str) -> World {
    let mut world = World::offline();
    let installed = world.outside("bin");
    std::fs::create_dir(&installed).unwrap();
    std::os::unix::fs::symlink(BINARY, format!("{installed}/gpudeploy")).unwrap();
    let path =
        format!("{installed}:{}:{}:/usr/bin:/bin", tool(tools).display(), tool("uv/bin").display());
    world.set("PATH", &path).set("UV_PYTHON_DOWNLOADS", "never");
    let env = json!({ "PATH": path, "UV_DEFAULT_INDEX": NOWHERE, "UV_PYTHON_DOWNLOADS": "never" });
    // The sandbox keeps a pod from installing anything into the tools' Python.
    let mut world = world.with_runpod(json!({ "sandbox": true, "hosts": [{ "env": env }] }));
    world.env.retain(|(name, _)| name != "RUNPOD_API_KEY");
    world
}

/// The line's words, with `#` in place of those that differ between runs: numbers, ids and paths.
fn stable_words(line: &str) -> Vec<&str> {
    let varies = |word: &str| {
        word.contains(|letter: char| letter.is_ascii_digit())
            || word.chars().filter(char::is_ascii_hexdigit).count() >= 10
            || word.starts_with('/')
            || word.starts_with(".../")
    };
    line.split_whitespace().map(|word| if varies(word) { "#" } else { word }).collect()
}

/// Runs one command, and checks its exit code and every line of output that the guide shows.
fn run_step(world: &World, command: &str, shown: &str) {
    println!("$ {command}");
    let script = format!("exec 2>&1; {command}");
    let code = i32::from(FAILING.contains(&command));
    let output =
        Started::new(&mut world.program("sh", &["-c", &script])).finish().exits(code).stdout;
    let printed: Vec<Vec<&str>> = output.lines().map(stable_words).collect();
    for line in shown.lines().filter(|line| !["", "..."].contains(&line.trim())) {
        assert!(
            printed.contains(&stable_words(line)),
            "the guide shows `{line}`, but `{command}` printed:\n{output}"
        );
    }
    if command.ends_with("--detach") {
        // Here the guide tells the reader to wait a few seconds.
        eventually("the job's second epoch", || {
            world.run(&["logs", "last"]).stdout.contains("epoch=2").then_some(())
        });
    }
}

fn follow(page: &str, tools: &str) {
    let mut world = reader(tools);
    let guide = std::fs::read_to_string(repository(page)).unwrap();
    for block in guide.split("```").skip(1).step_by(2) {
        let (language, content) = block.split_once('\n').unwrap();
        if language != "console" {
            let (_, name) = content.lines().next().unwrap().split_once(' ').unwrap();
            world.write(name, content);
            continue;
        }
        for step in block.split("\n$ ").skip(1) {
            let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
            if command.starts_with("export RUNPOD_API_KEY=") {
                world.set("RUNPOD_API_KEY", KEY);
            } else if !command.starts_with("cargo install ") {
                run_step(&world, command, shown);
            }
        }
    }
    assert!(!world.pods().is_empty(), "the guide rented no pod");
    world.assert_no_pod_is_left();
}

#[test]
#[ignore = "needs PyTorch, uv and bubblewrap"]
fn the_getting_started_guide_works_word_for_word() {
    follow("docs/getting-started.md", "torch/bin");
}

#[test]
#[ignore = "needs nvcc and bubblewrap"]
fn the_compiled_program_guide_works_word_for_word() {
    follow("docs/compiled-program.md", "cuda/bin");
}
