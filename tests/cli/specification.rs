//! Our requests and the simulator's replies, against Runpod's own specification.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::*;

struct Specification(Value);

impl Specification {
    fn load() -> Self {
        let mut document = shared("runpod/openapi.json");
        json_patch::patch(
            &mut document,
            &serde_json::from_value::<json_patch::Patch>(shared("runpod/openapi.patch.json"))
                .unwrap(),
        )
        .unwrap();
        // The patch brings these schemas and parameters' meanings, and leaves their routes out.
        let json_of = |name: &str| json!({ "content": { "application/json": { "schema": { "$ref": format!("#/components/schemas/{name}") } } } });
        let errors = document["paths"]["/v2/pods"]["get"]["responses"]["default"].clone();
        document["paths"]["/v2/pods/{id}/exec"] = json!({ "post": { "requestBody": json_of("ExecRequest"), "responses": { "200": json_of("ExecResponse"), "default": errors } } });
        document["paths"]["/v2/billing/balance"] =
            json!({ "get": { "responses": { "default": errors } } });
        document["paths"]["/v2/pods"]["get"]["parameters"]
            .as_array_mut()
            .unwrap()
            .extend([
                json!({ "name": "cursor", "schema": { "type": "string" } }),
                json!({ "name": "limit", "schema": { "type": "integer", "minimum": 1, "maximum": 1000 } }),
            ]);
        Self(document)
    }

    fn follow<'a>(&'a self, node: &'a Value) -> &'a Value {
        node["$ref"]
            .as_str()
            .map_or(node, |target| self.follow(self.0.pointer(&target[1..]).unwrap()))
    }

    fn problems(&self, schema: &Value, instance: &Value) -> Vec<String> {
        assert!(schema.is_object(), "the specification has no schema for {instance}");
        let root = json!({ "allOf": [schema], "components": self.0["components"] });
        let validator =
            jsonschema::draft202012::options().should_validate_formats(true).build(&root).unwrap();
        validator.iter_errors(instance).map(|error| format!("{:.300}", error.to_string())).collect()
    }

    /// Returns the operation, and what is wrong with the exchange.
    fn check(&self, call: &Value) -> (String, Vec<String>) {
        let parts: Vec<&str> = call["path"].as_str().unwrap().split('/').collect();
        let fits = |route: &&String| {
            route.split('/').count() == parts.len()
                && route
                    .split('/')
                    .zip(&parts)
                    .all(|(want, got)| want == *got || want.starts_with('{'))
        };
        let (route, method) = (
            self.0["paths"].as_object().unwrap().keys().find(fits).unwrap(),
            call["method"].as_str().unwrap(),
        );
        let (operation, mut problems) =
            (&self.0["paths"][route][method.to_lowercase()], Vec::new());
        for (name, text) in call["query"]
            .as_str()
            .into_iter()
            .flat_map(|query| query.split('&'))
            .map(|pair| pair.split_once('=').unwrap())
        {
            let parameter = operation["parameters"]
                .as_array()
                .unwrap()
                .iter()
                .map(|parameter| self.follow(parameter))
                .find(|parameter| parameter["name"] == name);
            let (schema, text) = (
                &parameter.unwrap_or_else(|| panic!("{route} has no {name}"))["schema"],
                text.replace("%3A", ":"),
            );
            let value = match self.follow(schema)["type"].as_str() {
                Some("integer") => json!(text.parse::<i64>().unwrap()),
                Some("array") => json!(text.split(',').collect::<Vec<_>>()),
                _ => json!(text),
            };
            problems.extend(self.problems(schema, &value));
        }
        if !call["request"].is_null() || operation["requestBody"].is_object() {
            problems.extend(self.problems(
                &operation["requestBody"]["content"]["application/json"]["schema"],
                &call["request"],
            ));
        }
        let responses = &operation["responses"];
        let response =
            self.follow(responses.get(call["status"].to_string()).unwrap_or(&responses["default"]));
        match call["content_type"].as_str() {
            Some("text/event-stream") => {
                assert!(response["content"]["text/event-stream"].is_object())
            }
            Some(kind) => problems
                .extend(self.problems(&response["content"][kind]["schema"], &call["response"])),
            None => assert!(response["content"].is_null(), "{call}"),
        }
        (format!("{method} {route}"), problems)
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_every_request_and_every_reply_is_valid() {
    let world = World::offline();
    let (volume, bare) = (world.outside(""), json!({ "env": { "PATH": only_tools(&world, &[]) } }));
    let world = world.with_runpod(json!({
        "pod_key": "only-stops", "page_size": 1, "sold_out": ["NVIDIA L4"], "registries": ["login"], "hosts": [{ "is_stuck": true }, bare],
        "delegations": [crate::provider::delegation()],
        "volumes": [{ "id": "v1", "data_center": "EU-RO-1", "folder": volume }],
        "faults": [{ "on": "GET /v2/registries", "effect": { "status": 429 } }, { "on": "GET /v2/catalog", "effect": { "status": 500 } }],
    }));
    let stray = json!({ "name": "gpudeploy-00000000aa-1-9000000000", "image": "x", "gpu": { "id": "NVIDIA A40" }, "env": { "GPUDEPLOY_BOOT_DEADLINE": "1" } });
    world.post("/v2/pods", &stray);
    let mount = format!("v1:{volume}");
    world
        .job(
            "sleep 600",
            &[
                "--detach",
                "--gpu-type",
                "L4",
                "--volume",
                &mount,
                "--image",
                "me/x:cuda12.4",
                "--registry-auth",
                "login",
            ],
        )
        .exits(0);
    world.job("true", &["--registry-auth", "my-ecr"]).exits(2);
    for command in
        ["extend last --max-time 20h", "ps", "gpus", "plan --cloud any", "gc", "down last", "cost"]
    {
        world.run(&command.split(' ').collect::<Vec<_>>()).exits(0);
    }

    let (specification, mut operations) = (Specification::load(), BTreeSet::new());
    for call in world.journal() {
        let (operation, problems) = specification.check(&call);
        assert!(problems.is_empty(), "{operation}: {problems:#?}");
        operations.insert(operation);
    }
    assert_eq!(
        operations.len(),
        14,
        "every operation that gpudeploy uses should have been seen: {operations:#?}"
    );
    let mut create = world
        .journal()
        .into_iter()
        .rfind(|call| call["method"] == "POST" && call["path"] == "/v2/pods")
        .unwrap();
    assert!(create["request"].to_string().len() < 20_000);
    create["request"]["gpu"]["minCudaVersion"] = json!("13");
    assert!(!specification.check(&create).1.is_empty(), "the check can fail");
}
