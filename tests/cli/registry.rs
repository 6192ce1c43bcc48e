//! Images, in a real registry.

use std::io::Write;

use serde_json::{Value, json};
use sha2::Digest;

use crate::harness::*;

fn host(variable: &str) -> String {
    std::env::var(variable).expect("run this test through .ci/run")
}

fn descriptor(kind: &str, data: &[u8]) -> Value {
    json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "size": data.len(), "digest": format!("sha256:{}", hex::encode(sha2::Sha256::digest(data))) })
}

pub struct Repository(pub &'static str);

impl Repository {
    fn url(&self, path: &str) -> String {
        format!("http://{}/v2/{}/{path}", host("GPUDEPLOY_TEST_REGISTRY"), self.0)
    }

    fn name(&self, tag: &str) -> String {
        format!("{}/{}:{tag}", host("GPUDEPLOY_TEST_REGISTRY"), self.0)
    }

    fn blob(&self, kind: &str, data: Vec<u8>) -> Value {
        let (started, found) =
            (client().post(self.url("blobs/uploads/")).send().unwrap(), descriptor(kind, &data));
        let url = format!(
            "{}&digest={}",
            started.headers()["location"].to_str().unwrap(),
            found["digest"].as_str().unwrap()
        );
        client().put(url).body(data).send().unwrap().error_for_status().unwrap();
        found
    }

    fn manifest(&self, tag: &str, kind: &str, mut body: Value) -> Value {
        let media = format!("application/vnd.oci.image.{kind}");
        (body["schemaVersion"], body["mediaType"]) = (json!(2), json!(media));
        client()
            .put(self.url(&format!("manifests/{tag}")))
            .header("content-type", media)
            .body(body.to_string())
            .send()
            .unwrap()
            .error_for_status()
            .unwrap();
        descriptor(kind, body.to_string().as_bytes())
    }

    pub fn image(&self, tag: &str, cpu: &str, config: Value, layers: Vec<Vec<u8>>) -> Value {
        let config = json!({ "os": "linux", "architecture": cpu, "config": config }).to_string();
        let layers: Vec<Value> =
            layers.into_iter().map(|layer| self.blob("layer.v1.tar+gzip", layer)).collect();
        let mut entry = self.manifest(
            tag,
            "manifest.v1+json",
            json!({ "config": self.blob("config.v1+json", config.into()), "layers": layers }),
        );
        entry["platform"] = json!({ "os": "linux", "architecture": cpu });
        entry
    }
}

fn archive(files: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, &content[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

#[test]
#[ignore = "needs a registry"]
fn a_run_pins_the_digest_and_asks_for_the_host_that_the_image_demands() {
    let (repository, mut world) = (Repository("team/trainer"), World::new(json!({})));
    let env = [
        "CUDA_VERSION=13.0.2",
        "NVIDIA_REQUIRE_CUDA=cuda>=13.0 brand=tesla,driver>=535",
        "TOKEN=baked-in",
    ];
    let layer = gzip(&archive(&[("etc/motd", b"hello".into())]));
    let arm = repository.image("arm", "arm64", json!({}), vec![layer.clone()]);
    let intel = repository.image(
        "intel",
        "amd64",
        json!({ "Env": env, "User": "app" }),
        vec![layer.clone()],
    );
    let index =
        repository.manifest("cuda12.4", "index.v1+json", json!({ "manifests": [arm, intel] }));

    let ran = world.run(&["inspect", "--json", "--image", &repository.name("cuda12.4")]).exits(0);
    let image = ran.json()["image"].take();
    assert_eq!(image["platforms"], json!(["linux/arm64", "linux/amd64"]));
    let facts = ["digest", "cuda", "min_cuda", "user", "size_bytes"].map(|key| image[key].clone());
    assert_eq!(
        facts,
        [index["digest"].clone(), json!("13.0.2"), json!("13.0"), json!("app"), json!(layer.len())]
    );
    assert!(!ran.stdout.contains("baked-in"));

    world.set("GPUDEPLOY_REGISTRY_MIRROR", host("GPUDEPLOY_TEST_REGISTRY"));
    world.job("true", &["--image", "team/trainer:cuda12.4"]).exits(0);
    let create = &world.creates()[0];
    assert_eq!(
        create["image"],
        format!("team/trainer:cuda12.4@{}", index["digest"].as_str().unwrap())
    );
    assert_eq!(create["gpu"]["minCudaVersion"], "13.0");
}

#[test]
#[ignore = "needs a registry"]
fn a_missing_tag_an_arm_image_and_a_missing_login_are_caught_before_renting() {
    let (repository, world) =
        (Repository("team/private"), World::new(json!({ "registries": ["mine"] })));
    let layers = || vec![gzip(&archive(&[]))];
    let arm = repository.image("arm", "arm64", json!({}), layers());
    repository.manifest("arm-index", "index.v1+json", json!({ "manifests": [arm] }));
    repository.image("1", "amd64", json!({}), layers());
    let registry = host("GPUDEPLOY_TEST_PRIVATE_REGISTRY");
    let private = format!("{registry}/team/private:1");
    let with = |image: &str| world.job("true", &["--image", image]);
    let log_in = |password: &str| {
        std::fs::create_dir_all(world.home().join(".docker")).unwrap();
        let logins =
            json!({ "auths": { &registry: { "username": "tester", "password": password } } });
        std::fs::write(world.home().join(".docker/config.json"), logins.to_string()).unwrap();
    };

    with(&repository.name("2")).exits(2).says("no such image or tag");
    with(&repository.name("arm")).exits(3).says("only for linux/arm64");
    with(&repository.name("arm-index")).exits(3).says("only for linux/arm64");
    with("Not A Name").exits(2).says("not an image's name");
    with(&private).exits(2).says("docker login");
    log_in("wrong-password");
    assert!(!with(&private).exits(2).says("needs a login").stderr.contains("wrong-password"));
    log_in("registry-password");
    with(&private).exits(2).says("the cloud has no login for it");
    assert_eq!(world.creates(), [] as [Value; 0]);

    let ran = world.job("true", &["--image", &private, "--registry-auth", "mine"]).exits(0);
    assert!(world.creates()[0]["image"].as_str().unwrap().contains("@sha256:"));
    assert!(!format!("{ran:?}{:?}", world.journal()).contains("registry-password"));
}

#[test]
#[ignore = "needs a registry"]
fn the_layers_tell_the_truth_where_the_tag_does_not() {
    let (repository, world) = (Repository("team/pytorch"), World::offline());
    let (site, code) =
        ("opt/lib/python3.11/site-packages", |name| std::fs::read(fixture(name)).unwrap());
    let (library, old) =
        (format!("{site}/torch/lib/libtorch_cuda.so"), format!("{site}/old/big.so"));
    let first = archive(&[
        (&library, code("cuda13.0-sm75-to-sm120")),
        (&old, code("cuda13.0-sm75-to-sm120")),
    ]);
    let second = archive(&[
        (&library, code("cuda12.9-sm90a-sass-only")),
        (&format!("{site}/.wh.old"), Vec::new()),
        (&format!("{site}/torch-2.1.0+cu118.dist-info/METADATA"), Vec::new()),
        ("usr/bin/broken", b"\x7fELF".into()),
    ]);
    repository.image(
        "2.8.0-cuda12.8",
        "amd64",
        json!({}),
        vec![gzip(&first), zstd::encode_all(&second[..], 1).unwrap()],
    );
    let name = repository.name("2.8.0-cuda12.8");
    world.run(&["check", "--image", &name, "--gpu-type", "RTX 5090"]).exits(0);
    for _from_the_cache in 0..2 {
        let found = world.run(&["inspect", "--json", "--deep", "--image", &name]).exits(0).json();
        assert_eq!(
            (found["files"].as_array().unwrap().len(), &found["files"][0]["sass"]),
            (1, &json!(["sm_90a"]))
        );
        assert_eq!(
            (&found["image"]["torch"], &found["image"]["python"]),
            (&json!("2.1.0+cu118"), &json!("3.11"))
        );
    }
    world
        .run(&[
            "plan",
            "--deep",
            "--image",
            &name,
            "--gpu-type",
            "RTX 5090",
            "--command",
            "python3 -m x",
        ])
        .exits(3)
        .says("torch==2.8.0");

    let bomb = zstd::encode_all(&archive(&[("zeros.dat", vec![0; 80 << 20])])[..], 1).unwrap();
    repository.image("bomb", "amd64", json!({}), vec![bomb]);
    world
        .run(&["inspect", "--deep", "--image", &repository.name("bomb")])
        .exits(2)
        .says("inflates past the limits");
}

#[test]
fn an_unreachable_registry_is_a_warning_and_the_tag_still_counts() {
    let world = World::new(json!({}));
    let image = "runpod/pytorch:2.1.0-py3.10-cuda11.8.0-devel-ubuntu22.04";
    let ran = world.run(&[
        "--json",
        "--image",
        image,
        "--gpu-type",
        "RTX 5090",
        "--command",
        "python3 -m train",
    ]);
    let report = ran
        .exits(3)
        .says("judged by its name alone")
        .says("`torch==2.8.0`")
        .says("--image pytorch/pytorch:2.8.0-cuda12.8")
        .json();
    assert_eq!((&report["cause"], world.creates().len()), (&json!("no-kernel-image"), 0));
    world
        .run(&["plan", "--image", image, "--gpu-type", "RTX 4090", "--command", "python3 -m train"])
        .exits(0);
    // A program with kernels of its own does not use the image's torch.
    world
        .run(&[
            "plan",
            "--image",
            image,
            "--gpu-type",
            "RTX 5090",
            "--command",
            &fixture("cuda13.0-sm75-to-sm120"),
        ])
        .exits(0);
}

/// A registry whose token server answers a caller with no login by this status and web page. Returns its host.
pub fn registry_behind_a_web_page(status: &'static str, page: &'static str) -> String {
    let config = br#"{"os":"linux","architecture":"amd64"}"#;
    let manifest = json!({
        "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": descriptor("config.v1+json", config), "layers": [],
    });
    let address = crate::http::serve(move |head| {
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let path = head[0].split(' ').nth(1).unwrap();
        let ok = |body: &[u8]| ("200 OK".to_owned(), body.to_vec());
        match header("authorization: ") {
            Some(_) if path.starts_with("/token") => ok(br#"{"token":"t"}"#),
            None if path.starts_with("/token") => (status.into(), page.into()),
            Some(_) if path.contains("/manifests/") => ok(manifest.to_string().as_bytes()),
            Some(_) => ok(config),
            None => {
                let realm = format!("http://{}/token", header("host: ").unwrap());
                (
                    format!("401 Unauthorized\r\nwww-authenticate: Bearer realm=\"{realm}\""),
                    page.into(),
                )
            }
        }
    });
    address.replace("http://", "")
}

pub fn docker_login(world: &World, registry: &str) {
    let logins = json!({ "auths": { registry: { "username": "tester", "password": "password" } } });
    std::fs::create_dir_all(world.home().join(".docker")).unwrap();
    std::fs::write(world.home().join(".docker/config.json"), logins.to_string()).unwrap();
}

#[test]
fn a_registry_that_refuses_with_a_web_page_is_tried_with_the_users_login() {
    let cases = [
        ("401 Unauthorized", "<html><title>401 Authorization Required</title></html>", true),
        ("401 Unauthorized", "<h1>Error 401</h1>", true),
        // A firewall could say this too, so it refuses nothing by itself.
        ("403 Forbidden", "<h1>403 Forbidden</h1> request 94012", false),
    ];
    each(cases, |(status, page, is_certain)| {
        let (world, registry) = (World::offline(), registry_behind_a_web_page(status, page));
        let plan = ["plan", "--command", "true", "--image", &format!("{registry}/team/app:1")];
        if is_certain {
            world.run(&plan).exits(2).says("docker login");
        } else {
            world.run(&plan).exits(0).says("judged by its name alone");
        }
        docker_login(&world, &registry);
        world.run(&plan).exits(2).says("the cloud has no login for it");
        world.run(&[&plan[..], &["--registry-auth", "mine"]].concat()).exits(0);
    });
}

#[test]
fn a_private_ecr_image_needs_no_login_once_its_repository_is_delegated() {
    let mut world = World::new(json!({ "delegations": [crate::provider::delegation()] }));
    let registry = registry_behind_a_web_page("401 Unauthorized", "Not Authorized: 401");
    world.set("GPUDEPLOY_REGISTRY_MIRROR", &registry);
    let image = |rest: &str| format!("123456789012.dkr.ecr.us-east-2.amazonaws.com/team/{rest}");
    let plan = |rest: &str| world.run(&["plan", "--command", "true", "--image", &image(rest)]);
    plan("app:v1").exits(0);
    plan("other:v1").exits(2);
    docker_login(&world, &registry);
    plan("other:v1").exits(2).says("the cloud has no login for it");
    plan("app:v2").exits(0).says("names the tag v1");
    world.job("true", &["--image", &image("app:v1")]).exits(0);
    let create = &world.creates()[0];
    assert_eq!((&create["image"], &create["registry"]), (&json!(image("app:v1")), &Value::Null));

    let forbidden = json!([{ "on": "GET /v2/registries", "effect": { "status": 403 } }]);
    world.control(json!({ "set": { "faults": forbidden } }));
    plan("other:v1").exits(0).says("could not check");
}
