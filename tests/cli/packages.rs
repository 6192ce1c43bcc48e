//! Wheels, folders and virtual environments.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

fn place(world: &World, files: &[(&str, &str)]) {
    files.iter().for_each(|(path, name)| world.write(path, std::fs::read(fixture(name)).unwrap()));
}

fn zip(world: &World, wheel: &str, folder: &str) {
    Started::new(
        Command::new("python3")
            .args(["-m", "zipfile", "-c", wheel, folder])
            .current_dir(world.path("")),
    )
    .finish()
    .exits(0);
}

fn verdict(world: &World, path: &str, gpu: &str, driver: &str) -> Value {
    world.run(&["check", "--json", path, "--gpu-type", gpu, "--driver", driver]).json()["verdict"]
        .take()
}

#[test]
fn a_package_is_judged_as_it_would_load_both_as_a_folder_and_as_a_wheel() {
    let world = World::offline();
    place(
        &world,
        &[
            ("bnb/libbitsandbytes_cuda120.so", "cuda12.0-sm70-sm80-ptx80"),
            ("bnb/libbitsandbytes_cuda130.so", "cuda13.0-sm75-to-sm120"),
        ],
    );
    place(
        &world,
        &[
            ("env/main.so", "cuda13.0-sm75-to-sm120"),
            ("env/optional.so", "cuda12.9-sm80-sass-and-ptx"),
        ],
    );
    place(
        &world,
        &[
            ("env/libcusparseLt.so.0", "cuda12.9-sm90a-sass-only"),
            ("env/for-hopper.cubin", "cuda12.9-sm90a.cubin"),
        ],
    );
    zip(&world, "bnb.whl", "bnb");
    zip(&world, "env.whl", "env");
    std::os::unix::fs::symlink("..", world.path("env/loop")).unwrap();
    let cases = [
        ("bnb", "V100", "535", "runs"),
        ("bnb", "T4", "580", "runs"),
        ("bnb", "P100", "580", "fails"),
    ];
    let more = [
        ("env", "L40S", "580", "runs"),
        ("env", "T4", "580", "partly"),
        ("env", "L40S", "570", "fails"),
    ];
    for (package, gpu, driver, expected) in cases.into_iter().chain(more) {
        for path in [package.to_owned(), format!("{package}.whl")] {
            assert_eq!(
                verdict(&world, &path, gpu, driver),
                expected,
                "{path} on {gpu} with {driver}"
            );
        }
    }
    let plan = world
        .run(&[
            "plan",
            "--json",
            "--gpu-type",
            "L40S",
            "--binary",
            "env",
            "--command",
            "python3 -m site",
        ])
        .exits(0)
        .json();
    assert_eq!((&plan["candidates"][0]["min_cuda"], &plan["notes"]), (&json!("13.0"), &json!([])));
    world.write("env/model.engine", "ftrt....");
    assert!(
        world
            .run(&["check", "env", "--gpu-type", "L40S"])
            .exits(0)
            .stdout
            .contains("build it on the pod")
    );
}

#[test]
fn a_damaged_or_hostile_wheel_is_refused() {
    let world = World::offline();
    world.write("bomb/zeros.so", vec![0; 90 << 20]);
    zip(&world, "bomb.whl", "bomb");
    world.run(&["inspect", "bomb.whl"]).exits(2).says("the limits are");
    world.write("lying/a.so", fastrand::u64(..).to_string().repeat(1000));
    zip(&world, "good.whl", "lying");
    let mut wheel = std::fs::read(world.path("good.whl")).unwrap();
    world.write("cut.whl", &wheel[..wheel.len() - 30]);
    world.run(&["inspect", "cut.whl"]).exits(2).says("damaged or truncated");
    // The directory now claims 10 bytes for a member that inflates to far more.
    let size = memchr::memmem::rfind(&wheel, b"PK\x01\x02").unwrap() + 24;
    wheel[size..size + 4].copy_from_slice(&10_u32.to_le_bytes());
    world.write("lying.whl", wheel);
    world.run(&["inspect", "lying.whl"]).exits(2).says("does not match its size and checksum");
}

