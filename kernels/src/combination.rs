//! How a feed-forward block ends.

use crate::{Buffer, Matrix};

/// Which outputs of a feed-forward block are summed: the weighted routed ones in rank order, then the shared one.
#[derive(Clone, Copy)]
pub struct Combination<'a> {
    pub routed: bool,
    /// A further factor for each expert.
    pub expert_scales: Option<&'a Matrix>,
    pub shared: bool,
    /// Whether the shared output is multiplied by the sigmoid of the token's one value in `Packed`.
    pub is_shared_gated: bool,
    /// The residual has `residual_scale` times the sum added to it. Any other buffer is set to the sum.
    pub to: Buffer,
}

impl Combination<'_> {
    pub fn plain(routed: bool, shared: bool) -> Self {
        Combination { routed, expert_scales: None, shared, is_shared_gated: false, to: Buffer::Residual }
    }
}
