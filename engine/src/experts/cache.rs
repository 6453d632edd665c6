//! Which expert is in which slot of one layer, and which makes room for another.

use particle_kernels::routing::DROPPED;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Empty,
    /// Its memory is working memory for a long prompt.
    Lent,
    /// It is out of the cache until the batch ends.
    Withheld,
    Expert(usize),
}

impl Content {
    pub fn is_usable(self) -> bool {
        !matches!(self, Content::Lent | Content::Withheld)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub expert: usize,
    pub slot: usize,
}

/// How to get a batch's experts. A slot may appear again, to be reused once its last expert has been computed.
#[derive(Debug, Default)]
pub struct Schedule {
    /// Those whose slots are reused first come first.
    pub hits: Vec<Load>,
    pub misses: Vec<Load>,
}

#[derive(Clone)]
pub struct ExpertCache {
    top_k: usize,
    pub contents: Vec<Content>,
    /// What keeping each expert is worth, as the policy last said.
    pub values: Vec<f64>,
}

impl ExpertCache {
    pub fn new(experts: usize, top_k: usize, slots: usize) -> ExpertCache {
        ExpertCache { top_k, contents: vec![Content::Empty; slots], values: vec![0.0; experts] }
    }

    pub fn clear(&mut self) {
        self.contents
            .iter_mut()
            .filter(|content| **content != Content::Lent)
            .for_each(|content| *content = Content::Empty);
    }

    /// The experts that have a slot.
    pub fn held(&self) -> impl Iterator<Item = u32> {
        self.contents
            .iter()
            .filter_map(|content| if let Content::Expert(expert) = content { Some(*expert as u32) } else { None })
    }

    fn value_in(&self, slot: usize) -> f64 {
        match self.contents[slot] {
            Content::Expert(expert) => self.values[expert],
            _ => f64::NEG_INFINITY,
        }
    }

    /// The usable slots that hold none of `pinned`, the least valuable first.
    pub fn victims(&self, pinned: &[bool]) -> Vec<usize> {
        let is_free = |&slot: &usize| match self.contents[slot] {
            Content::Empty => true,
            Content::Lent | Content::Withheld => false,
            Content::Expert(expert) => pinned.get(expert) != Some(&true),
        };
        let mut slots: Vec<_> = (0..self.contents.len()).filter(is_free).collect();
        slots.sort_by(|&a, &b| self.value_in(a).total_cmp(&self.value_in(b)));
        slots
    }

    /// A flag for each expert.
    pub fn marks(&self, experts: impl IntoIterator<Item = u32>) -> Vec<bool> {
        let mut marks = vec![false; self.values.len()];
        experts.into_iter().filter(|&expert| expert != DROPPED).for_each(|expert| marks[expert as usize] = true);
        marks
    }

    /// The `wanted` experts that are cached, and the others with the least valuable first.
    pub fn split(&self, wanted: &[bool]) -> (Vec<Load>, Vec<usize>) {
        let mut present = Vec::new();
        let mut absent = wanted.to_vec();
        for (slot, &content) in self.contents.iter().enumerate() {
            if let Content::Expert(expert) = content
                && std::mem::take(&mut absent[expert])
            {
                present.push(Load { expert, slot });
            }
        }
        let mut absent: Vec<_> = (0..absent.len()).filter(|&expert| absent[expert]).collect();
        absent.sort_by(|&a, &b| self.values[a].total_cmp(&self.values[b]));
        (present, absent)
    }

    /// Plans the loads for `needed`, and assumes that they happen.
    ///
    /// If all fit at once, none evicts another. Otherwise the misses pass through a ring of the least valuable slots,
    /// in rising order of value, so each is read once and the best are the ones left behind.
    pub fn schedule(&mut self, needed: &[bool]) -> Schedule {
        let (mut hits, absent) = self.split(needed);
        let mut ring = if absent.is_empty() { Vec::new() } else { self.victims(needed) };
        if ring.len() < absent.len() {
            ring = self.victims(&[]);
            let improves = |&(&slot, &expert): &(&usize, &usize)| self.value_in(slot) < self.values[expert];
            ring.truncate(ring.iter().zip(absent.iter().rev()).take_while(improves).count().max(self.top_k));
            hits.sort_by(|a, b| self.values[a.expert].total_cmp(&self.values[b.expert]));
        }
        let misses: Vec<_> =
            absent.into_iter().zip(ring.into_iter().cycle()).map(|(expert, slot)| Load { expert, slot }).collect();
        misses.iter().for_each(|load| self.contents[load.slot] = Content::Expert(load.expert));
        Schedule { hits, misses }
    }

    /// Places for as many of `expected` as fit without evicting one of them, in their order. `pays` is asked about
    /// each that is not cached, with its index and number.
    pub fn admit(&self, expected: &[u32], mut pays: impl FnMut(usize, usize) -> bool) -> Vec<Load> {
        let ranked = expected.iter().map(|&expert| expert as usize).enumerate();
        let absent = ranked.filter(|&(_, expert)| !self.contents.contains(&Content::Expert(expert)));
        let chosen = Vec::from_iter(absent.filter(|&(rank, expert)| pays(rank, expert)));
        let victims = if chosen.is_empty() { Vec::new() } else { self.victims(&self.marks(expected.iter().copied())) };
        chosen.into_iter().zip(victims).map(|((_, expert), slot)| Load { expert, slot }).collect()
    }

    /// The most valuable expert that is not cached.
    pub fn best_absent(&self) -> Option<usize> {
        let held = self.marks(self.held());
        let absent = (0..held.len()).filter(|&expert| !held[expert]);
        absent.max_by(|&a, &b| self.values[a].total_cmp(&self.values[b]))
    }

    /// The exchange that would add the most value, and how much, if any would.
    pub fn best_exchange(&self) -> Option<(f64, Load)> {
        let expert = self.best_absent()?;
        let kept = (0..self.contents.len()).filter(|&slot| self.contents[slot].is_usable());
        let slot = kept.min_by(|&a, &b| self.value_in(a).total_cmp(&self.value_in(b)))?;
        let gain = self.values[expert] - self.value_in(slot).max(0.0);
        (gain > 0.0).then_some((gain, Load { expert, slot }))
    }

    /// How many more slots could be lent.
    pub fn lendable(&self) -> usize {
        self.contents.iter().filter(|content| content.is_usable()).count().saturating_sub(self.top_k)
    }

    /// Like [`ExpertCache::lend`], but takes the last slots whatever they hold.
    pub fn lend_last(&mut self, count: usize) -> Vec<usize> {
        let kept = self.contents.len().saturating_sub(count).max(self.top_k);
        let more = Vec::from_iter((kept..self.contents.len()).filter(|&slot| self.contents[slot] != Content::Lent));
        self.contents.iter_mut().filter(|it| **it == Content::Lent).for_each(|content| *content = Content::Empty);
        self.contents[kept..].fill(Content::Lent);
        more
    }

    /// Makes `count` slots lent, but leaves `top_k`. Returns the ones that were not lent before.
    pub fn lend(&mut self, count: usize) -> Vec<usize> {
        let count = count.min(self.contents.len().saturating_sub(self.top_k));
        let lent: Vec<_> = (0..self.contents.len()).filter(|&slot| self.contents[slot] == Content::Lent).collect();
        lent.iter().skip(count).for_each(|&slot| self.contents[slot] = Content::Empty);
        let mut more = self.victims(&[]);
        more.truncate(count.saturating_sub(lent.len()));
        more.iter().for_each(|&slot| self.contents[slot] = Content::Lent);
        more
    }
}
