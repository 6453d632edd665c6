//! The sizes of each layer's mixer, from the metadata.

use particle_kernels::{AttentionShape, DeltaShape, IndexerShape, LatentShape, MixerShape, Rope, Yarn};

use super::family::{Mixers, Trait};
use super::keys::{Keys, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use crate::Result;

/// The most floats in one layer's recurrent state.
const MAX_STATE: usize = 1 << 26;

/// What all layers have in common.
pub struct Reader<'a> {
    pub keys: &'a Keys<'a>,
    pub hidden: usize,
    pub context: usize,
}

impl Reader<'_> {
    pub fn mixer(&self, layer: usize) -> Result<MixerShape> {
        let keys = self.keys;
        Ok(MixerShape::Attention(match keys.family.mixers {
            Mixers::Attention => self.attention(layer, "")?,
            Mixers::Latent => self.latent(layer)?,
            Mixers::Windows { period } => {
                let window = keys.count("attention.sliding_window", 1..=1 << 30, None)?;
                let pattern = "attention.sliding_window_pattern";
                match self.is_listed(layer, pattern, pattern, period)? {
                    true => AttentionShape { window: Some(window), ..self.attention(layer, "_swa")? },
                    false => self.attention(layer, "")?,
                }
            }
            Mixers::Hybrid { is_grouped } => {
                let delta_net = self.delta_net(is_grouped)?;
                if self.is_listed(layer, "attention.recurrent_layers", "full_attention_interval", 4)? {
                    return Ok(MixerShape::DeltaNet(delta_net));
                }
                let shape = self.attention(layer, "")?;
                AttentionShape { is_gated: true, indexer: self.indexer(layer, &shape)?, ..shape }
            }
        }))
    }

    /// By a list of flags, or else unless the layer is the last of a period.
    fn is_listed(&self, layer: usize, list: &str, period: &str, usual_period: usize) -> Result<bool> {
        if self.keys.is_list(list) {
            return Ok(self.keys.entry(list, layer)? != Some(0));
        }
        Ok(!(layer + 1).is_multiple_of(self.keys.count(period, 0..=MAX_LAYERS, Some(usual_period))?))
    }

    /// `key` with `suffix`, if the file has that.
    fn key(&self, key: &str, suffix: &str) -> String {
        Some(format!("{key}{suffix}")).filter(|own| self.keys.has(own)).unwrap_or_else(|| key.into())
    }

    fn attention(&self, layer: usize, suffix: &str) -> Result<AttentionShape> {
        let keys = self.keys;
        let heads = keys.count_in(layer, "attention.head_count", 1..=MAX_HEADS, None)?;
        let kv_heads = keys.count_in(layer, "attention.head_count_kv", 1..=heads, Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return keys
                .refuse("attention.head_count_kv", format!("is {kv_heads}, which does not divide {heads} heads"));
        }
        let size = keys.count(&self.key("attention.key_length", suffix), 2..=MAX_HEADS, Some(self.hidden / heads))?;
        keys.count(&self.key("attention.value_length", suffix), size..=size, Some(size))?;
        let usual_scale = if keys.family.has(Trait::PostNorms) { 1.0 } else { 1.0 / (size as f32).sqrt() };
        let scale = keys.factor("attention.scale", usual_scale)?;
        Ok(AttentionShape::new(heads, kv_heads, size, self.rope(size, suffix)?, scale))
    }

    fn latent(&self, layer: usize) -> Result<AttentionShape> {
        let keys = self.keys;
        if !keys.has("attention.key_length_mla") {
            return keys.refuse(
                "attention.key_length_mla",
                "is missing, as in files from before April 2025; convert the model again",
            );
        }
        if keys.optional_factor("attention.temperature_scale")?.is_some() {
            return keys.refuse("attention.temperature_scale", "is not supported");
        }
        let heads = keys.count_in(layer, "attention.head_count", 1..=MAX_HEADS, None)?;
        keys.count_in(layer, "attention.head_count_kv", 1..=1, Some(1))?;
        let query_size = keys.count("attention.key_length_mla", 3..=MAX_HEADS, None)?;
        let rank = keys.multiple("attention.kv_lora_rank", 32, MAX_HEADS)?;
        let mut rope = self.rope(query_size - 1, "")?;
        let size = rank + rope.width();
        keys.count("attention.key_length", size..=size, Some(size))?;
        keys.count("attention.value_length", rank..=rank, Some(rank))?;
        let latent = LatentShape {
            query_rank: keys.count("attention.q_lora_rank", 0..=MAX_WIDTH, Some(0))?,
            plain_size: query_size - rope.width(),
            output_size: keys.count("attention.value_length_mla", 1..=MAX_HEADS, None)?,
        };
        let mut scale = 1.0 / (query_size as f32).sqrt();
        // With this key, YaRN sharpens the whole score, and not only its rotated part.
        if let (Some(yarn), Some(slope)) = (self.yarn()?, keys.optional_factor("rope.scaling.yarn_log_multiplier")?) {
            scale *= (1.0 + slope * yarn.factor.ln() as f32).powi(2);
            rope.magnitude = keys.factor("rope.scaling.yarn_attn_factor", 1.0)?.into();
        }
        Ok(AttentionShape { latent: Some(latent), ..AttentionShape::new(heads, 1, size, rope, scale) })
    }

    fn delta_net(&self, is_grouped: bool) -> Result<DeltaShape> {
        let keys = self.keys;
        let key_heads = keys.count("ssm.group_count", 1..=MAX_HEADS, None)?;
        let head_size = keys.multiple("ssm.state_size", 32, 512)?;
        let value_heads = keys.multiple("ssm.time_step_rank", key_heads, MAX_STATE / head_size.pow(2))?;
        let width = value_heads * head_size;
        keys.count("ssm.inner_size", width..=width, Some(width))?;
        Ok(DeltaShape {
            key_heads,
            value_heads,
            head_size,
            taps: keys.count("ssm.conv_kernel", 1..=16, None)?,
            is_grouped,
        })
    }

    fn indexer(&self, layer: usize, attention: &AttentionShape) -> Result<Option<IndexerShape>> {
        let keys = self.keys;
        if !keys.family.has(Trait::Streams) {
            return Ok(None);
        }
        let block = keys.entry("attention.compress_ratios", layer)?.unwrap_or(0);
        if ![4, 8, 16, 32, 64].contains(&block) {
            return keys.refuse(
                "attention.compress_ratios",
                format!("is {block} for layer {layer}, not a power of two from 4 to 64"),
            );
        }
        Ok(Some(IndexerShape {
            heads: keys.count("attention.indexer.head_count", 1..=256, None)?,
            size: keys.count("attention.indexer.key_length", attention.rope.width()..=MAX_HEADS, None)?,
            block,
            top_blocks: keys.multiple("attention.indexer.top_k", block, 1 << 24)? / block,
            key_rope: Rope { lag: block - 1, ..attention.rope.clone() },
            context: self.context,
        }))
    }

    fn stretch(&self) -> Result<f64> {
        Ok(self.keys.factor("rope.scaling.factor", self.keys.factor("rope.scale_linear", 1.0)?)?.into())
    }

    fn yarn(&self) -> Result<Option<Yarn>> {
        let keys = self.keys;
        if keys.get("rope.scaling.type")? != Some("yarn") || self.stretch()? == 1.0 {
            return Ok(None);
        }
        if keys.get::<f32>("rope.scaling.yarn_ext_factor")?.is_some_and(|factor| factor >= 0.0 && factor != 1.0) {
            return keys.refuse("rope.scaling.yarn_ext_factor", "is not supported, unless it is 1");
        }
        Ok(Some(Yarn {
            factor: self.stretch()?,
            original_context: keys.count("rope.scaling.original_context_length", 1..=1 << 30, Some(self.context))?,
            fast: keys.factor("rope.scaling.yarn_beta_fast", 32.0)?.into(),
            slow: keys.factor("rope.scaling.yarn_beta_slow", 1.0)?.into(),
            truncate: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(!keys.family.has(Trait::UntruncatedYarn)),
        }))
    }

    fn rope(&self, most: usize, suffix: &str) -> Result<Rope> {
        let keys = self.keys;
        let count_key = self.key("rope.dimension_count", suffix);
        let dimensions = keys.count(&count_key, 2..=most, Some(most))?;
        if dimensions % 2 == 1 {
            return keys.refuse(&count_key, format!("is {dimensions}, but RoPE rotates pairs"));
        }
        if keys.get("rope.scaling.finetuned")? == Some(false) {
            return keys.refuse("rope.scaling.finetuned", "is false, which turns RoPE off, and that is not supported");
        }
        // Text has the same position in the first three sections.
        if keys.list("rope.dimension_sections")?.iter().skip(3).any(|&pairs| pairs > 0) {
            return keys.refuse("rope.dimension_sections", "has a fourth section, which is not supported");
        }
        let base = keys.factor(&self.key("rope.freq_base", suffix), 1e4)?.into();
        let mut rope = Rope::new(keys.family.rope, base, dimensions);
        // Windows with a base of their own never reach far enough to be stretched.
        let is_local = !suffix.is_empty() && keys.family.has(Trait::PostNorms);
        let stretch = if is_local { 1.0 } else { self.stretch()? };
        match (keys.get("rope.scaling.type")?, self.yarn()?) {
            _ if stretch == 1.0 => {}
            (Some("none"), _) => {}
            (None | Some("linear"), _) => rope.frequencies.iter_mut().for_each(|frequency| *frequency /= stretch),
            (_, Some(yarn)) => {
                let magnitude = keys.optional_factor("rope.scaling.yarn_attn_factor")?;
                let magnitude = magnitude.map_or(1.0 + 0.1 * stretch.max(1.0).ln(), f64::from);
                rope = Rope { magnitude, ..rope.with_yarn(base, yarn) };
            }
            (Some(other), _) => {
                return keys.refuse("rope.scaling.type", format!("is `{other:.80}`; supported: none, linear, yarn"));
            }
        }
        rope.magnitude *= f64::from(keys.factor("rope.scaling.attn_factor", 1.0)?);
        Ok(rope)
    }
}
