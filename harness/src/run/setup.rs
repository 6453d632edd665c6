//! Finds every model, program and token that a plan needs, so that bad input is refused before anything is run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use particle_engine::{Error, Model, Result, pack, read_text, source, tokens};

use super::{Options, Progress, program, simd};
use crate::json::without_folders;
use crate::machine::{Host, balloon};
use crate::plan::{Arm, Comparison, Plan, Program, Source};
use crate::record::{Inputs, Record};
use crate::redact::portable;
use crate::{At, digest, workload};

const MAX_TEXT_BYTES: u64 = 256 << 20;
/// Larger files on a command line are data, and would take long to hash.
const MAX_PROGRAM_BYTES: u64 = 512 << 20;

/// A plan's comparisons, ready to run.
pub struct Prepared {
    pub(super) setups: Vec<Setup>,
    pub(super) started: Instant,
}

pub struct Setup {
    pub plan: Comparison,
    /// One for each arm.
    pub models: Vec<Subject>,
    /// Enough for the workload and for parity.
    pub tokens: Vec<u32>,
    /// Fewer than the plan's if the context has no room for them.
    pub greedy_tokens: usize,
    pub quality_chunks: Vec<Vec<u32>>,
    /// The SHA-256 of this build.
    pub build: String,
    tokens_origin: String,
    warnings: Vec<String>,
}

impl Setup {
    pub fn timed_tokens(&self) -> &[u32] {
        &self.tokens[..self.plan.workload.prompt_tokens + self.plan.workload.decode_tokens]
    }
}

/// What the harness needs to know of an arm's model. The model itself stays closed while arms run.
pub struct Subject {
    pub path: PathBuf,
    pub files: Vec<PathBuf>,
    /// Changes whenever a file is written.
    pub identity: String,
    pub vocab: usize,
    pub layers: usize,
    pub inputs: Inputs,
}

impl Prepared {
    /// `particle` is this build's executable.
    pub fn new(plan: &Plan, particle: &Path, progress: &dyn Fn(Progress)) -> Result<Self> {
        let started = Instant::now();
        let (models, texts, files) = Default::default();
        let mut finder = Finder { dir: &plan.dir, particle, progress, models, texts, files };
        Ok(Self { setups: plan.comparisons.iter().map(|plan| finder.setup(plan)).collect::<Result<_>>()?, started })
    }

    /// An empty record for each comparison, on this machine.
    pub(super) fn records(&self, plan: &Plan, options: &Options) -> Vec<Record> {
        let host = Host::probe(options.build.clone());
        let record = |setup: &Setup| Record {
            plan_sha256: plan.sha256.clone(),
            tokens_sha256: digest(bytemuck::cast_slice(
                &[setup.tokens.clone(), setup.quality_chunks.concat()].concat(),
            )),
            tokens_origin: setup.tokens_origin.clone(),
            host: host.clone(),
            warnings: setup.warnings.clone(),
            inputs: setup.models.iter().map(|model| model.inputs.clone()).collect(),
            ..Record::new(without_folders(&setup.plan))
        };
        self.setups.iter().map(record).collect()
    }
}

/// Remembers what it has opened, since a sweep asks for the same things again and again.
struct Finder<'a> {
    dir: &'a Path,
    particle: &'a Path,
    progress: &'a dyn Fn(Progress),
    models: HashMap<String, Rc<Opened>>,
    texts: HashMap<(String, String), Rc<[u32]>>,
    files: HashMap<PathBuf, String>,
}

struct Opened {
    path: PathBuf,
    model: Arc<Model>,
    fingerprint: String,
    identity: String,
}

