//! Which format each tensor gets.

use std::fmt;
use std::str::FromStr;

use particle_kernels::Format::{self, *};

use crate::{Error, Result};

/// The mixes, by name, with the format of most of their matrices.
const MIXES: [(&str, Format); 6] =
    [("Q4_K_M", Q4_K), ("Q5_K_M", Q5_K), ("Q6_K", Q6_K), ("Q8_0", Q8_0), ("BF16", BF16), ("F32", F32)];
const EXPERT_FORMATS: [Format; 7] = [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, BF16];

/// Parts of the names of the matrices that gate, select, or expand a low rank. They are a small share of any model.
const SMALL_AND_SENSITIVE: [&str; 7] = ["ssm_alpha", "ssm_beta", "ssm_ba", "hc_", "indexer", "attn_k_b", "attn_v_b"];

/// A mix of formats, written `MIX` or `MIX+EXPERTS`. `Q3_K` and `Q2_K` alone are short for `Q4_K_M+..`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    name: &'static str,
    base: Format,
    /// The format of the routed experts, if they do not follow the mix.
    experts: Option<Format>,
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.to_uppercase();
        let (mix, experts) = match upper.split_once('+') {
            Some((mix, experts)) => (mix, Some(experts)),
            None if upper == "Q3_K" || upper == "Q2_K" => (MIXES[0].0, Some(upper.as_str())),
            None => (upper.as_str(), None),
        };
        let unknown = |what, word, known: &[String]| {
            Error::Invalid(format!("cannot convert to the {what} `{word}`; choose from {}", known.join(", ")))
        };
        let found = MIXES.into_iter().find(|row| row.0 == mix);
        let (name, base) = found.ok_or_else(|| unknown("type", mix, &MIXES.map(|row| row.0.into())))?;
        let names = EXPERT_FORMATS.map(|format| format.to_string());
        let format = |word| match names.iter().position(|name| name == word) {
            Some(index) => Ok(EXPERT_FORMATS[index]),
            None => Err(unknown("expert type", word, &names)),
        };
        Ok(Self { name, base, experts: experts.map(format).transpose()? })
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)?;
        self.experts.map_or(Ok(()), |format| write!(out, "+{format}"))
    }
}

impl Recipe {
    /// The mix's number in `general.file_type`.
    pub(super) fn file_type(self) -> u32 {
        match self.base {
            Q4_K => 15,
            Q5_K => 17,
            Q6_K => 18,
            Q8_0 => 7,
            BF16 => 32,
            _ => 0,
        }
    }

    /// Experts that come as MXFP4 stay so, which loses nothing, unless a type was named for them.
    pub(super) fn keeps_mxfp4(self) -> bool {
        self.experts.is_none()
    }

    /// The format of the matrix `role` (its name without layer or suffix), whose rows have `columns` weights.
    /// `depth` is its layer and the number of layers.
    pub(super) fn format(self, role: &str, (layer, layers): (usize, usize), columns: usize) -> Format {
        let wanted = match (role, self.experts) {
            ("ffn_gate_inp", _) => F32,
            (_, Some(format)) if role.ends_with("_exps") => format,
            _ if !matches!(self.base, Q4_K | Q5_K) => self.base,
            ("output", _) => Q6_K,
            _ if SMALL_AND_SENSITIVE.iter().any(|part| role.contains(part)) => Q8_0,
            ("attn_qkv", _) => Q5_K,
            _ if is_sensitive(layer, layers) && (role == "attn_v" || role.starts_with("ffn_down")) => Q6_K,
            _ => self.base,
        };
        // Rows that are not whole super-blocks take small blocks of about the same error.
        let small = match wanted {
            Q2_K | Q3_K => Q4_0,
            Q4_K => Q5_0,
            _ => Q8_0,
        };
        [wanted, small].into_iter().find(|format| columns.is_multiple_of(format.block_len())).unwrap_or(BF16)
    }
}

/// As in llama.cpp's mixes, errors cost most in the first and last eighths; every third layer between joins them.
pub fn is_sensitive(layer: usize, layers: usize) -> bool {
    layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_mix_has_the_types_of_the_published_sarvam_file() {
        let recipe: Recipe = "q4_k_m".parse().unwrap();
        let wide: Vec<_> = (0..19).filter(|&layer| recipe.format("ffn_down_exps", (layer, 19), 1024) == Q6_K).collect();
        assert_eq!(wide, [0, 1, 4, 7, 10, 13, 16, 17, 18]);
        let formats =
            ["output", "token_embd", "attn_qkv", "ffn_gate_inp"].map(|role| recipe.format(role, (2, 19), 4096));
        assert_eq!(formats, [Q6_K, Q4_K, Q5_K, F32]);
        assert_eq!([576, 100].map(|columns| recipe.format("attn_q", (0, 1), columns)), [Q5_0, BF16]);
    }

    #[test]
    fn experts_take_a_type_of_their_own() {
        let recipe: Recipe = "Q2_K".parse().unwrap();
        assert_eq!(recipe.to_string(), "Q4_K_M+Q2_K");
        assert_eq!(["ffn_down_exps", "ffn_up_shexp"].map(|role| recipe.format(role, (0, 8), 256)), [Q2_K, Q4_K]);
        assert!("Q8_0+Q9".parse::<Recipe>().unwrap_err().to_string().contains("expert type `Q9`"));
    }
}
