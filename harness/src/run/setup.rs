//! Finds every model, program and token that a plan needs, so that bad input is refused before anything is run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use particle_engine::{Error, Model, Result, Tokenizer, pack, source, workload};
use particle_kernels::{Device, registry};

use super::locate::locate;
use super::options::Progress;
use super::simd;
use super::watch::{MODEL, PROGRAM, Watched};
use crate::json::rounded;
use crate::machine::{Host, balloon};
use crate::os::PermissionsExt;
use crate::plan::{Arm, Comparison, Plan, Program, Source};
use crate::quality::{Question, read_questions};
use crate::record::{Inputs, Record};
use crate::redact::portable;
use crate::work::{Work, work};
use crate::{At, digest};

/// Larger files on a command line are data, and would take long to hash.
const MAX_PROGRAM_BYTES: u64 = 512 << 20;
/// Prompts after which each back end's attention has several splits, and its prefill several tiles.
const CPU_DEPTH: usize = 300;
const GPU_DEPTH: usize = 1100;

/// A plan's comparisons, ready to run.
pub struct Prepared {
    pub(crate) setups: Vec<Setup>,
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
    pub questions: Vec<Question>,
    /// The shortest of the arms' contexts.
    pub context: usize,
    /// The length of the prompt that parity is to reach.
    pub depth: usize,
    /// The SHA-256 of this build.
    pub build: String,
    work: Vec<Work>,
    tokens_origin: String,
    warnings: Vec<String>,
    watched: Vec<Rc<Watched>>,
}

impl Setup {
    /// Fails if a program or a model is no longer what it was at the start.
    pub fn check_unchanged(&self) -> Result<()> {
        self.watched.iter().try_for_each(|watched| watched.check())
    }

    fn digest_of_tokens(&self) -> String {
        let mut all = [self.tokens.clone(), self.quality_chunks.concat()].concat();
        for question in &self.questions {
            all.extend(question.context.iter().chain(question.choices.iter().flat_map(|choice| &choice.tokens)));
            all.push(question.right as u32);
        }
        digest(bytemuck::cast_slice(&all))
    }

    pub fn timed_tokens(&self) -> &[u32] {
        &self.tokens[..self.plan.workload.bench().span()]
    }

    /// Those of the first sequence, whose logits are the ones that are checked.
    pub fn first_sequence(&self) -> &[u32] {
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
    pub experts: usize,
    pub inputs: Inputs,
}

impl Prepared {
    /// `particle` is this build's executable.
    pub fn new(plan: &Plan, particle: &Path, progress: &dyn Fn(Progress)) -> Result<Self> {
        let started = Instant::now();
        let mut finder = Finder { dir: &plan.dir, particle, progress, models: HashMap::new(), files: HashMap::new() };
        Ok(Self { setups: plan.comparisons.iter().map(|plan| finder.setup(plan)).collect::<Result<_>>()?, started })
    }

