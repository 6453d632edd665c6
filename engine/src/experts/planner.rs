//! Asks the policies, and turns their answers into loads. It is pure: the live store and a trace's replay both use it.
//!
//! Its layers are the model's, dense ones included.

use std::ops::Range;

use particle_kernels::registry::find;
use particle_kernels::routing::{DROPPED, Routes};
use particle_kernels::{Mixture, Pick};

use super::accuracy::{Accuracy, Kind};
use super::cache::{ExpertCache, Load, Schedule};
use crate::policy::cache::NewCachePolicy;
use crate::policy::route::Steer;
use crate::policy::{
    CACHE_POLICIES, CachePolicy, Decision, Layout, PREDICTORS, Predictor, Question, ROUTE_POLICIES, Routing, Tuning,
};
use crate::{Error, Result, Settings};

/// A token of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub token: u32,
    pub is_decode: bool,
    /// Whether its logits are, and so whether it reaches the last layer's experts.
    pub is_wanted: bool,
}

/// A route policy, and the caches that it is shown: they follow the picks alone, since whether a wrong guess displaces
/// an expert depends on when its read starts.
struct Steering {
    steer: Steer,
    tuning: Tuning,
    caches: Vec<ExpertCache>,
}

pub struct Planner {
    /// Those that have experts.
    layers: Range<usize>,
    mixture: Mixture,
    caches: Vec<ExpertCache>,
    new_policy: NewCachePolicy,
    pub policy: Box<dyn CachePolicy>,
    predictor: Box<dyn Predictor>,
    accuracy: Accuracy,
    pub depth: usize,
    steering: Option<Steering>,
}

/// The layers that are asked about while `layer` runs, each with its distance.
pub fn lookahead(
    layers: Range<usize>,
    layer: usize,
    depth: usize,
    tokens: usize,
) -> impl Iterator<Item = (usize, usize)> {
    // A prompt fills a layer's slots at the first guess, and a second guess could only evict from it.
    let depth = if tokens > 1 { depth.min(1) } else { depth };
    (1..=depth).map(move |ahead| (layer + ahead, ahead)).filter(move |(later, _)| layers.contains(later))
}

impl Planner {
    pub fn new(settings: &Settings, layers: Range<usize>, mixture: Mixture, slots: usize) -> Result<Planner> {
        let layout = Layout { layers: layers.len(), experts: mixture.experts, top_k: mixture.top_k };
        let caches = vec![ExpertCache::new(mixture.experts, mixture.top_k, slots); layers.len()];
        let new_policy = find(CACHE_POLICIES.all(), "cache-policy", Some(settings.cache_policy.get()))?.run;
        let new_predictor = find(PREDICTORS.all(), "predictor", Some(settings.predictor.get()))?.run;
        let steer = find(ROUTE_POLICIES.all(), "route-policy", Some(settings.route_policy.get()))?.run;
        Ok(Planner {
            layers,
            mixture,
            steering: settings.steers().then(|| Steering { steer, tuning: settings.tuning(), caches: caches.clone() }),
            caches,
            new_policy,
            policy: new_policy(layout),
            predictor: new_predictor(layout),
            accuracy: Accuracy::default(),
            depth: settings.prefetch.0,
        })
    }

    pub fn cache(&mut self, layer: usize) -> &mut ExpertCache {
        &mut self.caches[layer - self.layers.start]
    }

    /// The cache, with what the policy now thinks of each expert.
    fn valued(&mut self, layer: usize) -> &mut ExpertCache {
        let index = layer - self.layers.start;
        let cache = &mut self.caches[index];
        cache.values.iter_mut().enumerate().for_each(|(expert, value)| *value = self.policy.value(index, expert));
        if let Some(steering) = &mut self.steering {
            steering.caches[index].values.clone_from(&cache.values);
        }
        cache
    }

    pub fn value(&self, layer: usize, expert: usize) -> f64 {
        self.policy.value(layer - self.layers.start, expert)
    }

