//! Which experts to read before their router has asked.

mod interface;

pub use interface::{NewPredictor, Predictor, Question};

particle_kernels::table!(PREDICTORS: new as NewPredictor {
    early_router as "early-router": exact, "runs the later layer's router on the residual stream as it is now";
    transitions: exact, "learns which experts follow the last layer's picks; it runs no router";
});
