//! The engine through its public interface, on generated models.

mod common;
mod crowd;
mod families;
mod faults;
mod gpu;
mod invariance;
mod model_files;
mod outliers;
mod planning;
mod policies;
mod sequences;
mod traces;
