//! Gets a runner ready, so that no step waits for weights or for a compiler.

use std::sync::Arc;

use particle_kernels::{Device, registry};

use super::lease::Lease;
use super::load::load;
use super::monitor::Monitor;
use super::pages::Pages;
use super::plan::shape;
use super::race::race;
use super::segment::{Phase, Segment};
use super::steps::Runner;
use crate::experts::source::Source;
use crate::experts::{ExpertRunner, Room, Store, tier};
use crate::settings::{Count, Name};
use crate::{Model, Result, Settings};

impl Runner {
    /// Plans the memory, starts the back end and brings the common weights in.
    pub fn new(model: Arc<Model>, settings: &Settings) -> Result<Runner> {
        let (model, source) = tier::attach(model, settings)?;
        Runner::with_source(model, settings, |_| Ok(source))
    }

    /// Like [`Runner::new`], with another source of experts. `source` is called only if they are streamed.
    pub fn with_source(
        model: Arc<Model>,
        settings: &Settings,
        source: impl FnOnce(&Model) -> Result<Arc<dyn Source>>,
    ) -> Result<Runner> {
        let shape = shape(&model, settings)?;
        race(&model, settings)?;
        let (plan, lease) = Lease::plan(&model, settings)?;
        let mut backend = registry::open(plan.device, &shape, plan.capacity(), &settings.choice(plan.device))?;
        let stream = |slots| {
            let room = Room {
                slots,
                has_odd_slots: plan.has_odd_slots(),
                is_mirrored: plan.device == Device::Cuda,
                pinned_bytes: plan.pinned as usize,
            };
            Store::new(model.clone(), source(&model)?, settings, &shape, room, &mut *backend)
        };
        let store = plan.slots.map(stream).transpose()?;
        let experts = model.weights.experts().filter(|_| store.is_none());
        let resident: Vec<_> = model.weights.common().chain(experts).collect();
        // CUDA reads the weights once, to copy them.
        if plan.device != Device::Cuda {
            load(&model, &resident, store.as_ref());
        }
        resident.into_iter().try_for_each(|weights| backend.keep(weights))?;

        let choice = backend.choice();
        let settings = Settings {
            expert_cache_slots: plan.slots.map(Count),
            prefill_chunk: Some(Count(plan.batch)),
            threads: Some(Count(choice.threads)),
            isa: choice.isa.map(Name::new),
            ssd_cache_policy: tier::policy(settings),
            ..settings.clone().with_kernels(Some(plan.device), choice)
        };
        let mut runner = Runner {
            experts: ExpertRunner::new(model.clone(), None, settings.prefetch.0),
            model,
            settings,
            plan,
            backend,
            pages: Pages::default(),
            monitor: Monitor::new(),
            embeddings: Vec::new(),
            capped: Vec::new(),
            lone_logit: Default::default(),
            saved_identity: Default::default(),
            _lease: lease,
        };
        // The rehearsal has no store, so that nothing is read and the expert cache learns nothing.
        runner.rehearse()?;
        runner.experts.store = store;
        Ok(runner)
    }

    /// See [`Store::claim_slots`].
    pub(super) fn claim_slots(&mut self) -> Result<()> {
        self.experts.store.iter_mut().try_for_each(|store| store.claim_slots(&mut self.monitor.recorder))
    }

    /// Goes through the forward pass with a batch of each kind, while the back end only notes the kernels it needs.
    fn rehearse(&mut self) -> Result<()> {
        if !self.backend.rehearse(true)? {
            return Ok(());
        }
        // One token's streamed experts run in either of two ways.
        let kinds = [
            (Phase::Decode, 1, 1, true),
            (Phase::Decode, 1, 1, false),
            (Phase::Decode, 2, 2, false),
            (Phase::Prefill, 2, 1, false),
        ];
        for (phase, tokens, logits, runs_ahead) in kinds {
            self.experts.runs_ahead = runs_ahead;
            let tokens = vec![0; tokens.min(self.plan.context)];
            self.step(&mut [Segment { phase, logits, ..Segment::new(&mut self.sequence(), &tokens) }], |_| ())?;
        }
        // In a prompt, the page faults of this buffer would keep the GPU waiting.
        self.embeddings.resize(self.plan.batch * self.model.embedding_bytes(), 0);
        self.backend.rehearse(false)?;
        self.take_metrics();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::synth::Preset;

    #[test]
    fn while_pages_are_slow_a_prompt_keeps_to_one_tokens_slots_and_gives_the_same_logits() {
        let folder = tempfile::tempdir().unwrap();
        let model = Preset::named("tiny").unwrap().model_in(folder.path());
        let mut settings = Settings { expert_cache_slots: Some(Count(14)), prefetch: Count(0), ..Settings::default() };
        settings.set("backend", "cpu").unwrap();
        let prompt = |runner: &mut Runner| {
            let tokens = Vec::from_iter(0..40);
            let mut logits = Vec::new();
            runner.step(&mut [Segment::new(&mut runner.sequence(), &tokens)], |it| logits.extend(it.logits)).unwrap();
            (logits, runner.take_metrics().hits as usize)
        };
        let (expected, _): (Vec<f32>, _) = prompt(&mut Runner::new(model.clone(), &settings).unwrap());
        let for_one_token = model.routed_layers().len() * model.config.shape.mixture.top_k;

        let mut runner = Runner::new(model, &settings).unwrap();
        runner.experts.store.as_mut().unwrap().pretend_pages_are_slow();
        prompt(&mut runner);
        let (logits, hits) = prompt(&mut runner);
        assert!(logits == expected && hits <= for_one_token, "{hits} hits");
        runner.claim_slots().unwrap();
        let (logits, hits) = prompt(&mut runner);
        assert!(logits == expected && hits > for_one_token, "{hits} hits");
    }
}
