//! The formats, under their GGUF names and type IDs.

macro_rules! formats {
    ($($name:ident = $id:literal),*) => {
        /// How a tensor stores its weights. A row is a whole number of blocks.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Format { $($name = $id),* }

        impl Format {
            pub const ALL: &[Format] = &[$(Format::$name),*];

            pub fn name(self) -> &'static str {
                match self { $(Format::$name => stringify!($name)),* }
            }
        }
    };
}

formats!(
    F32 = 0,
    F16 = 1,
    BF16 = 30,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ2_S = 22,
    IQ3_XXS = 18,
    IQ3_S = 21,
    MXFP4 = 39,
    Q2_0 = 42
);

impl Format {
    /// The type ID in a GGUF file.
    pub fn id(self) -> u32 {
        self as u32
    }

    pub fn from_id(id: u32) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.id() == id)
    }

    /// Ignores letter case.
    pub fn from_name(name: &str) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| format.name().eq_ignore_ascii_case(name))
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.name())
    }
}