    /// Those of a batch's `rows` that reach `layer`.
    fn reaching<'a>(&self, layer: usize, rows: &'a [Row]) -> impl Iterator<Item = &'a Row> + use<'a> {
        let is_last = layer + 1 == self.layers.end;
        rows.iter().filter(move |row| row.is_wanted || !is_last)
    }

    pub fn steers(&self) -> bool {
        self.steering.is_some()
    }

    /// The picks after the route policy has seen each decode step's. A prompt needs most experts whatever it picks.
    pub fn steer(&self, layer: usize, rows: &[Row], routes: &Routes) -> Result<Vec<u32>> {
        let mut all = routes.experts();
        let Some(Steering { steer, tuning, caches }) = &self.steering else { return Ok(all) };
        let Mixture { experts, top_k, gating, .. } = self.mixture;
        let index = layer - self.layers.start;
        let of_prompts = self.reaching(layer, rows).zip(all.chunks(top_k)).filter(|(row, _)| !row.is_decode);
        let mut cached =
            caches[index].marks(caches[index].held().chain(of_prompts.flat_map(|(_, picks)| picks).copied()));
        let tokens = self.reaching(layer, rows).zip(all.chunks_mut(top_k)).enumerate();
        for (token, (_, picks)) in tokens.filter(|(_, (row, _))| row.is_decode) {
            let [scores, ranking] = [&routes.scores, &routes.ranking].map(|all| &all[token * experts..][..experts]);
            steer(&Decision { layer: index, gating, scores, ranking, cached: &cached, tuning: *tuning }, picks);
            picks.sort_by_key(|&pick| pick == DROPPED);
            for (rank, &pick) in picks.iter().enumerate().filter(|&(_, &pick)| pick != DROPPED) {
                if pick as usize >= experts || picks[..rank].contains(&pick) {
                    return Err(Error::Invalid(format!(
                        "`route-policy` picked {picks:?}, which are not different experts"
                    )));
                }
                cached[pick as usize] = true;
            }
        }
        Ok(all)
    }

    /// Tells the policies of a layer's picks, and has [`Planner::schedule`] follow.
    pub fn request(&mut self, layer: usize, rows: &[Row], routes: &Routes) -> Schedule {
        self.observe(layer, rows, routes);
        self.schedule(layer, routes, |_, _| ())
    }

    pub fn observe(&mut self, layer: usize, rows: &[Row], routes: &Routes) {
        let index = layer - self.layers.start;
        let by_token = routes.picks.chunks(self.mixture.top_k).zip(routes.scores.chunks(self.mixture.experts));
        let batch = Vec::from_iter(self.reaching(layer, rows).zip(by_token).map(|(row, (picks, scores))| {
            let ran = picks.iter().take_while(|pick| pick.expert != DROPPED).count();
            Routing { token: row.token, picks: &picks[..ran], scores }
        }));
        self.policy.observe(index, &batch);
        self.predictor.observe(index, &batch);
        let needed = self.valued(layer).marks(routes.experts());
        self.accuracy.settle(layer, (batch.len() == 1).then_some(&needed));
    }

    /// Plans the loads for a layer's picks, and assumes that those happen. `spare` first sees the cache and a flag for each
    /// needed expert, and may clear some.
    pub fn schedule(
        &mut self,
        layer: usize,
        routes: &Routes,
        spare: impl FnOnce(&ExpertCache, &mut [bool]),
    ) -> Schedule {
        let index = layer - self.layers.start;
        let mut needed = self.caches[index].marks(routes.experts());
        spare(&self.caches[index], &mut needed);
        if let Some(steering) = &mut self.steering {
            steering.caches[index].schedule(&needed);
        }
        self.caches[index].schedule(&needed)
    }

    pub fn lookahead(&self, layer: usize, rows: &[Row]) -> impl Iterator<Item = (usize, usize)> + use<> {
        lookahead(self.layers.clone(), layer, self.depth, rows.len())
    }

    pub fn needs_early_router(&self) -> bool {
        self.predictor.needs_early_router()
    }

    /// The experts that `layer` is expected to pick, the likeliest first. `early` has `top_k` for each of `rows`, or none.
    pub fn predict(&mut self, layer: usize, ahead: usize, rows: &[Row], early: &[Pick]) -> Result<Vec<u32>> {
        let is_last = layer + 1 == self.layers.end;
        let early = early.chunks(self.mixture.top_k).zip(rows).filter(|(_, row)| row.is_wanted || !is_last);
        let early = Vec::from_iter(early.flat_map(|(picks, _)| picks).copied());
        let tokens = Vec::from_iter(self.reaching(layer, rows).map(|row| row.token));
        let question = Question { layer: layer - self.layers.start, ahead, tokens: &tokens, early: &early };
        let mut totals = vec![None; self.mixture.experts];
        let mut expected = Vec::new();
        for Pick { expert, weight } in self.predictor.predict(&question) {
            let unknown = || Error::Invalid(format!("`predictor` named expert {expert}, which the model lacks"));
            let total = totals.get_mut(expert as usize).ok_or_else(unknown)?;
            expected.extend(total.is_none().then_some(expert));
            *total.get_or_insert(0f32) += weight;
        }
        if tokens.len() > 1 {
            let total = |expert: u32| totals[expert as usize].unwrap_or(0.0);
            expected.sort_by(|&a, &b| total(b).total_cmp(&total(a)));
        }
        Ok(expected)
    }

    /// The loads that are worth starting for `expected`. The caller notes in the cache those that it starts.
    pub fn guesses(&mut self, layer: usize, ahead: usize, rows: &[Row], expected: &[u32]) -> Vec<Load> {
        // What several tokens are expected to pick is all but certain to be picked by one of them.
        let is_sure = self.reaching(layer, rows).count() > 1;
        self.valued(layer);
        let pays = |rank, expert| is_sure || self.accuracy.consider(layer, expert, Kind::Predicted { ahead, rank });
        self.caches[layer - self.layers.start].admit(expected, pays)
    }

    /// Work for the disk during the output head, when the next token is unknown: in each layer, the most valued
    /// expert that is not cached. A route policy would steer round these, as it is not shown them.
    pub fn refills(&mut self) -> Vec<(usize, Load)> {
        if self.depth == 0 || self.steers() {
            return Vec::new();
        }
        let mut exchanges =
            Vec::from_iter(self.layers.clone().filter_map(|layer| Some((layer, self.valued(layer).best_exchange()?))));
        exchanges.sort_by(|(_, (a, _)), (_, (b, _))| b.total_cmp(a));
        let loads = exchanges.into_iter().map(|(layer, (_, load))| (layer, load));
        loads.filter(|&(layer, load)| self.accuracy.consider(layer, load.expert, Kind::Refill)).collect()
    }

    /// See [`ExpertCache::lend`].
    pub fn lend(&mut self, layer: usize, count: usize, takes_last: bool) -> Vec<usize> {
        let cache = self.valued(layer);
        let lent = if takes_last { cache.lend_last(count) } else { cache.lend(count) };
        if let Some(steering) = &mut self.steering {
            steering.caches[layer - self.layers.start].lend(count);
        }
        lent
    }

    /// Empties the caches, and has their policy start afresh.
    pub fn clear(&mut self) {
        let shown = self.steering.iter_mut().flat_map(|steering| &mut steering.caches);
        self.caches.iter_mut().chain(shown).for_each(ExpertCache::clear);
        let Mixture { experts, top_k, .. } = self.mixture;
        self.policy = (self.new_policy)(Layout { layers: self.layers.len(), experts, top_k });
    }
}

