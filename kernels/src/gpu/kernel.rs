//! Kernel sources, and how each is specialized: sizes and formats are macros, fixed before compiling.

use std::fmt::Write;
use std::hash::{Hash, Hasher};

use crate::projection::as_on_gpu::run_gap;
use crate::{Device, Format, Gating, KvType, Matrix, PAGE, Shape};

macro_rules! programs {
    ($($name:ident = $($file:literal)+;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Program { $($name),* }

        impl Program {
            fn text(self) -> &'static str {
                match self {
                    $(Program::$name => concat!(
                        include_str!("source/common.h"),
                        $("#line 1 \"", $file, "\"\n", include_str!(concat!("source/", $file)),)+
                    )),*
                }
            }
        }
    };
}

programs! {
    Copy = "copy.cu";
    Ask = "inputs.h" "routing.h" "ask.cu";
    Listen = "listen.cu";
    Receive = "tile.h" "receive.cu";
    Embed = "formats.h" "embed.cu";
    Prepare = "inputs.h" "prepare.cu";
    ProductReference = "formats.h" "inputs.h" "tile.h" "product.h" "dot.h" "product_reference.cu";
    ProductVector = "formats.h" "inputs.h" "tile.h" "product.h" "dot.h" "stream.h" "routing.h" "product_vector.cu";
    ProductTensor = "formats.h" "inputs.h" "tile.h" "product.h" "halves.h" "product_tensor.cu";
    ProductWarpgroup = "formats.h" "inputs.h" "tile.h" "product.h" "halves.h" "product_warpgroup.cu";
    ProductInteger = "formats.h" "inputs.h" "tile.h" "product.h" "product_integer.cu";
    ProductSimdgroup = "formats.h" "inputs.h" "tile.h" "product.h" "product_simdgroup.cu";
    List = "tile.h" "list.cu";
    Sample = "draw.cu";
    Down = "formats.h" "inputs.h" "tile.h" "product.h" "dot.h" "stream.h" "down.cu";
    Route = "routing.h" "route.cu";
    Combine = "combine.cu";
    Map = "map.cu";
    Convolve = "states.h" "convolve.cu";
    Recur = "states.h" "recur.cu";
    StoreBlockKey = "heads.h" "store_block_key.cu";
    Select = "heads.h" "select.cu";
    Store = "heads.h" "store.cu";
    AttendReference = "heads.h" "attend_reference.cu";
    AttendSplit = "heads.h" "runs.h" "attend_split.cu";
    AttendSplitTensor = "heads.h" "runs.h" "query_halves.h" "attend_split_tensor.cu";
    AttendLong = "heads.h" "runs.h" "query_halves.h" "spans.h" "attend_long.cu";
    AttendTensor = "heads.h" "spans.h" "attend_tensor.cu";
    Merge = "heads.h" "runs.h" "merge.cu";
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub program: Program,
    pub threads: usize,
    /// Blocks that should fit on one multiprocessor at once.
    pub resident: usize,
    pub macros: Vec<(&'static str, usize)>,
    /// That of the weights, if it reads any.
    pub format: Option<Format>,
}

/// Every launch looks its kernel up, so this leaves out the macros' names, which a program seldom varies.
impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.program, self.threads, self.format).hash(state);
        self.macros.iter().for_each(|(_, value)| value.hash(state));
    }
}

impl Kernel {
    pub fn new(program: Program, threads: usize) -> Kernel {
        Kernel { program, threads, resident: 1, macros: Vec::with_capacity(28), format: None }
    }

    pub fn resident(self, resident: usize) -> Kernel {
        Kernel { resident, ..self }
    }

    pub fn with(mut self, macros: &[(&'static str, usize)]) -> Kernel {
        self.macros.extend(macros);
        self
    }

    /// For weights with the format and the columns of `like`.
    pub fn reading(self, like: &Matrix) -> Kernel {
        Kernel { format: Some(like.format), ..self.with(&[("COLUMNS", like.columns)]) }
    }

    /// The whole program, given the [`preamble`].
    pub fn text(&self, preamble: &str) -> String {
        let mut text = preamble.to_string();
        define(&mut text, &[("THREADS", self.threads), ("RESIDENT_BLOCKS", self.resident)]);
        define(&mut text, &[("PROGRAM", format!("{:?}", self.program))]);
        define(&mut text, &self.macros);
        if let Some(format) = self.format {
            let book = format.book();
            let sizes =
                [("BLOCK_LEN", format.block_len()), ("BLOCK_BYTES", format.block_bytes()), ("GAP", run_gap(format))];
            define(&mut text, &[("FORMAT", format.id() as usize), ("HAS_BOOK", usize::from(!book.is_empty()))]);
            define(&mut text, &sizes);
            if !book.is_empty() {
                let entries = Vec::from_iter(book.iter().map(|entry| format!("{entry}u")));
                text += &format!("TABLE u32 BOOK[] = {{{}}};\n", entries.join(","));
            }
        }
        text + self.program.text()
    }
}

fn define(text: &mut String, macros: &[(&str, impl std::fmt::Display)]) {
    macros.iter().for_each(|(name, value)| writeln!(text, "#define {name} {value}").expect("a string grows"));
}

/// The device's prelude, and the constants of a model.
pub fn preamble(device: Device, shape: &Shape, kv_type: KvType) -> String {
    let prelude = if device == Device::Metal { include_str!("source/metal.h") } else { include_str!("source/cuda.h") };
    let mut text = prelude.to_string();
    let mixture = &shape.mixture;
    let counts = [
        ("HIDDEN", shape.hidden),
        ("PAGE", PAGE),
        ("KV_F16", usize::from(kv_type == KvType::F16)),
        ("KV_Q8", usize::from(kv_type == KvType::Q8_0)),
        // A dense model never routes, but its arrays may not be empty.
        ("EXPERTS", mixture.experts.max(1)),
        ("TOP_K", mixture.top_k.max(1)),
        ("SIGMOID", usize::from(mixture.gating == Gating::Sigmoid)),
        ("NORMALIZE", usize::from(mixture.normalize)),
        ("GROUPS", mixture.groups.map_or(1, |groups| groups.count)),
        ("USED_GROUPS", mixture.groups.map_or(1, |groups| groups.used)),
        ("NONLINEARITY", shape.nonlinearity as usize),
    ];
    let floats =
        [("EPSILON", shape.norm_epsilon), ("RESIDUAL_SCALE", shape.residual_scale), ("MIXTURE_SCALE", mixture.scale)];
    define(&mut text, &counts);
    define(&mut text, &floats.map(|(name, value)| (name, format!("float_of({}u)", value.to_bits()))));
    text
}