    /// An empty record for each comparison, on this machine.
    pub(crate) fn records(&self, plan: &Plan, host: &Host) -> Vec<Record> {
        let record = |setup: &Setup| Record {
            plan_sha256: plan.sha256.clone(),
            tokens_sha256: setup.digest_of_tokens(),
            chunks: setup.quality_chunks.len(),
            questions: setup.questions.len(),
            work: rounded(&setup.work),
            tokens_origin: setup.tokens_origin.clone(),
            host: host.clone(),
            warnings: setup.warnings.clone(),
            inputs: setup.models.iter().map(|model| model.inputs.clone()).collect(),
            ..Record::new(setup.plan.public())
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
    files: HashMap<PathBuf, Rc<Watched>>,
}

struct Opened {
    path: PathBuf,
    model: Arc<Model>,
    fingerprint: String,
    identity: String,
    contents: Rc<Watched>,
}

impl Opened {
    fn subject(&self, program_sha256: String) -> Subject {
        let model = &self.model;
        Subject {
            path: self.path.clone(),
            files: model.gguf.paths(),
            identity: self.identity.clone(),
            vocab: model.config.shape.vocabulary,
            layers: model.config.shape.layers,
            experts: model.config.shape.mixture.experts,
            inputs: Inputs {
                model_fingerprint: self.fingerprint.clone(),
                model_digest: self.contents.digest.clone(),
                model_bytes: model.gguf.files.iter().map(|file| file.size() as u64).sum(),
                bytes_per_token: model.bytes_per_token(),
                program_sha256,
            },
        }
    }
}

fn may_use_gpu(arm: &Arm) -> bool {
    let asked = arm.resolve().ok().and_then(|settings| settings.backend);
    let candidates = asked.map_or_else(registry::devices, |device| vec![device]);
    arm.gate.is_some() && candidates.iter().any(|&device| device != Device::Cpu)
}

impl Finder<'_> {
    fn setup(&mut self, plan: &Comparison) -> Result<Setup> {
        let (prompt, decode) = plan.checked_tokens();
        let needed = (prompt + decode).max(plan.workload.prompt_tokens + plan.workload.decode_tokens);
        let build = self.watch(self.particle)?;
        let mut watched = vec![build.clone()];
        let mut models = Vec::<Subject>::new();
        let mut warnings = Vec::new();
        let mut shortest_context = usize::MAX;
        for arm in &plan.arms {
            let fault = |cause: String| Error::Invalid(format!("arm `{}`: {cause}", arm.name));
            let mut opened = self.open(&arm.model)?;
            watched.push(opened.contents.clone());
            if arm.pack {
                let path = pack::beside(&opened.model, &opened.path, &mut Progress::of_bytes(self.progress))?;
                opened = self.open(&path.to_string_lossy())?;
                watched.push(opened.contents.clone());
            }
            let limit = arm.setting("max-context").and_then(|limit| limit.parse().ok());
            let context = opened.model.config.context.min(limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX));
            let chunk = plan.quality.text_file.as_ref().map_or(0, |_| plan.quality.context);
            for (what, count) in [("the workload", needed), ("a quality chunk", chunk)] {
                if count > context {
                    return Err(fault(format!("{what}'s {count} tokens exceed the context of {context}")));
                }
            }
            shortest_context = shortest_context.min(context);
            arm.machine_memory.map_or(Ok(()), balloon::check)?;

            let program = self.program(arm, &mut watched, &mut warnings).map_err(|error| fault(error.to_string()))?;
            let subject = opened.subject(program);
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
        let model = self.open(&plan.arms[0].model)?.model.clone();
        let first = plan.arms.iter().find(|arm| arm.program.is_particle() && arm.model == plan.arms[0].model);
        let settings = first.and_then(|arm| arm.resolve().ok());
        Ok(Setup {
            work: settings.map(|settings| work(&model, &settings, &plan.workload)).unwrap_or_default(),
            questions: self.questions(plan, &model, shortest_context)?,
            tokens,
            tokens_origin,
            quality_chunks: self.quality_chunks(plan)?,
            build: build.digest.clone(),
            plan: plan.clone(),
            models,
            greedy_tokens: plan.checks.greedy_tokens.min(shortest_context - prompt - decode),
            context: shortest_context,
            depth: plan.checks.depth.unwrap_or(if plan.arms.iter().any(may_use_gpu) { GPU_DEPTH } else { CPU_DEPTH }),
            warnings,
            watched,
        })
    }

    fn open(&mut self, spec: &str) -> Result<Rc<Opened>> {
        if !self.models.contains_key(spec) {
            let path = source::resolve(spec, self.dir, &mut Progress::of_bytes(self.progress))?;
            let path = std::path::absolute(&path).at(&path)?;
            let model = Model::open(&path)?;
            (self.progress)(Progress::Step { what: format!("reading {}", portable(spec)), done: 0.0 });
            let contents = Rc::new(Watched::new(&path, model.gguf.paths(), MODEL)?);
            let opened =
                Opened { path, fingerprint: model.fingerprint()?, identity: model.identity()?, contents, model };
            self.models.insert(spec.into(), Rc::new(opened));
        }
        Ok(self.models[spec].clone())
    }

    /// The digest of an arm's program, with the files on its command line.
    fn program(&mut self, arm: &Arm, watched: &mut Vec<Rc<Watched>>, warnings: &mut Vec<String>) -> Result<String> {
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
                _ => locate(word, self.dir).ok_or_else(|| Error::Invalid(format!("no program `{word}`")))?,
            };
            if let Some(file) = path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_PROGRAM_BYTES) {
                let contents = self.watch(&path)?;
                // The second file is an interpreter's script. A later one may be a log that the program writes.
                let is_code = hashes.len() < 2 || file.permissions().mode() & 0o111 != 0;
                hashes.push(contents.digest.clone());
                watched.extend(is_code.then_some(contents));
            }
            if place == 0 && matches!(arm.program, Program::LlamaBench(_)) && simd::lacks_avx2(&path) {
                warnings.push(format!("{}: {}", arm.name, crate::report::NO_SIMD));
            }
        }
        Ok(if hashes.len() == 1 { hashes.remove(0) } else { digest(hashes.concat()) })
    }

    fn watch(&mut self, path: &Path) -> Result<Rc<Watched>> {
        if !self.files.contains_key(path) {
            self.files.insert(path.into(), Rc::new(Watched::new(path, vec![path.into()], PROGRAM)?));
        }
        Ok(self.files[path].clone())
    }

    /// The IDs and where they are from. The baseline's model spells the text for every arm.
    fn workload(&mut self, plan: &Comparison, needed: usize, warnings: &mut Vec<String>) -> Result<(Vec<u32>, String)> {
        let source = match &plan.workload.source {
            Source::Model => workload::Input::Model,
            Source::TokensFile(file) => workload::Input::TokensFile(self.dir.join(file)),
            Source::TextFile(file) => workload::Input::TextFile(self.dir.join(file)),
            Source::Text(text) => workload::Input::Text(text.clone()),
        };
        let loaded =
            source.load(&self.open(&plan.arms[0].model)?.model, needed, needed.max(plan.workload.bench().span()))?;
        warnings.extend(loaded.warning);
        let origin = match &plan.workload.source {
            Source::Model => loaded.origin,
            Source::TokensFile(file) | Source::TextFile(file) => portable(file),
            Source::Text(_) => "the experiment's text".into(),
        };
        Ok((loaded.ids, origin))
    }

    fn questions(&self, plan: &Comparison, model: &Model, context: usize) -> Result<Vec<Question>> {
        let Some(file) = &plan.quality.choices_file else { return Ok(Vec::new()) };
        let tokenizer = Tokenizer::for_model(&model.gguf, None)?;
        read_questions(&self.dir.join(file), &tokenizer, plan.quality.questions.unwrap_or(usize::MAX), context)
    }

    /// The text in whole chunks, cut as `llama-perplexity` cuts it.
    fn quality_chunks(&mut self, plan: &Comparison) -> Result<Vec<Vec<u32>>> {
        let quality = &plan.quality;
        let spec = &plan.arms[0].model;
        let Some(file) = &quality.text_file else { return Ok(Vec::new()) };
        let tokenizer = Tokenizer::for_model(&self.open(spec)?.model.gguf, None)?;
        let ids = tokenizer.encode_file(&self.dir.join(file), quality.context.saturating_mul(quality.chunks))?;
        if ids.len() < quality.context {
            let cause = format!("it holds {} tokens, and one chunk needs {}", ids.len(), quality.context);
            return Err(Error::file(self.dir.join(file), cause));
        }
        // A model that opens every text with a marker gets it in place of each chunk's first token.
        let opening = tokenizer.encode("")?;
        let chunks = ids.chunks_exact(quality.context).take(quality.chunks);
        Ok(chunks.map(|chunk| [&opening, &chunk[opening.len()..]].concat()).collect())
    }
}
