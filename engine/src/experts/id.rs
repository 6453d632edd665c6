//! The name of an expert.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertId {
    pub layer: usize,
    pub expert: usize,
}