#[cfg(test)]
mod tests {
    use particle_kernels::registry::ROUTINGS;
    use particle_kernels::{Gating, Isa};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use rand::{RngExt, SeedableRng};
    use rand_xoshiro::Xoshiro256PlusPlus;

    use super::super::cache::Content;
    use super::*;
    use crate::settings::Name;

    fn rows(tokens: usize) -> Vec<Row> {
        vec![Row { token: 0, is_decode: tokens == 1, is_wanted: true }; tokens]
    }

    /// The cached experts after feeding batches of one pick a token.
    fn cached_after(policy: &'static str, slots: usize, batches: &[&[u32]]) -> Vec<u32> {
        let mixture = Mixture { experts: 8, top_k: 1, ..Mixture::default() };
        let settings = Settings { cache_policy: Name::new(policy), ..Settings::default() };
        let mut planner = Planner::new(&settings, 0..1, mixture, slots).unwrap();
        for picks in batches {
            let mut routes = Routes::default();
            routes.scores = vec![1.0; 8 * picks.len()];
            routes.assign(&mixture, picks).unwrap();
            planner.request(0, &rows(picks.len()), &routes);
        }
        let mut held = Vec::from_iter(planner.cache(0).held());
        held.sort_unstable();
        held
    }

    #[test]
    fn each_policy_evicts_by_its_own_rule() {
        let often_then_once: &[&[u32]] = &[&[0, 0, 0], &[1], &[2]];
        assert_eq!(cached_after("lru", 2, often_then_once), [1, 2]);
        assert_eq!(cached_after("lfu", 2, often_then_once), [0, 2]);
        assert_eq!(cached_after("decayed-lfu", 2, often_then_once), [0, 2]);
        let long_ago: &[&[u32]] = &[&[0; 300], &[1; 200], &[2]];
        assert_eq!(cached_after("lfu", 2, long_ago), [0, 2]);
        assert_eq!(cached_after("decayed-lfu", 2, long_ago), [1, 2]);
    }

