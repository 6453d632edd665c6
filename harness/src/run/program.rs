//! The command lines of each kind of arm, and how to read what they print.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::setup::Setup;
use crate::plan::{Arm, Phase, Program, Start};
use crate::record::Bench;

/// The processes of one timed pass. `turns` is the socket on which it is to take turns.
pub fn bench(setup: &Setup, index: usize, particle: &Path, tokens: &Path, turns: Option<&Path>) -> Vec<Vec<String>> {
    let arm = &setup.plan.arms[index];
    let workload = &setup.plan.workload;
    let prompt = workload.prompt_tokens;
    let decode = workload.decode_tokens;
    let Program::LlamaBench(own) = &arm.program else {
        let mut flags = Vec::from_iter(turns.map(|socket| format!("--turns={}", socket.display())));
        flags.extend(workload.is_greedy().then(|| "--greedy".into()));
        flags.push("--json".into());
        let call = Call { subcommand: "bench", tokens, prompt, decode, sequences: workload.sequences, flags };
        return vec![call.words(arm, &setup.models[index].path, particle)];
    };
    // Two runs, because one cannot time the prompt from an empty context and the decode steps after it.
    let tests = [(prompt, 0, 0), (0, decode, prompt)].into_iter().filter(|test| test.0 + test.1 > 0);
    let words = |(prompt, decode, depth)| {
        let test = format!("-p {prompt} -n {decode} -d {depth} -r 1 -o json");
        let mut words = own.clone();
        words.extend(["-m".into(), setup.models[index].path.display().to_string()]);
        words.extend(test.split(' ').chain((arm.start == Start::Cold).then_some("--no-warmup")).map(String::from));
        words
    };
    tests.map(words).collect()
}

/// One use of Particle's fixed interface, `bench` or `logits`.
pub struct Call<'a> {
    pub subcommand: &'a str,
    pub tokens: &'a Path,
    pub prompt: usize,
    pub decode: usize,
    pub sequences: usize,
    /// They follow the arm's settings.
    pub flags: Vec<String>,
}

impl Call<'_> {
    pub fn words(&self, arm: &Arm, model: &Path, particle: &Path) -> Vec<String> {
        let particle = particle.display().to_string();
        let values = [
            ("model", model.display().to_string()),
            ("tokens", self.tokens.display().to_string()),
            ("prompt-tokens", self.prompt.to_string()),
            ("decode-tokens", self.decode.to_string()),
        ];
        let mut args = vec![self.subcommand.to_owned()];
        args.extend(values.iter().flat_map(|(name, value)| [format!("--{name}"), value.clone()]));
        // Not every program knows the flag.
        args.extend((self.sequences > 1).then(|| format!("--sequences={}", self.sequences)));
        let values = [&values[..], &[("sequences", self.sequences.to_string())]].concat();
        args.extend(arm.flags().chain(self.flags.iter().cloned()));
        let fill = |word: &String| match word.as_str() {
            "{args}" => args.clone(),
            "{particle}" => vec![particle.clone()],
            _ => vec![
                values.iter().fold(word.clone(), |word, (name, value)| word.replace(&format!("{{{name}}}"), value)),
            ],
        };
        match &arm.program {
            Program::Command(words) | Program::LlamaBench(words) => words.iter().flat_map(fill).collect(),
            Program::Binary(path) => [vec![path.clone()], args].concat(),
            Program::ThisBuild => [vec![particle], args].concat(),
        }
    }
}

/// Reads the standard output of a pass's processes.
pub fn parse(program: &Program, printed: &[String], judged: Phase) -> Result<Bench, String> {
    let bench = match program {
        Program::LlamaBench(_) => llama_bench(printed)?,
        _ => last_json(&printed[0], '{')?,
    };
    match bench.speed(judged) {
        Some(_) => Ok(bench),
        None => Err(format!("its JSON has no positive `{}_tps`", judged.name())),
    }
}

fn llama_bench(printed: &[String]) -> Result<Bench, String> {
    #[derive(Deserialize)]
    struct Test {
        n_gen: usize,
        avg_ts: f64,
        #[serde(default)]
        build_commit: Value,
    }
    let mut bench = Bench::default();
    for text in printed {
        let [test]: [Test; 1] = last_json::<Vec<Test>>(text, '[')?
            .try_into()
            .map_err(|_| "llama-bench ran several tests: give each of its options one value, and no -p, -n or -d")?;
        *if test.n_gen > 0 { &mut bench.decode_tps } else { &mut bench.prefill_tps } = Some(test.avg_ts);
        bench.details.insert("version".into(), test.build_commit);
    }
    Ok(bench)
}

/// The last JSON value that starts a line with `opening`, for programs log around their results.
fn last_json<T: serde::de::DeserializeOwned>(text: &str, opening: char) -> Result<T, String> {
    let mut starts = text.rmatch_indices(opening).map(|found| found.0);
    let start = starts.find(|&at| at == 0 || text[..at].ends_with('\n')).unwrap_or(0);
    let fault = |cause| format!("it did not print bench's JSON ({cause}) but `{:.80}`", text[start..].trim());
    T::deserialize(&mut serde_json::Deserializer::from_str(&text[start..])).map_err(fault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_found_among_log_lines() {
        let printed = "loading {model}\n{\n  \"decode_tps\": 3.5,\n  \"more\": {\"a\": 1}\n}\nbye\n";
        assert_eq!(parse(&Program::ThisBuild, &[printed.into()], Phase::Decode).unwrap().decode_tps, Some(3.5));
        assert!(parse(&Program::ThisBuild, &[printed.into()], Phase::Prefill).unwrap_err().contains("prefill_tps"));
        assert!(parse(&Program::ThisBuild, &["hello".into()], Phase::Decode).unwrap_err().contains("`hello`"));
    }

    #[test]
    fn llama_bench_gives_one_phase_a_run() {
        let printed = [r#"[{"n_gen": 0, "avg_ts": 200.0}]"#.into(), r#"[{"n_gen": 8, "avg_ts": 60.0}]"#.into()];
        let bench = parse(&Program::LlamaBench(Vec::new()), &printed, Phase::Decode).unwrap();
        assert_eq!((bench.prefill_tps, bench.decode_tps), (Some(200.0), Some(60.0)));
    }
}
