//! The JSON Schema of experiment files, for editors.

use particle_engine::SETTINGS;
use serde_json::{Map, Value, json};

use super::expand::VERSION;
use super::keys::{ARM, CHECKS, GATES, Key, Kind, LIMITS, QUALITY, RULES, WORKLOAD, names};

const POLICY_AXES: [&str; 4] = ["grouping", "cache-policy", "predictor", "route-policy"];

type Properties = Map<String, Value>;

/// The text of experiments/schema.json.
pub fn schema() -> String {
    let mut arm = or_lists(properties(ARM));
    for setting in SETTINGS {
        // A setting takes any value, because another build's arm may have other choices.
        let mut schema = json!({"description": setting.help});
        // Variants are not listed, or adding one to the registry would outdate the stored schema.
        let choices = (setting.choices)();
        if !choices.is_empty() && !choices.contains(&"reference") && !POLICY_AXES.contains(&setting.name) {
            schema["examples"] =
                choices.into_iter().map(|word| word.parse::<bool>().map_or(json!(word), Value::Bool)).collect();
        }
        arm.entry(setting.name).or_insert(schema);
    }
    let [keys, key_names] = ["arm", "arm-key"].map(|name| json!({"$ref": format!("#/definitions/{name}")}));
    let baseline = json!({
        "allOf": [keys],
        "propertyNames": key_names,
        "properties": {"command": true, "llama-bench": true},
        "additionalProperties": {"not": {"type": "array"}},
    });
    let sweep = json!({
        "allOf": [keys],
        "propertyNames": {"anyOf": [key_names, {"enum": Vec::from_iter(names(WORKLOAD))}]},
        "properties": or_lists(properties(WORKLOAD)),
    });

    let mut top = properties(RULES);
    let sections = [
        ("version", json!({"description": "The version of this format", "const": VERSION})),
        ("name", json!({"description": "The experiment's name, if not the file's", "type": "string"})),
        ("model", properties(ARM)["model"].clone()),
        ("workload", table(properties(WORKLOAD))),
        ("parity", table(properties(CHECKS))),
        ("quality", table(properties(QUALITY))),
        ("sweep", sweep),
        ("baseline", baseline),
        ("candidate", json!({"type": "array", "minItems": 1, "items": {"allOf": [keys], "propertyNames": key_names}})),
    ];
    top.extend(sections.map(|(name, schema)| (name.into(), schema)));
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Made by `cargo run -q -- experiment --schema > experiments/schema.json`",
        "title": "Particle experiment",
        "type": "object",
        "required": ["candidate"],
        "additionalProperties": false,
        "properties": top,
        "definitions": {
            "arm-key": {"enum": Vec::from_iter(arm.keys())},
            "arm": {"type": "object", "properties": arm},
            "gate": {"anyOf": [{"enum": GATES}, {"$ref": "#/definitions/limits"}]},
            "limits": table(properties(LIMITS)),
        },
    });
    crate::json::layout(&schema)
}

fn table(properties: Properties) -> Value {
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

/// Lets each key take a list of values to sweep over.
fn or_lists(mut properties: Properties) -> Properties {
    for one in properties.values_mut() {
        let description = one.as_object_mut().and_then(|fields| fields.shift_remove("description"));
        *one = json!({"anyOf": [one, {"type": "array", "minItems": 1, "items": one}], "description": description});
    }
    properties
}

fn properties<T>(keys: &[Key<T>]) -> Properties {
    let property = |key: &Key<T>| {
        let mut schema = match key.kind {
            Kind::Flag(_) => json!({"type": "boolean"}),
            Kind::Count(low, high, _) => json!({"type": "integer", "minimum": low, "maximum": high}),
            Kind::Number(low, high, _) => json!({"type": "number", "minimum": low, "maximum": high}),
            Kind::Bytes(_) => json!({"type": ["string", "integer"]}),
            Kind::Text(_) => json!({"type": "string"}),
            Kind::Words(_) => json!({"type": ["string", "array"], "items": {"type": "string"}}),
            Kind::Choice(choices, _) => json!({"enum": choices}),
            Kind::Parity(_) => json!({"$ref": "#/definitions/gate"}),
        };
        schema["description"] = key.help.into();
        (key.name.into(), schema)
    };
    keys.iter().map(property).collect()
}
