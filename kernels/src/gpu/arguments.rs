//! What kernels are given. Each struct has the layout of its namesake in the sources, where its fields are explained.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

/// The values are those of the `TILES_` macros in product.h.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TileKind {
    Direct,
    Listed,
    Picked,
    Heads,
    Given,
    Answered,
}

structs! {
    /// copy.cu
    CopyArguments { from: Address, to: Address, quads: u64 }

    /// receive.cu
    ReceiveArguments { delivered: Address, branches: Address, rows: Address, outputs: Address, number: u64, tiles: Address }

    /// ask.cu
    AskArguments {
        source: Address,
        norm: Address,
        input: Address,
        picks: Address,
        asked: Address,
        number: u64,
        routers: [RouteArguments; 2],
    }

    /// listen.cu
    ListenArguments { answer: Address, tiles: Address, words: u64, number: u64 }

    /// embed.cu
    EmbedArguments { rows: Address, out: Address, scale_bits: u64 }

    /// prepare.cu
    PrepareArguments { source: Address, norm: Address, out: Address, order: Address, is_beside: u64 }

    /// product.h
    ProductArguments {
        weights: Address,
        up: Address,
        bias: Address,
        up_bias: Address,
        input: Address,
        norm: Address,
        output: Address,
        rows: u64,
        output_stride: u64,
        tokens: u64,
        scale_bits: u64,
        tiles: Address,
        order: Address,
        logits: Address,
        selection_bias: Address,
        picks: Address,
        routed_output: Address,
        shared_output: Address,
        shared_gate: Address,
        expert_scales: Address,
    }

    /// list.cu
    ListArguments { picks: Address, table: Address, tiles: Address, order: Address, routed: u64, branches: u64 }

    /// draw.cu
    DrawArguments { logits: Address, draws: Address, drawn: Address, length: u64 }

    /// tile.h
    Tile { weights: Address, up: Address, bias: Address, up_bias: Address, first: u32, count: u32 }

    /// `Router` in routing.h
    RouteArguments { logits: Address, bias: Address, scores: Address, ranking: Address, picks: Address }

    /// combine.cu
    CombineArguments {
        routed: Address,
        expert_scales: Address,
        shared_output: Address,
        shared_gates: Address,
        picks: Address,
        output: Address,
    }

    /// map.cu
    Operand { values: Address, stride: u32, step: u32, runs: u32, len: u32 }

    /// map.cu
    MapArguments {
        to: Operand,
        from: Operand,
        gates: Operand,
        weights: Address,
        tokens: Address,
        weight_count: u32,
        scale_bits: u32,
    }

    /// states.h
    Stretch { from: Address, to: Address, row: u32, tokens: u32 }

    /// states.h
    StateArguments {
        stretches: Address,
        input: Address,
        weights: Address,
        qkv: Address,
        alpha_bias: Address,
        output: Address,
        place: u64,
    }

    /// heads.h
    AttentionArguments {
        qkv: Address,
        cos_sin: Address,
        tokens: Address,
        pages: Address,
        query_norm: Address,
        key_norm: Address,
        sinks: Address,
        selection: Address,
        parts: Address,
        output: Address,
        layer_offset: u64,
        count: u64,
        runs: u64,
        selection_stride: u64,
    }

    /// heads.h
    Token { row: u32, position: u32, first_page: u32, first_window_page: u32 }
}

/// The size of `count` values in 4-byte words.
pub const fn words<T>(count: usize) -> usize {
    count * size_of::<T>() / 4
}

/// The address `words` after `address`.
pub fn after(address: Address, words: usize) -> Address {
    address + 4 * words as u64
}
