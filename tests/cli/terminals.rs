//! A shell on the pod, in a real terminal: tmux.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::json;

use crate::harness::*;
use crate::line::Shape;

/// One window of a tmux server of its own.
struct Tmux<'a>(&'a World);

impl<'a> Tmux<'a> {
    fn start(world: &'a World, args: &str) -> Self {
        let tmux = Self(world);
        tmux.run(&[
            "new-session",
            "-d",
            "-x",
            "100",
            "-y",
            "30",
            &format!("{BINARY} {args}; echo left with $?; sleep 999"),
        ]);
        tmux
    }

    fn run(&self, args: &[&str]) -> String {
        let socket = ["-f", "/dev/null", "-S", "../outside/tmux"];
        Started::new(&mut self.0.program("tmux", &[&socket, args].concat())).finish().stdout
    }

    fn keys(&self, keys: &[&str]) -> &Self {
        self.run(&[&["send-keys"], keys].concat());
        self
    }

    fn line(&self, line: &str) -> &Self {
        self.keys(&["-l", line]).keys(&["Enter"])
    }

    #[track_caller]
    fn shows(&self, words: &str) -> &Self {
        eventually(words, || self.run(&["capture-pane", "-pJ"]).contains(words).then_some(()));
        self
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        println!("{}", self.run(&["capture-pane", "-pJ"]));
        self.run(&["kill-server"]);
    }
}

const FULL_SCREEN: &str = "import curses
def draw(screen):
    while True:
        screen.clear()
        screen.addstr(3, 3, 'size %d x %d' % screen.getmaxyx())
        if screen.getch() == ord('q'):
            return
curses.wrapper(draw)";

#[test]
#[ignore = "needs tmux"]
fn pdb_job_control_and_resizing_work_and_the_shell_outlives_a_cut_link() {
    let mut world = World::new(json!({}));
    let line = world.slow_down(Shape::down(100.0));
    world.write("bug.py", "x = 41\nbreakpoint()\nprint('went on with', x)");
    world.write("screen.py", FULL_SCREEN);
    let tmux = Tmux::start(&world, "dev --yes --gpu-type L40S --upload .");
    tmux.shows("Shell on run")
        .line("python3 bug.py")
        .shows("(Pdb)")
        .line("x += 1")
        .line("c")
        .shows("went on with 42");

    tmux.line("python3 screen.py").shows("size 30 x 100").run(&[
        "resize-window",
        "-x",
        "70",
        "-y",
        "20",
    ]);
    tmux.shows("size 20 x 70").keys(&["q"]);
    tmux.line("clear; sh -c 'echo asleep $((1)); exec sleep 999'")
        .shows("asleep 1")
        .keys(&["C-z"])
        .shows("Stopped");
    tmux.line("clear; echo resumed $((4)); fg")
        .shows("resumed 4")
        .shows("exec sleep 999")
        .keys(&["C-c"])
        .shows("^C")
        .line("echo code $?")
        .shows("code 130");

    tmux.line("clear; kept=yes; echo waiting $((3)); sleep 5; echo meanwhile $((2))")
        .shows("waiting 3");
    line.is_cut.store(true, Ordering::Relaxed);
    tmux.line("echo typed $kept").shows("the pod does not answer");
    std::thread::sleep(Duration::from_secs(30));
    line.is_cut.store(false, Ordering::Relaxed);
    tmux.shows("meanwhile 2").shows("typed yes");

    tmux.keys(&["~", "."]).shows("ends it now").shows("left with 0");
    assert!(world.pods()[0]["ended_at"].is_null());
}

#[test]
#[ignore = "needs tmux"]
fn a_terminal_is_warned_before_the_idle_limit_and_the_cap() {
    each(
        [
            ("--idle-limit 15s", "because it is idle"),
            ("--max-time 50s", "because it reaches its cap"),
        ],
        |(limit, warning)| {
            let world = World::new(json!({}));
            let tmux = Tmux::start(
                &world,
                &format!("dev --yes --gpu-type L40S --output model --into out {limit}"),
            );
            // What a terminal prints does not keep the pod.
            tmux.shows("Shell on run").line("echo made >model; while sleep 2; do echo tick; done");
            tmux.shows(warning).shows("left with 5");
            assert_eq!(world.read("out/model"), "made\n");
            world.assert_no_pod_is_left();
        },
    );
}
