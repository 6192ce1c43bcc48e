use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::cuda::Kind;

fn fixtures() -> Vec<(String, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let mut paths: Vec<_> =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.file_name().unwrap().to_str().unwrap().starts_with("cuda1"));
    paths.sort();
    assert!(paths.len() > 30);
    paths.iter().map(|path| (path.display().to_string(), std::fs::read(path).unwrap())).collect()
}

#[test]
fn a_truncated_file_is_an_error_and_never_a_smaller_program() {
    for (name, data) in fixtures().into_iter().filter(|(name, _)| !name.contains("cubin")) {
        for cut in [data.len() / 2, data.len() * 3 / 4, data.len() - 40] {
            let error = bytes(&name, &data[..cut])
                .err()
                .unwrap_or_else(|| panic!("{name} cut at {cut} was accepted"));
            assert_eq!(error.cause, "damaged-file");
        }
    }
}

/// A few bytes to overwrite, as (position, value). Half of them are in the first module's headers.
fn any_damage(file_size: usize, first_module: usize) -> impl Strategy<Value = Vec<(usize, u8)>> {
    let position = prop_oneof![0..file_size, first_module..file_size.min(first_module + 200)];
    let value = prop_oneof![Just(0_u8), Just(0xFF_u8), any::<u8>()];
    vec((position, value), 1..6)
}

#[test]
fn random_damage_gives_an_error_or_modules_inside_the_file() {
    let refused = Cell::new(0);
    for (seed, (name, clean)) in (1..).zip(fixtures()) {
        let modules = bytes(&name, &clean).unwrap().modules;
        let first_module = modules.first().map_or(0, |module| module.offset as usize);
        let mut runner = TestRunner::new(Config {
            cases: 150,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            ..Config::default()
        });
        let result = runner.run(&any_damage(clean.len(), first_module), |damage| {
            let mut data = clean.clone();
            for (position, value) in damage {
                data[position] = value;
            }
            match bytes(&name, &data) {
                Ok(binary) => {
                    for module in binary.modules {
                        prop_assert!(module.offset + module.size <= data.len() as u64);
                    }
                }
                Err(_) => refused.set(refused.get() + 1),
            }
            Ok(())
        });
        result.unwrap_or_else(|error| panic!("{name}: {error}"));
    }
    assert!(refused.get() > 100);
}

#[test]
fn ptx_among_rust_strings_is_found_without_terminators() {
    let module = |target: &str, body: &str| {
        format!("// made\n.version 8.5\n.target {target}, debug\n{body}\n{{\nret;\n}}\n")
    };
    let data = format!(
        "a.version 1{}cast_f32{}tail\0.entry",
        module("sm_61", ".entry k()"),
        module("sm_90a", ".func f()")
    );
    let modules = ptx::find_modules(data.as_bytes(), 0);
    let seen: Vec<_> =
        modules.iter().map(|module| (module.entries[0].to_string(), module.has_kernels)).collect();
    assert_eq!(seen, [("compute_61".into(), true), ("compute_90a".into(), false)]);
    assert!(data[..(modules[0].offset + modules[0].size) as usize].ends_with("ret;\n}"));
}

#[test]
fn embedded_ptx_ends_with_its_last_statement() {
    let kernel =
        ".version 8.5\n.target sm_80\n.address_size 64\n.visible .entry k()\n{\n{ // }\nret;\n}\n}";
    let endings = [
        "",
        "\n\t.file\t1 \"/src/{k.cu\"",
        "\n\t.file\t1 \"k.cu\", 1700000000, 52\n\t.section\t.debug_str\n\t{\n$L:\n.b8 95,0\n\n\t}",
        "\n\t.section\t.debug_loc\t{\t}",
        "\n// a table\n.global .u32 table[2] = {1, 2};",
        "\n.unheard_of 1\n.visible .entry later()\n{\nret;\n}\n.file 1 \"k.cu\"",
    ];
    for ending in endings {
        for next in ["", "\n", "\nfn main() {\n}", ".file is missing", ".global options"] {
            let data = format!("before{kernel}{ending}{next}");
            let module = &ptx::find_modules(data.as_bytes(), 0)[0];
            let found = &data[module.offset as usize..][..module.size as usize];
            assert_eq!(found, format!("{kernel}{ending}"), "before {next:?}");
        }
    }
}

#[test]
fn a_ptx_file_saved_on_windows_reads_like_a_clean_one() {
    let clean = include_str!("../../validations/smoke/kernel.ptx");
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    assert_eq!(bytes("k.ptx", saved.as_bytes()).unwrap().targets(Kind::Ptx), ["compute_50"]);
}

fn on_disk(data: &[u8], window: u64) -> DiskFile {
    let mut file = tempfile::tempfile().unwrap();
    std::io::Write::write_all(&mut file, data).unwrap();
    DiskFile::new(file).unwrap().with_window(window)
}

#[track_caller]
fn assert_same_in_windows(name: &str, data: &[u8], window: u64) {
    let json = |binary: Result<Binary>| serde_json::to_value(binary.unwrap()).unwrap();
    assert_eq!(
        json(named(name, Span::from(&on_disk(data, window)))),
        json(bytes(name, data)),
        "{name} in windows of {window} bytes"
    );
}

#[test]
fn a_file_that_is_read_in_windows_gives_the_same_result() {
    for (name, data) in fixtures() {
        // A window must hold the longest string, and some of these files have PTX as a string.
        let longest = data.split(|&byte| byte == 0).map(<[u8]>::len).max().unwrap() as u64;
        for more in [9, 100, 4096] {
            assert_same_in_windows(&name, &data, longest + more);
        }
    }
}

#[test]
fn constants_are_found_wherever_a_window_ends() {
    let (_, fatbin) =
        fixtures().into_iter().find(|(_, data)| data.starts_with(&fatbin::MAGIC)).unwrap();
    let ptx = ".version 8.5\n.target sm_80\n.entry k()\n{\nret;\n}\n".repeat(5);
    // With no table of sections, the whole file is searched.
    let mut data = b"\x7fELF\x02\x01\x01".to_vec();
    data.resize(300, 0);
    data.extend([b"cublasLtCreate\0", &fatbin[..], ptx.as_bytes(), b"\0cublasCreate\0"].concat());
    let whole = bytes("a.so", &data).unwrap();
    assert_eq!(whole.may_open, ["libcublas", "libcublasLt"]);
    assert!(whole.modules.len() > 5);
    for window in 100..330 {
        assert_same_in_windows("a.so", &data, window);
    }
}

#[test]
fn a_long_name_is_read_from_a_large_file() {
    let name = vec![b'x'; 10_000];
    let file = on_disk(&[&name[..], b"\0next\0"].concat(), 100);
    let tables = Tables::of(Span::from(&file));
    assert_eq!(object::ReadRef::read_bytes_at_until(&tables, 0..10_006, 0), Ok(&name[..]));
}
