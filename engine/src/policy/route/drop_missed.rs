//! An expert of little weight is not worth a read.

use particle_kernels::routing::DROPPED;

use super::Decision;

pub fn steer(decision: &Decision, picks: &mut [u32]) {
    let total: f32 = picks.iter().map(|&expert| decision.scores[expert as usize]).sum();
    // The best pick stays, so that a token always has an expert.
    for pick in &mut picks[1..] {
        let expert = *pick as usize;
        if !decision.cached[expert] && decision.scores[expert] < decision.tuning.drop_below * total {
            *pick = DROPPED;
        }
    }
}