    #[test]
    fn a_prompt_leaves_its_most_used_experts_behind() {
        assert_eq!(cached_after("lfu", 3, &[&[5, 5, 5, 0, 1, 1, 2, 3, 3, 3, 3, 7, 6]]), [1, 3, 5]);
    }

    /// The picks of 40 batches in three layers. `guess_seed` decides which guesses get to start.
    fn simulate(settings: &Settings, mixture: Mixture, slots: usize, seed: u64, guess_seed: u64) -> Vec<Vec<u32>> {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut disk = Xoshiro256PlusPlus::seed_from_u64(guess_seed);
        let mut planner = Planner::new(settings, 0..3, mixture, slots).unwrap();
        let mut all = Vec::new();
        for (batch, layer) in (0..40).flat_map(|batch| (0..3).map(move |layer| (batch, layer))) {
            let rows = rows(if batch % 10 == 0 { 9 } else { 1 });
            let mut routes = Routes::default();
            routes.scores = (0..rows.len() * mixture.experts).map(|_| random.random_range(-3.0..3.0)).collect();
            routes.choose(Isa::SCALAR, &mixture, None, ROUTINGS.all()[0].run);
            let picks = planner.steer(layer, &rows, &routes).unwrap();
            assert!(picks == routes.experts() || settings.steers() && rows.len() == 1);
            routes.assign(&mixture, &picks).unwrap();

            let Schedule { hits, misses } = planner.request(layer, &rows, &routes);
            let loaded = hits.iter().chain(&misses).map(|load| load.expert as u32);
            let cache = planner.cache(layer);
            let needed = cache.marks(picks.iter().copied());
            assert!(
                cache.marks(loaded) == needed && hits.len() + misses.len() == needed.iter().filter(|&&it| it).count()
            );
            assert_eq!(cache.held().count(), cache.marks(cache.held()).iter().filter(|&&it| it).count());
            for (later, ahead) in planner.lookahead(layer, &rows) {
                let early = if settings.steers() { &[][..] } else { &routes.picks };
                let mut expected = planner.predict(later, ahead, &rows, early).unwrap();
                expected.extend(Some(disk.random_range(0..mixture.experts as u32)).filter(|it| !expected.contains(it)));
                for load in planner.guesses(later, ahead, &rows, &expected).into_iter().filter(|_| disk.random()) {
                    planner.cache(later).contents[load.slot] = Content::Expert(load.expert);
                }
            }
            all.push(picks);
        }
        all
    }

    proptest! {
        #![proptest_config(Config { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn all_variants_load_what_is_picked_and_pick_the_same_whichever_guesses_start(
            seed: u64,
            (experts, top_k, spare) in (8..40usize, 1..7usize, 0..9usize),
            gating in prop::sample::select(&[Gating::Softmax, Gating::Sigmoid][..]),
        ) {
            let mixture = Mixture { experts, top_k, gating, normalize: true, scale: 1.0, width: 0, groups: None };
            for policy in CACHE_POLICIES.all() {
                for (predictor, route) in PREDICTORS.all().iter().flat_map(|it| ROUTE_POLICIES.all().iter().map(move |route| (it, route))) {
                    let settings = Settings {
                        cache_policy: Name::new(policy.name),
                        predictor: Name::new(predictor.name),
                        route_policy: Name::new(route.name),
                        prefetch: crate::settings::Count(2),
                        ..Settings::default()
                    };
                    let picks = |guess_seed| simulate(&settings, mixture, top_k + spare, seed, guess_seed);
                    prop_assert!(picks(1) == picks(2), "{} {} {}", policy.name, predictor.name, route.name);
                }
            }
        }
    }
}
