//! The user's own tools on the pod: OpenSSH, rsync and Jupyter.

use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::containers::{BARE, WithPodman};
use crate::dev::{assert_echoes, forward, start_echo_server};
use crate::harness::*;

/// Writes the block to `ssh_config`, and returns the host's name.
pub fn configure(world: &World) -> String {
    let printed = world.run(&["ssh-config", "last", "--json"]).exits(0).json();
    world.write("ssh_config", printed["config"].as_str().unwrap());
    printed["host"].as_str().unwrap().into()
}

/// It has none of the variables of the shell that started the pod, as in an editor.
#[track_caller]
pub fn with_ssh(world: &World, script: &str) -> Ran {
    let ssh = "/usr/bin/ssh -F ssh_config";
    let tools = format!(
        "ssh() {{ {ssh} \"$@\"; }}; scp() {{ /usr/bin/scp -F ssh_config \"$@\"; }}; export RSYNC_RSH='{ssh}'"
    );
    world.sh(&format!(
        "unset GPUDEPLOY_HOME RUNPOD_API_KEY; {tools}; host={}; {script}",
        configure(world)
    ))
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn copies_files_both_ways(world: &World) {
    world.write("tree/a b/large", noise(9 << 20));
    world.write("tree/small", "text");
    let script = r#"
        test "$(ssh $host 'echo $GREETING; ls given')" = "$(printf 'hello\ngiven')"
        ssh $host 'exit 7' || test $? = 7
        ssh -tt $host 'test -t 0' </dev/null
        ssh $host 'od -v' <'tree/a b/large' | wc -l | grep -qx 589825
        chmod 750 tree/small; touch -d 2020-01-01 tree/small
        scp -rp tree $host:by-scp; scp -rp $host:by-scp back; diff -r tree back
        test "$(stat -c '%a %Y' back/small)" = "$(stat -c '%a %Y' tree/small)"
        printf '%s\n' 'mkdir d' 'put tree/small d/x' 'rename d/x d/y' 'symlink y d/link' 'get d/link got' 'ls -l d' 'rm d/y' | sftp -F ssh_config -b - $host
        cmp got tree/small
        if scp $host:missing . 2>error; then exit 1; fi; grep -q 'No such file' error
        rsync -a tree/ $host:by-rsync; rsync -a $host:by-rsync/ again; diff -r tree again"#;
    with_ssh(world, script).exits(0);
}

#[test]
#[ignore = "needs OpenSSH and rsync"]
fn ssh_forwards_ports_and_a_jupyter_server_runs_a_cell() {
    let world = World::new(json!({}));
    let jupyter = format!("PYTHONPATH={}", tool("jupyter").display());
    world.dev(&["--name", "my pod; $(x)", "--env", &jupyter]);
    let host = configure(&world);
    assert_eq!(host, "gpudeploy-my-pod----x-");
    let (echo, local, socks, server) =
        (start_echo_server(&world), free_port(), free_port(), free_port());
    let forwards = [
        "-F",
        "ssh_config",
        "-N",
        "-L",
        &format!("{local}:localhost:{echo}"),
        "-D",
        &socks.to_string(),
        &host,
    ];
    let _ssh = Started::new(&mut world.program("/usr/bin/ssh", &forwards));
    eventually("ssh's ports", || TcpStream::connect(("127.0.0.1", socks)).ok());
    assert_echoes(&format!("127.0.0.1:{local}"), 3 << 20);

    let start = format!(
        "setsid python3 -m jupyter_server --allow-root --port {server} --IdentityProvider.token=t >jupyter.log 2>&1 &"
    );
    world.on_pod(&format!("{start} sleep 1"));
    let through_socks = format!(
        "curl -sf --noproxy '' --socks5-hostname 127.0.0.1:{socks} http://localhost:{server}/api"
    );
    eventually("Jupyter", || world.sh(&through_socks).stdout.contains("version").then_some(()));
    let (_forwarding, address) = forward(&world, &server.to_string());
    let cell = r#"
import json, sys, urllib.request, websocket
kernel = json.load(urllib.request.urlopen(f"http://{sys.argv[1]}/api/kernels?token=t", b"{}"))["id"]
socket = websocket.create_connection(f"ws://{sys.argv[1]}/api/kernels/{kernel}/channels?token=t")
header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "username": "", "version": "5.3"}
content = {"code": "import os; print(6 * 7, 'GPUDEPLOY_RUN' in os.environ)", "silent": False}
socket.send(json.dumps({"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}))
while (reply := json.loads(socket.recv()))["msg_type"] != "stream":
    pass
print(reply["content"]["text"], end="")"#;
    let ran = Started::new(&mut world.program("env", &[&jupyter, "python3", "-c", cell, &address]))
        .finish();
    assert_eq!(ran.exits(0).stdout, "42 True\n");
    world.run(&["down", "last"]).exits(0);
    world
        .sh(&format!("/usr/bin/ssh -F ssh_config {host} true"))
        .exits(255)
        .says("has no pod to work on");
}

/// `--apt` needs Debian's mirror, so `downloads.rs` calls this.
pub fn tools_work_on_a_bare_image(world: &WithPodman) {
    world.write("given", "");
    world.dev(&[
        "--rehearse-image",
        BARE,
        "--apt",
        "rsync",
        "--upload",
        "given",
        "--env",
        "GREETING=hello",
        "--name",
        "bare",
    ]);
    assert_eq!(world.on_pod("command -v sshd python3 sftp-server; true"), "");
    copies_files_both_ways(world);
    world.run(&["down", "last"]).exits(0);
}
