//! The faults, from gross to subtle, and where each must be found.

use Fault::{Attention, File, Product, Routing};

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// In the products with the first of these tensors that the model has.
    Product(&'static [&'static str], InProduct),
    Attention(InAttention),
    Routing(InRouting),
    /// What no variant computes is planted in a copy of the model, which the arm runs in its place.
    File(InFile),
}

#[derive(Clone, Copy, PartialEq)]
pub enum InProduct {
    Scaled(f32),
    /// The last 32 columns are left out.
    LastBlock,
    LastBlockOfOneRow,
    OneRowNegated,
    TwoRowsSwapped,
    OneExpertScaled(f32),
    /// The last token of a tile gets the result of the one before.
    LastToken,
    /// Only the kernel for one token is wrong.
    StepsScaled(f32),
    /// Activations keep 6 bits of their 8.
    CoarseInputs,
}

#[derive(Clone, Copy, PartialEq)]
pub enum InAttention {
    ScoresScaled(f32),
    OutputScaled(f32),
    /// One head's queries are turned for the next position.
    OneHeadsRope,
    MissesItself,
    SeesTheNext,
    MissesTheFirst,
    /// Only the newest 256 positions are seen, which shows only at depth.
    Forgets,
    StepsMissThemselves,
    WrongKvHead,
    LastDimension,
    /// The softmax's sum starts at 1.
    Denominator,
}

#[derive(Clone, Copy, PartialEq)]
pub enum InRouting {
    NextBestForLast,
    PicksOneTwice,
    NeverTheLastExperts,
}

#[derive(Clone, Copy, PartialEq)]
pub enum InFile {
    /// Of an F32 tensor.
    Scaled(&'static str, f32),
    OneWeightScaled(&'static str, f32),
    /// The halves of a tensor change places.
    Rotated(&'static str),
    TwoExpertsSwapped,
    /// An F32 in the metadata, which acts from the first layer that uses it.
    Key(&'static str, f32),
}

const QKV: &[&str] = &["attn_qkv", "attn_v"];
const OUTPUT: &[&str] = &["attn_output"];
const ROUTER: &[&str] = &["ffn_gate_inp"];
const GATE: &[&str] = &["ffn_gate_exps", "ffn_gate"];
const UP: &[&str] = &["ffn_up_exps", "ffn_up"];
const DOWN: &[&str] = &["ffn_down_exps", "ffn_down"];
const EXPERTS: &[&str] = &["ffn_down_exps"];
const SHARED: &[&str] = &["ffn_down_shexp"];
const HEAD: &[&str] = &["output", "token_embd"];

/// A name, the operation to blame, and the fault.
pub const CATALOGUE: &[(&str, &str, Fault)] = &[
    ("embedding-rows", "embedding", File(InFile::Rotated("token_embd"))),
    ("attention-norm-3%", "attention-norm", File(InFile::Scaled("attn_norm", 1.03))),
    ("norm-epsilon", "attention-norm", File(InFile::Key("attention.layer_norm_rms_epsilon", 1000.0))),
    ("qkv-3%", "qkv", Product(QKV, InProduct::Scaled(1.03))),
    ("qkv-last-block", "qkv", Product(QKV, InProduct::LastBlock)),
    ("qkv-two-rows", "qkv", Product(QKV, InProduct::TwoRowsSwapped)),
    ("qkv-last-token", "qkv", Product(QKV, InProduct::LastToken)),
    ("scores-3%", "attention", Attention(InAttention::ScoresScaled(1.03))),
    ("attended-1%", "attention", Attention(InAttention::OutputScaled(1.01))),
    ("one-heads-rope", "attention", Attention(InAttention::OneHeadsRope)),
    ("rope-base", "attention", File(InFile::Key("rope.freq_base", 0.9))),
    ("key-norm", "attention", File(InFile::OneWeightScaled("attn_k_norm", 1.5))),
    ("mask-one-short", "attention", Attention(InAttention::MissesItself)),
    ("mask-one-long", "attention", Attention(InAttention::SeesTheNext)),
    ("mask-in-steps", "attention", Attention(InAttention::StepsMissThemselves)),
    ("first-position", "attention", Attention(InAttention::MissesTheFirst)),
    ("beyond-256", "attention", Attention(InAttention::Forgets)),
    ("wrong-kv-head", "attention", Attention(InAttention::WrongKvHead)),
    ("last-dimension", "attention", Attention(InAttention::LastDimension)),
    ("softmax-sum", "attention", Attention(InAttention::Denominator)),
    ("output-3%", "attention-output", Product(OUTPUT, InProduct::Scaled(1.03))),
    ("output-steps-1%", "attention-output", Product(OUTPUT, InProduct::StepsScaled(1.01))),
    ("output-one-rows-last-block", "attention-output", Product(OUTPUT, InProduct::LastBlockOfOneRow)),
    ("output-6-bit-inputs", "attention-output", Product(OUTPUT, InProduct::CoarseInputs)),
    ("ffn-norm-one-weight", "ffn-norm", File(InFile::OneWeightScaled("ffn_norm", 1.03))),
    ("router-3%", "router", Product(ROUTER, InProduct::Scaled(1.03))),
    ("router-last-block", "router", Product(ROUTER, InProduct::LastBlock)),
    ("next-best-expert", "routing", Routing(InRouting::NextBestForLast)),
    ("one-expert-twice", "routing", Routing(InRouting::PicksOneTwice)),
    ("last-experts-unseen", "routing", Routing(InRouting::NeverTheLastExperts)),
    ("gate-3%", "ffn", Product(GATE, InProduct::Scaled(1.03))),
    ("up-last-block", "ffn", Product(UP, InProduct::LastBlock)),
    ("down-3%", "ffn", Product(DOWN, InProduct::Scaled(1.03))),
    ("down-one-row", "ffn", Product(DOWN, InProduct::OneRowNegated)),
    ("dropped-expert", "ffn", Product(EXPERTS, InProduct::OneExpertScaled(0.0))),
    ("halved-expert", "ffn", Product(EXPERTS, InProduct::OneExpertScaled(0.5))),
    ("swapped-experts", "ffn", File(InFile::TwoExpertsSwapped)),
    ("shared-expert-3%", "ffn", Product(SHARED, InProduct::Scaled(1.03))),
    ("output-norm-1%", "output-norm", File(InFile::Scaled("output_norm", 1.01))),
    ("head-3%", "head", Product(HEAD, InProduct::Scaled(1.03))),
    ("head-last-block", "head", Product(HEAD, InProduct::LastBlock)),
    ("head-one-row", "head", Product(HEAD, InProduct::OneRowNegated)),
];
