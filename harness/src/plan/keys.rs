//! Every key of an experiment file, declared once for the parser and the JSON Schema.

use particle_engine::bench::MAX_SEQUENCES;
use particle_engine::{Error, Result, Size, suggest};

use super::{Arm, Checks, Entry, Gate, Limits, Method, Phase, Program, Quality, Rules, Source, Start, Value, Workload};
use Kind::{Bytes, Choice, Count, Flag, Number, Parity, Text, Words};

const MAX_TOKENS: usize = 1 << 24;
const MAX_SECONDS: f64 = 1e8;

pub struct Key<T> {
    pub name: &'static str,
    pub help: &'static str,
    pub kind: Kind<T>,
}

/// A key's type and range, with the function that stores its value.
pub enum Kind<T> {
    Flag(fn(&mut T, bool)),
    Count(usize, usize, fn(&mut T, usize)),
    Number(f64, f64, fn(&mut T, f64)),
    Bytes(fn(&mut T, u64)),
    Text(fn(&mut T, String)),
    Words(fn(&mut T, Vec<String>)),
    Choice(&'static [&'static str], fn(&mut T, usize)),
    Parity(fn(&mut T, Gate)),
}

const fn key<T>(name: &'static str, help: &'static str, kind: Kind<T>) -> Key<T> {
    Key { name, help, kind }
}

pub const RULES: &[Key<Rules>] = &[
    key(
        "rounds",
        "Timed rounds, in place of going on until the question is answered",
        Count(1, 100_000, |r, n| r.rounds = n),
    ),
    key("warmup", "Untimed rounds before them", Count(0, 100, |r, n| r.warmup = n)),
    key("control", "Time the baseline against itself, for the noise band", Flag(|r, on| r.control = on)),
    key(
        "judge",
        "The phase that the verdict is about",
        Choice(&["decode", "prefill"], |r, i| r.judge = [Phase::Decode, Phase::Prefill][i]),
    ),
    key("margin", "Percent within which speeds count as the same", Number(0.0, 100.0, |r, x| r.margin_percent = x)),
    key(
        "precision",
        "Stop once every interval is within this many percent",
        Number(0.0, 100.0, |r, x| r.precision_percent = Some(x)),
    ),
    key(
        "time-budget",
        "Stop a comparison once its passes have taken this many seconds",
        Number(0.0, MAX_SECONDS, |r, x| r.time_budget_s = Some(x)),
    ),
    key(
        "method",
        "Whether arms take turns within a round, or run whole passes",
        Choice(&["auto", "turns", "passes"], |r, i| r.method = [None, Some(Method::Turns), Some(Method::Passes)][i]),
    ),
    key("parity-only", "Check the gates, and time nothing", Flag(|r, on| r.parity_only = on)),
    key("timeout", "Seconds after which a pass counts as hung", Number(0.01, MAX_SECONDS, |r, x| r.timeout_s = x)),
    key("timeline", "Write a Perfetto trace of one extra pass of each arm", Flag(|r, on| r.timeline = on)),
];

pub const WORKLOAD: &[Key<Workload>] = &[
    key("prompt-tokens", "Prompt length, so also the context depth", Count(1, MAX_TOKENS, |w, n| w.prompt_tokens = n)),
    key("decode-tokens", "Decode steps", Count(0, MAX_TOKENS, |w, n| w.decode_tokens = n)),
    key(
        "sequences",
        "Sequences that share each batch; speeds are totals",
        Count(1, MAX_SEQUENCES, |w, n| w.sequences = n),
    ),
    key("greedy", "Steps need only their largest logit, so may prune the head", Flag(|w, on| w.greedy = Some(on))),
    key("text", "Text to take the tokens from", Text(|w, text| w.source = Source::Text(text))),
    key("text-file", "A file of such text", Text(|w, path| w.source = Source::TextFile(path))),
    key("tokens-file", "A file of token IDs", Text(|w, path| w.source = Source::TokensFile(path))),
];

pub const CHECKS: &[Key<Checks>] = &[
    key(
        "prompt-tokens",
        "The scalar reference's prompt length, if not the workload's",
        Count(1, MAX_TOKENS, |c, n| c.prompt_tokens = Some(n)),
    ),
    key("decode-tokens", "Its decode steps, likewise", Count(0, MAX_TOKENS, |c, n| c.decode_tokens = Some(n))),
    key(
        "greedy-tokens",
        "Further steps, on the reference's own picks",
        Count(0, MAX_TOKENS, |c, n| c.greedy_tokens = n),
    ),
    key(
        "positions",
        "Positions of each phase that the local check takes",
        Count(4, MAX_TOKENS, |c, n| c.positions = n),
    ),
    key("depth", "A prompt length that parity is to reach; 0 for none", Count(0, MAX_TOKENS, |c, n| c.depth = Some(n))),
    key("pin-routing", "Also run with the reference's expert picks", Flag(|c, on| c.pin_routing = on)),
    key("compare-prefill", "Also compare scalar, grouped and replayed prefill", Flag(|c, on| c.compare_prefill = on)),
];

pub const QUALITY: &[Key<Quality>] = &[
    key("text-file", "Text to measure perplexity and KL on", Text(|q, path| q.text_file = Some(path))),
    key("context", "Tokens in a chunk, whose second half is scored", Count(4, MAX_TOKENS, |q, n| q.context = n)),
    key("chunks", "The most chunks to score", Count(1, 100_000, |q, n| q.chunks = n)),
    key("choices-file", "Multiple-choice questions, as JSON Lines", Text(|q, path| q.choices_file = Some(path))),
    key("questions", "The most questions to ask; by default all", Count(1, 10_000_000, |q, n| q.questions = Some(n))),
];

