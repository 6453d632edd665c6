//! Which back end runs, with which kernels.

/// An enum whose values have fixed names in settings and results.
#[macro_export]
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[$variant_doc])* $variant),* }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $($name::$variant => $text),* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.name())
            }
        }
    };
}

named_enum!(Device { Cpu = "cpu", Cuda = "cuda", Metal = "metal" });

named_enum!(
    /// What quantized weights are multiplied with. Float weights and routers always get FP32.
    Activations {
        F32 = "f32",
        /// 8-bit integers with a scale for every 32.
        Q8 = "q8",
    }
);

impl Activations {
    /// Apple's GPUs have no instruction for 8-bit products.
    pub fn best_on(device: Device) -> Activations {
        if device == Device::Metal { Activations::F32 } else { Activations::Q8 }
    }

    /// What weights of `format` are multiplied with.
    pub fn with(self, format: crate::Format) -> Activations {
        if format.is_quantized() { self } else { Activations::F32 }
    }
}

/// The kinds of weights that have been multiplied.
#[derive(Clone, Copy, Default)]
pub(crate) struct FormatsSeen {
    floats: bool,
    quantized: bool,
}

impl FormatsSeen {
    pub fn note(&mut self, format: crate::Format) {
        *(if format.is_quantized() { &mut self.quantized } else { &mut self.floats }) = true;
    }

    /// What ran in place of `activations`, if anything did.
    pub fn fallback(self, activations: Activations) -> Option<(&'static str, String)> {
        let ran = if self.quantized { "q8, and f32 with float weights" } else { "f32" };
        (activations == Activations::Q8 && self.floats).then(|| ("activations", ran.to_string()))
    }
}

named_enum!(KvType {
    F32 = "f32",
    F16 = "f16",
    /// 8-bit integers, with an F16 scale for every 32 values of a head.
    Q8_0 = "q8_0",
});

impl KvType {
    /// The values of a head that share a scale.
    pub const GROUP: usize = 32;

    /// Of one value, without any scale.
    pub fn element_bytes(self) -> usize {
        match self {
            KvType::F32 => 4,
            KvType::F16 => 2,
            KvType::Q8_0 => 1,
        }
    }

    /// The scales of one key, or of one value.
    pub fn scales(self, head_size: usize) -> usize {
        if self == KvType::Q8_0 { head_size.div_ceil(KvType::GROUP) } else { 0 }
    }
}

named_enum!(Axis { Projection = "projection", Attention = "attention", Routing = "routing", Grouping = "grouping" });

/// Variants go by their names in the registry. `None` asks for the back end's fastest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub projection: Option<&'static str>,
    /// The projection variant of expert, shared and dense FFNs.
    pub ffn: Option<&'static str>,
    pub attention: Option<&'static str>,
    pub routing: Option<&'static str>,
    pub grouping: Option<&'static str>,
    pub activations: Activations,
    pub kv_type: KvType,
    pub isa: Option<&'static str>,
    pub threads: usize,
}

impl Choice {
    /// The grouping that runs one expert at a time.
    pub const UNGROUPED: &str = "single";

    pub fn fastest(threads: usize) -> Choice {
        Choice {
            projection: None,
            ffn: None,
            attention: None,
            routing: None,
            grouping: None,
            activations: Activations::Q8,
            kv_type: KvType::F16,
            isa: None,
            threads,
        }
    }

    pub fn reference(threads: usize) -> Choice {
        let reference = Some("reference");
        Choice {
            projection: reference,
            ffn: reference,
            attention: reference,
            routing: reference,
            grouping: Some(Choice::UNGROUPED),
            activations: Activations::F32,
            kv_type: KvType::F32,
            ..Choice::fastest(threads)
        }
    }
}
