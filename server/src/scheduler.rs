//! Decides which requests run, and how many tokens of each go into the next step. It knows no model and no clock.

/// A request starts only if it and those before it have room to grow by so many positions, or to their end.
const HEADROOM: usize = 256;
/// The oldest prompt gets at least this part of a step, so that a stream of shorter ones cannot starve it.
const OLDEST_SHARE: usize = 4;
const MOST_RUNNING: usize = 1024;

/// What a request needs. Lists of them are in order of arrival.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// Its tokens so far, and how many more it may feed.
    pub len: usize,
    pub growth: usize,
    /// How many it could feed now.
    pub pending: usize,
    pub is_running: bool,
    /// Its prompt is done, and a client awaits its next token.
    pub is_replying: bool,
}

pub struct Scheduler {
    /// The positions of KV cache for all sequences, and those in a page.
    pub capacity: usize,
    pub page: usize,
    /// What a sequence takes beside its own pages, in positions.
    pub overhead: usize,
    /// The most requests that go on after their prompts.
    pub parallel: usize,
    /// The most prompt tokens in a step: with no reply in progress, and beside one.
    pub batch: usize,
    pub chunk: usize,
}

impl Scheduler {
    /// The most positions that a sequence of `len` tokens takes.
    pub fn footprint(&self, len: usize) -> usize {
        len.next_multiple_of(self.page) + self.overhead
    }

    /// How many of the first requests run. Later ones wait, and give up their sequences if they have any.
    pub fn admit(&self, demands: &[Demand]) -> usize {
        let mut now = 0;
        let mut soon = 0;
        let mut replies = 0;
        let fits = |(index, demand): &(usize, &Demand)| {
            now += self.footprint(demand.len);
            soon += self.footprint(demand.len + demand.growth.min(HEADROOM));
            replies += usize::from(demand.growth > 0);
            // The memory plan has room for any one sequence.
            *index == 0
                || if demand.is_running {
                    now <= self.capacity
                } else {
                    soon <= self.capacity && replies <= self.parallel
                }
        };
        demands.iter().enumerate().take(MOST_RUNNING).take_while(fits).count()
    }

    /// The positions that running requests leave to the prefix cache.
    pub fn spare(&self, running: &[Demand]) -> usize {
        self.capacity.saturating_sub(running.iter().map(|demand| self.footprint(demand.len)).sum())
    }

    /// The tokens that each running request feeds in the next step. Replies always go on; short prompts go first.
    pub fn share(&self, running: &[Demand]) -> Vec<usize> {
        let mut shares = Vec::from_iter(running.iter().map(|it| if it.is_replying { it.pending } else { 0 }));
        let mut left = if running.iter().any(|demand| demand.is_replying) { self.chunk } else { self.batch };
        let is_prompt = |&index: &usize| !running[index].is_replying && running[index].pending > 0;
        let mut prompts = Vec::from_iter((0..running.len()).filter(is_prompt));
        if let Some(&oldest) = prompts.first() {
            shares[oldest] = running[oldest].pending.min(left.div_ceil(OLDEST_SHARE));
            left -= shares[oldest];
        }
        prompts.sort_by_key(|&index| running[index].pending - shares[index]);
        for index in prompts {
            let more = left.min(running[index].pending - shares[index]);
            shares[index] += more;
            left -= more;
        }
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCHEDULER: Scheduler =
        Scheduler { capacity: 1 << 20, page: 64, overhead: 0, parallel: 4, batch: 16384, chunk: 256 };

    fn prompt(len: usize, growth: usize) -> Demand {
        Demand { len, growth, pending: len, ..Demand::default() }
    }

    #[test]
    fn scoring_requests_share_one_step_whatever_the_limit_on_replies() {
        let mut demands = vec![prompt(60, 0); 200];
        demands.extend([prompt(60, 9); 6]);
        assert_eq!(SCHEDULER.admit(&demands), 204);
        assert_eq!(SCHEDULER.share(&demands[..204]), [60; 204]);
    }

    #[test]
    fn a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
        let reply = Demand { pending: 1, is_running: true, is_replying: true, ..prompt(90, 9) };
        assert_eq!(SCHEDULER.share(&[reply, prompt(9000, 9), prompt(30, 9)]), [1, 226, 30]);
        assert_eq!(SCHEDULER.share(&[reply, prompt(9000, 9), prompt(150, 9), prompt(140, 9)]), [1, 64, 52, 140]);
    }

    #[test]
    fn in_tight_memory_all_finish_and_none_overdraws() {
        let scheduler = Scheduler { capacity: 2048, overhead: 64, batch: 512, ..SCHEDULER };
        let mut queue = Vec::from_iter((1..40).map(|at| prompt(1 + at * 97 % 700, at * 211 % 1200)));
        let mut preemptions = 0;
        for _ in 0..40_000 {
            let count = scheduler.admit(&queue);
            for demand in queue[count..].iter_mut().filter(|demand| demand.is_running) {
                *demand = prompt(demand.len, demand.growth);
                preemptions += 1;
            }
            assert!(queue[..count].iter().map(|it| scheduler.footprint(it.len)).sum::<usize>() <= scheduler.capacity);
            for (share, demand) in scheduler.share(&queue[..count]).into_iter().zip(&mut queue) {
                demand.is_running = true;
                demand.pending -= share;
                if demand.pending == 0 && demand.growth > 0 {
                    *demand = Demand {
                        len: demand.len + 1,
                        growth: demand.growth - 1,
                        pending: 1,
                        is_replying: true,
                        ..*demand
                    };
                }
            }
            queue.retain(|demand| demand.pending > 0);
        }
        assert!(queue.is_empty() && (1..40).contains(&preemptions), "{preemptions} preemptions");
    }
}