impl Finder<'_> {
    fn setup(&mut self, plan: &Comparison) -> Result<Setup> {
        let (prompt, decode) = plan.checked_tokens();
        let needed = (prompt + decode).max(plan.workload.prompt_tokens + plan.workload.decode_tokens);
        let (mut models, mut warnings, mut greedy_tokens) =
            (Vec::<Subject>::new(), Vec::new(), plan.checks.greedy_tokens);
        for arm in &plan.arms {
            let fault = |cause: String| Error::Invalid(format!("arm `{}`: {cause}", arm.name));
            let mut opened = self.open(&arm.model)?;
            if arm.pack {
                let path = pack::beside(&opened.model, &opened.path, &mut Progress::of_bytes(self.progress))?;
                opened = self.open(&path.to_string_lossy())?;
            }
            let limit = arm.settings.iter().find(|pair| pair.0 == "max-context").and_then(|pair| pair.1.parse().ok());
            let context = opened.model.config.context.min(limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX));
            let chunk = plan.quality.text_file.as_ref().map_or(0, |_| plan.quality.context);
            for (what, count) in [("the workload", needed), ("a quality chunk", chunk)] {
                if count > context {
                    return Err(fault(format!("{what}'s {count} tokens exceed the context of {context}")));
                }
            }
            greedy_tokens = greedy_tokens.min(context - prompt - decode);
            arm.machine_memory.map_or(Ok(()), balloon::check)?;

            let subject = self.subject(arm, &opened, &mut warnings).map_err(|error| fault(error.to_string()))?;
            let vocab = models.first().unwrap_or(&subject).vocab;
            if subject.vocab != vocab {
                let advice = "to time unrelated models, list them under [sweep]";
                return Err(fault(format!(
                    "its vocabulary has {} words, the baseline's {vocab}; {advice}",
                    subject.vocab
                )));
            }
            models.push(subject);
        }
        let (tokens, tokens_origin) = self.workload(plan, needed, &mut warnings)?;
        Ok(Setup {
            tokens,
            tokens_origin,
            quality_chunks: self.quality_chunks(plan)?,
            build: self.hash(self.particle)?,
            plan: plan.clone(),
            models,
            greedy_tokens,
            warnings,
        })
    }

    fn open(&mut self, spec: &str) -> Result<Rc<Opened>> {
        if !self.models.contains_key(spec) {
            let path = source::resolve(spec, self.dir, &mut Progress::of_bytes(self.progress))?;
            let path = std::path::absolute(&path).at(&path)?;
            let model = Model::open(&path)?;
            let (fingerprint, identity) = (model.fingerprint()?, model.identity()?);
            self.models.insert(spec.into(), Rc::new(Opened { path, fingerprint, identity, model }));
        }
        Ok(self.models[spec].clone())
    }

    fn subject(&mut self, arm: &Arm, opened: &Opened, warnings: &mut Vec<String>) -> Result<Subject> {
        let words = match &arm.program {
            Program::ThisBuild => &["{particle}".into()],
            Program::Binary(path) => std::slice::from_ref(path),
            Program::Command(words) | Program::LlamaBench(words) => words.as_slice(),
        };
        let mut hashes = Vec::new();
        for (place, word) in words.iter().enumerate() {
            let path = match word.as_str() {
                "{particle}" => self.particle.into(),
                _ if place > 0 => self.dir.join(word),
                _ => program::locate(word, self.dir).ok_or_else(|| Error::Invalid(format!("no program `{word}`")))?,
            };
            if path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_PROGRAM_BYTES) {
                hashes.push(self.hash(&path)?);
            }
            if place == 0 && matches!(arm.program, Program::LlamaBench(_)) && simd::lacks_avx2(&path) {
                warnings.push(format!("{}: {}", arm.name, crate::report::NO_SIMD));
            }
        }
        let (model, files) = (&opened.model, opened.model.gguf.paths());
        let inputs = Inputs {
            model_fingerprint: opened.fingerprint.clone(),
            model_bytes: model.gguf.files.iter().map(|file| file.size() as u64).sum(),
            bytes_per_token: model.bytes_per_token(),
            program_sha256: if hashes.len() == 1 { hashes.remove(0) } else { digest(hashes.concat()) },
        };
        let (shape, identity) = (&model.config.shape, opened.identity.clone());
        Ok(Subject {
            path: opened.path.clone(),
            files,
            vocab: shape.vocabulary,
            layers: shape.layers,
            identity,
            inputs,
        })
    }

    fn hash(&mut self, path: &Path) -> Result<String> {
        if !self.files.contains_key(path) {
            self.files.insert(path.into(), digest(std::fs::read(path).at(path)?));
        }
        Ok(self.files[path].clone())
    }

    /// The IDs and where they are from. The baseline's model spells the text for every arm.
    fn workload(&mut self, plan: &Comparison, needed: usize, warnings: &mut Vec<String>) -> Result<(Vec<u32>, String)> {
        let spec = &plan.arms[0].model;
        let model = self.open(spec)?.model.clone();
        let (file, ids): (&str, Rc<[u32]>) = match &plan.workload.source {
            Source::Model => return workload::default_tokens(&model, needed).map(|(ids, origin)| (ids, origin.into())),
            Source::TokensFile(file) => (file, tokens::read(self.dir.join(file))?.into()),
            Source::TextFile(file) => (file, self.encode_file(spec, file)?),
            Source::Text(text) => {
                let ids = workload::encode(&model, text)?;
                if ids.len() < needed {
                    warnings.push(format!("The workload repeats its text of {} tokens to fill {needed}.", ids.len()));
                }
                ("the experiment's text", ids.into_iter().cycle().take(needed).collect())
            }
        };
        Ok((workload::first(&ids, needed, &model, Path::new(file))?, portable(file)))
    }

    /// The text in whole chunks, cut as `llama-perplexity` cuts it.
    fn quality_chunks(&mut self, plan: &Comparison) -> Result<Vec<Vec<u32>>> {
        let (quality, spec) = (&plan.quality, &plan.arms[0].model);
        let Some(file) = &quality.text_file else { return Ok(Vec::new()) };
        let ids = self.encode_file(spec, file)?;
        if ids.len() < quality.context {
            let cause = format!("it holds {} tokens, and one chunk needs {}", ids.len(), quality.context);
            return Err(Error::file(self.dir.join(file), cause));
        }
        // A model that opens every text with a marker gets it in place of each chunk's first token.
        let opening = workload::encode(&self.open(spec)?.model, "")?;
        let chunks = ids.chunks_exact(quality.context).take(quality.chunks);
        Ok(chunks.map(|chunk| [&opening, &chunk[opening.len()..]].concat()).collect())
    }

    fn encode_file(&mut self, spec: &str, file: &str) -> Result<Rc<[u32]>> {
        let key = (spec.to_owned(), file.to_owned());
        if !self.texts.contains_key(&key) {
            let text = read_text(self.dir.join(file), MAX_TEXT_BYTES)?.replace("\r\n", "\n");
            let ids = workload::encode(&self.open(spec)?.model, &text)?;
            self.texts.insert(key.clone(), ids.into());
        }
        Ok(self.texts[&key].clone())
    }
}
