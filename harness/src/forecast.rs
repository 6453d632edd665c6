//! What a short run says about a model, and the decode speed that follows from a machine's limits.

use std::sync::Arc;

use particle_engine::bench::{Bench, Pass};
use particle_engine::trace::Trace;
use particle_engine::{Model, Result, Session, Settings};

/// The timings of a pass, and what its routers did.
pub fn trial(model: &Arc<Model>, settings: &Settings, ids: &[u32], bench: Bench) -> Result<(Pass, Trace)> {
    let mut session = Session::new(model.clone(), &settings.clone().with_room_for(bench.room()))?;
    session.record_trace();
    let pass = bench.run(&mut session, ids, |_| Ok(()))?;
    Ok((pass, session.take_trace().expect("the trace was started above")))
}

/// Decode tokens per second if reads are wholly hidden behind compute or compute behind them, and if neither is.
pub fn speeds(compute_s: f64, disk_bytes: f64, disk_gb_per_s: f64) -> [f64; 2] {
    let read_s = disk_bytes / (disk_gb_per_s * 1e9);
    [compute_s.max(read_s).recip(), (compute_s + read_s).recip()]
}