pub const ARM: &[Key<Arm>] = &[
    key("name", "The arm's name in reports", Text(|a, name| a.name = name)),
    key("model", "A model, as for --model", Text(|a, model| a.model = model)),
    key("pack", "Run the pack beside the model, which is made if it is missing", Flag(|a, on| a.pack = on)),
    key("binary", "Another build of Particle", Text(|a, path| a.program = Program::Binary(path))),
    key("command", "Any command that prints bench's JSON", Words(|a, words| a.program = Program::Command(words))),
    key("llama-bench", "llama-bench and its options", Words(|a, words| a.program = Program::LlamaBench(words))),
    key("machine-memory", "Memory left to the machine, page cache included", Bytes(|a, n| a.machine_memory = Some(n))),
    key(
        "start",
        "Whether the model is in the page cache when a pass starts",
        Choice(&["warm", "cold"], |a, i| a.start = [Start::Warm, Start::Cold][i]),
    ),
    key("parity", "The gate for the arm's logits", Parity(|a, gate| a.gate = Some(gate))),
];

pub const GATES: [&str; 3] = ["local", "exact", "approximate"];

pub const LIMITS: &[Key<Limits>] = &[
    key("max-kl", "Mean KL divergence from the reference, in nats", Number(0.0, 1e6, |l, x| l.max_kl = x)),
    key("max-pinned-kl", "The same with routing pinned", Number(0.0, 1e6, |l, x| l.max_pinned_kl = Some(x))),
    key("min-top1", "Share of positions with the reference's top token", Number(0.0, 1.0, |l, x| l.min_top1 = x)),
    key("max-abs", "Largest error in any logit", Number(0.0, 1e6, |l, x| l.max_abs = Some(x))),
    key("max-ulps", "The same in last-place units", Count(0, u32::MAX as usize, |l, n| l.max_ulps = Some(n))),
    key("min-greedy", "Greedy tokens that must equal the reference's", Count(0, MAX_TOKENS, |l, n| l.min_greedy = n)),
];

pub fn names<T>(keys: &[Key<T>]) -> impl Iterator<Item = &'static str> {
    keys.iter().map(|key| key.name)
}

pub fn find<'k, T>(keys: &'k [Key<T>], entry: &Entry) -> Option<&'k Key<T>> {
    keys.iter().find(|key| key.name == entry.key)
}

pub fn unknown(entry: &Entry, known: impl Iterator<Item = &'static str>) -> Error {
    entry.error(format_args!("unknown key `{}`{}", entry.key, suggest(&entry.key, known)))
}

/// Stores every entry of a table that may hold only `keys`.
pub fn fill<T>(target: &mut T, keys: &[Key<T>], table: &Entry) -> Result<()> {
    for entry in table.table()? {
        find(keys, entry).ok_or_else(|| unknown(entry, names(keys)))?.set(target, entry)?;
    }
    Ok(())
}

impl<T> Key<T> {
    pub fn set(&self, target: &mut T, entry: &Entry) -> Result<()> {
        match self.kind {
            Flag(set) => set(target, choose(entry, &["true", "false"])? == 0),
            Count(low, high, set) => set(target, within(entry, "a whole number", low, high)?),
            Number(low, high, set) => set(target, within(entry, "a number", low, high)?),
            Bytes(set) => set(target, entry.text()?.parse::<Size>().map_err(|_| entry.expected("a size like 6GiB"))?.0),
            Text(set) => set(target, entry.text()?.into()),
            Words(set) => set(target, words(entry)?),
            Choice(choices, set) => set(target, choose(entry, choices)?),
            Parity(set) => set(target, gate(entry)?),
        }
        Ok(())
    }
}

/// A list of words, or one string that is split as a shell would.
fn words(entry: &Entry) -> Result<Vec<String>> {
    let Value::Text(line) = &entry.value else {
        return entry.items()?.iter().map(|item| Ok(item.text()?.into())).collect();
    };
    shlex::split(line).filter(|words| !words.is_empty()).ok_or_else(|| entry.expected("a command with matched quotes"))
}

fn choose(entry: &Entry, choices: &[&str]) -> Result<usize> {
    let text = entry.text()?;
    let index = choices.iter().position(|choice| choice.eq_ignore_ascii_case(text));
    index.ok_or_else(|| entry.expected(choices.join(" or ")))
}

fn within<N: std::str::FromStr + PartialOrd + std::fmt::Display>(
    entry: &Entry,
    kind: &str,
    low: N,
    high: N,
) -> Result<N> {
    let number = entry.text()?.parse().ok().filter(|number| low <= *number && *number <= high);
    number.ok_or_else(|| entry.expected(format_args!("{kind} from {low} to {high}")))
}

fn gate(entry: &Entry) -> Result<Gate> {
    if let Value::Table(entries) = &entry.value {
        let mut limits = Limits::default();
        // Whoever names a KL does not expect a tighter one behind it.
        limits.max_pinned_kl.take_if(|_| entries.iter().any(|entry| entry.key == "max-kl"));
        return fill(&mut limits, LIMITS, entry).map(|()| Gate::Limits(limits));
    }
    let choice = choose(entry, &GATES).map_err(|_| entry.expected("local, exact, approximate or a table of limits"))?;
    Ok([Gate::Local, Gate::Exact, Gate::Approximate][choice].clone())
}
