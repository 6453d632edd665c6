//! Damage that leaves most of an input's structure alone, so that it gets past the first checks.

use rand::RngExt;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use super::Random;

const EDGES: [u64; 14] = [0, 1, 2, 3, 7, 31, 33, 255, 4097, 1 << 24, (1 << 31) - 1, (1 << 32) - 1, 1 << 63, u64::MAX];

/// Overwrites a number, or changes a byte a little.
pub fn in_bytes(random: &mut Random, bytes: &mut [u8], at: usize) {
    let edge = EDGES.choose(random).unwrap().to_le_bytes();
    let width = [1, 4, 8].choose(random).copied().unwrap().min(bytes.len() - at);
    match random.random_range(0..4) {
        0 => bytes[at] = bytes[at].wrapping_add(*[1, 255].choose(random).unwrap()),
        1 => bytes[at] ^= 1 << random.random_range(0..8),
        _ => bytes[at..at + width].copy_from_slice(&edge[..width]),
    }
}

/// Changes one value, at any depth.
pub fn in_json(random: &mut Random, value: &mut Value) {
    let goes_deeper = random.random_range(0..12) > 0;
    match value {
        Value::Array(items) if !items.is_empty() => {
            let index = random.random_range(0..items.len());
            match random.random_range(0..3) {
                _ if goes_deeper => in_json(random, &mut items[index]),
                0 => items.truncate(index),
                1 => items.push(items[index].clone()),
                _ => items.reverse(),
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            let key = fields.keys().nth(random.random_range(0..fields.len())).unwrap().clone();
            if goes_deeper { in_json(random, &mut fields[&key]) } else { drop(fields.remove(&key)) }
        }
        Value::Number(number) if number.is_f64() => *value = json!([0.0, -1.0, 1e-300, 1e300].choose(random)),
        Value::Number(_) => *value = json!(EDGES.choose(random)),
        Value::Bool(flag) => *flag = !*flag,
        Value::String(text) if goes_deeper => {
            *text = ["", "é", "0", "../x", "-1", "auto"].choose(random).unwrap().to_string()
        }
        _ => *value = [json!(null), json!([]), json!({}), json!(0), json!("")].choose(random).unwrap().clone(),
    }
}

/// Changes up to three lines, or their order.
pub fn in_json_lines(random: &mut Random, text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines().map(String::from));
    for _ in 0..random.random_range(1..=3) {
        // The first lines say what the others must be like.
        let end = if random.random() { lines.len().min(2) } else { lines.len() };
        let index = random.random_range(0..end);
        match random.random_range(0..16) {
            0 if lines.len() > 1 => drop(lines.remove(index)),
            1 => lines.push(lines[index].clone()),
            _ => {
                let mut value = serde_json::from_str(&lines[index]).unwrap();
                in_json(random, &mut value);
                lines[index] = value.to_string();
            }
        }
    }
    lines.join("\n") + "\n"
}

/// Cuts a stretch out of `text`, or puts one of its stretches in somewhere.
pub fn in_text(random: &mut Random, text: &str) -> String {
    let mut characters = Vec::from_iter(text.chars());
    let start = random.random_range(0..=characters.len());
    let stretch = start..characters.len().min(start + random.random_range(1..20));
    let at = random.random_range(0..=characters.len());
    match random.random_range(0..3) {
        0 => drop(characters.drain(stretch)),
        1 => drop(characters.splice(at..at, characters[stretch].to_vec())),
        _ => characters.insert(at, *['"', '\\', '{', '[', '<', '>', ',', '\n', 'é', '｜'].choose(random).unwrap()),
    }
    String::from_iter(characters)
}
