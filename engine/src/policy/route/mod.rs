//! How the router's scores and the cache's contents become picks. All but `exact` change the model.

mod interface;

pub use interface::{Decision, Steer, Tuning};

particle_kernels::table!(ROUTE_POLICIES: steer as Steer {
    exact: exact, "the model's own choice";
    cache_aware as "cache-aware": close, "raises the logits of cached experts by `cache-bias`, and keeps the best two picks";
    drop_missed as "drop-missed": close, "leaves out experts that are not cached and weigh less than `drop-below`";
});