/// Writes `big.whl`, with two copies of a library that has 200 MiB of constants.
fn write_large_wheel(world: &World) {
    const SCRIPT: &str = r#"
import os, struct, sys, zipfile
elf = bytearray(open(sys.argv[1], "rb").read())
table, = struct.unpack_from("<Q", elf, 0x28)
count, names = struct.unpack_from("<HH", elf, 0x3C)
names, = struct.unpack_from("<Q", elf, table + 64 * names + 24)
for header in range(table, table + 64 * count, 64):
    if elf.startswith(b".rodata\0", names + struct.unpack_from("<I", elf, header)[0]):
        struct.pack_into("<QQ", elf, header + 24, len(elf), (200 << 20) + len(sys.argv[2]))
with zipfile.ZipFile("big.whl", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as wheel:
    for name in "a.so", "b.so":
        with wheel.open(name, "w") as member:
            member.write(elf)
            for _ in range(200):
                member.write(os.urandom(16 << 10).ljust(1 << 20, b"\0"))
            member.write(sys.argv[2].encode())
"#;
    let library = fixture("cuda12.9-sm80-sass-and-ptx");
    // Without a fat binary, all constants are searched.
    let mut library = std::fs::read(library).unwrap();
    for at in memchr::memmem::find_iter(&library.clone(), b"nv_fatbin") {
        library[at] = b'x';
    }
    world.write("small.so", library);
    let ptx = ".version 8.5\n.target sm_89\n.entry k()\n{\nret;\n}\n";
    Started::new(&mut world.program("python3", &["-c", SCRIPT, "small.so", ptx])).finish().exits(0);
}

#[test]
fn a_large_wheel_needs_little_memory_and_says_when_the_disk_is_full() {
    let mut world = World::offline();
    write_large_wheel(&world);
    // The cache is not shared with other tests, and /tmp cannot be used.
    let home = world.outside("home");
    world.set("GPUDEPLOY_HOME", &home).set("TMPDIR", "/nowhere");
    let inspect_with = |limit: &str| {
        let script = format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" inspect --json big.whl");
        Started::new(&mut world.program("sh", &["-c", &script, BINARY])).finish()
    };
    let full = inspect_with("-f 10000").exits(2).json().to_string();
    assert!(full.contains(&format!("temporary file of 200 MiB in {home}/cache")), "{full}");

    // Each thread's own heap would reserve 64 MiB of addresses, whether it is used or not.
    let files =
        inspect_with("-v 250000; export MALLOC_ARENA_MAX=1").exits(0).json()["files"].take();
    assert_eq!([&files[0]["ptx"], &files[1]["ptx"]], [&json!(["compute_89"]); 2]);
    assert_eq!(files_under(home.as_ref()).len(), 1, "only the cached result is left");
}

/// CI has the two smallest wheels; any other that is put beside them is checked too.
#[test]
#[ignore = "needs real wheels and cuobjdump"]
fn the_targets_of_real_wheels_are_those_that_cuobjdump_lists() {
    let wheels: Vec<_> = files_under(&tool("wheels"))
        .into_iter()
        .filter(|path| path.extension().is_some_and(|ending| ending == "whl"))
        .collect();
    assert!(wheels.len() >= 2);
    for wheel in wheels.iter().map(|wheel| wheel.to_str().unwrap()) {
        let world = World::offline();
        let files = world.run(&["inspect", "--json", wheel]).exits(0).json()["files"].take();
        assert!(!files.as_array().unwrap().is_empty(), "{wheel}");
        for file in files.as_array().unwrap() {
            let member = &file["path"].as_str().unwrap()[wheel.len() + 1..];
            Started::new(
                Command::new("unzip").args(["-q", wheel, member]).current_dir(world.path("")),
            )
            .finish()
            .exits(0);
            // Each of the two releases fails on something that the other reads.
            let dump = |program| {
                Some(
                    Started::new(Command::new(tool(program)).arg("-all").arg(world.path(member)))
                        .finish(),
                )
                .filter(|ran| ran.code == 0)
            };
            let listing = dump("cuda13/nvidia/cu13/bin/cuobjdump")
                .or_else(|| dump("cuda/bin/cuobjdump"))
                .unwrap()
                .stdout;
            let theirs = listing.split("Fatbin ").filter_map(|entry| {
                let arch = entry.split_once("arch = sm_")?.1.lines().next()?;
                Some(format!("{}_{arch}", if entry.starts_with("ptx") { "compute" } else { "sm" }))
            });
            let ours = ["sass", "ptx"].into_iter().flat_map(|kind| {
                serde_json::from_value::<Vec<String>>(file[kind].clone()).unwrap()
            });
            assert_eq!(ours.collect::<BTreeSet<_>>(), theirs.collect(), "{member}");
        }
        assert_eq!(verdict(&world, wheel, "L40S", "580"), "runs", "{wheel}");
    }
}
