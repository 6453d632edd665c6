//! The keys of RoPE, from a `config.json`.

use particle_kernels::RopeStyle;

use super::fields::Fields;
use super::header::Header;
use crate::Result;
use crate::model::Mixers;

const PARTIAL: &str = "partial_rotary_factor";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// As a divisor, this stops a pair from turning.
const UNROTATED: f32 = 1e30;

/// The older name for the object prevails. What is in it prevails over what is beside it.
fn parameters(fields: &Fields) -> Result<Fields> {
    let older = fields.object("rope_scaling")?;
    if older.keys().next().is_some() { Ok(older) } else { fields.object("rope_parameters") }
}

/// The field that names the kind of scaling, and that name.
fn kind(rope: &Fields) -> Result<(&'static str, &str)> {
    let field = if rope.has("rope_type") { "rope_type" } else { "type" };
    Ok((field, rope.text(field)?.unwrap_or("default")))
}

/// For heads of `size`. Returns what each frequency is divided by, if anything.
pub fn write(fields: &Fields, header: &mut Header, size: u32) -> Result<Vec<f32>> {
    let family = header.family;
    let rope = &parameters(fields)?;
    if let Some(key) = rope.keys().find(|key| rope.value(key).is_object()) {
        return rope.refuse(key, "and a RoPE for each type of layer is not supported in this family");
    }
    let base = if rope.has("rope_theta") { rope } else { fields }.factor("rope_theta")?;
    let dimensions = dimensions(fields, rope, size)?;
    header.set("rope.freq_base", base as f32);
    header.set("rope.dimension_count", dimensions);
    let is_latent = family.mixers == Mixers::Latent;
    // llama.cpp looks for divisors only in these.
    let takes_divisors = family.rope == RopeStyle::Neighbours && !is_latent;
    match kind(rope)? {
        (_, "default") => {}
        (_, "yarn" | "deepseek_yarn") => yarn(fields, rope, header)?,
        (_, "linear") if is_latent && nonzero(rope, "mscale_all_dim")?.is_some() => {
            return rope.refuse("mscale_all_dim", "and that is supported only with yarn");
        }
        (_, "linear") => {
            header.set("rope.scaling.type", "linear");
            header.set("rope.scaling.factor", rope.factor("factor")? as f32);
        }
        (_, "llama3") if takes_divisors => return llama3(rope, original_context(fields, rope)?, base, dimensions),
        (field, _) => {
            let others = if takes_divisors { "linear, llama3" } else { "linear" };
            return rope.refuse(field, format!("and only default, {others} or yarn is supported in this family"));
        }
    }
    Ok(Vec::new())
}

/// How many of a head's `size` dimensions are rotated.
fn dimensions(fields: &Fields, rope: &Fields, size: u32) -> Result<u32> {
    let (holder, field) = match rope.has(PARTIAL) {
        true => (rope, PARTIAL),
        false => (fields, if fields.has(PARTIAL) { PARTIAL } else { "rotary_dim" }),
    };
    let dimensions = match field {
        PARTIAL => (f64::from(size) * holder.factor(field)?) as u32,
        _ => holder.count_or(field, size)?,
    };
    if fields.knows(PARTIAL) && (2..=size).contains(&dimensions) && dimensions.is_multiple_of(2) {
        Ok(dimensions)
    } else if fields.knows(PARTIAL) {
        holder.refuse(field, format!("but RoPE cannot turn {dimensions} of a head's {size} dimensions in pairs"))
    } else if dimensions == size || kind(rope)?.1 == "default" {
        // The other families' code reads the factor only to scale, and then fails.
        Ok(size)
    } else {
        holder.refuse(field, "and only 1 is supported in this family")
    }
}

fn original_context(fields: &Fields, rope: &Fields) -> Result<u32> {
    fields.count_or(ORIGINAL_CONTEXT, rope.count_or(ORIGINAL_CONTEXT, fields.count("max_position_embeddings")?)?)
}

/// For the fields in which 0 stands for absent.
fn nonzero(rope: &Fields, field: &str) -> Result<Option<f64>> {
    if rope.value(field).as_f64() == Some(0.0) { Ok(None) } else { rope.optional_factor(field) }
}

fn yarn(fields: &Fields, rope: &Fields, header: &mut Header) -> Result<()> {
    let original = original_context(fields, rope)?;
    let implied = f64::from(fields.count("max_position_embeddings")?) / f64::from(original);
    let factor = rope.optional_factor("factor")?.unwrap_or(implied);
    if factor < 1.0 {
        return rope.refuse("factor", "but YaRN should stretch by at least 1");
    }
    header.set("rope.scaling.type", "yarn");
    header.set("rope.scaling.factor", factor as f32);
    header.set("rope.scaling.original_context_length", original);
    header.set("rope.scaling.yarn_beta_fast", nonzero(rope, "beta_fast")?.unwrap_or(32.0) as f32);
    header.set("rope.scaling.yarn_beta_slow", nonzero(rope, "beta_slow")?.unwrap_or(1.0) as f32);
    header.set("rope.scaling.yarn_truncate", !rope.knows("truncate") || rope.flag("truncate")?);

    let magnitude_at = |slope: f64| 1.0 + 0.1 * slope * factor.ln();
    let whole_slope = nonzero(rope, "mscale_all_dim")?;
    let magnitude = match (rope.optional_factor("attention_factor")?, nonzero(rope, "mscale")?, whole_slope) {
        (Some(magnitude), ..) => magnitude,
        (None, Some(slope), Some(whole_slope)) => magnitude_at(slope) / magnitude_at(whole_slope),
        _ => magnitude_at(1.0),
    };
    match whole_slope.filter(|_| header.family.mixers == Mixers::Latent && factor > 1.0) {
        Some(slope) => {
            header.set("rope.scaling.yarn_log_multiplier", (0.1 * slope) as f32);
            header.set("rope.scaling.yarn_attn_factor", magnitude as f32);
        }
        None if magnitude == magnitude_at(1.0) => {}
        None => header.set("rope.scaling.attn_factor", (magnitude / magnitude_at(1.0)) as f32),
    }
    Ok(())
}

/// Llama 3 slows the frequencies that turn few times over its first context, leaves those that turn often,
/// and blends between the two.
fn llama3(rope: &Fields, context: u32, base: f64, dimensions: u32) -> Result<Vec<f32>> {
    let factor = rope.factor("factor")?;
    let few = rope.factor("low_freq_factor")?;
    let many = rope.factor("high_freq_factor")?;
    if many < few {
        return rope.refuse("high_freq_factor", "but should not be below `low_freq_factor`");
    }
    let divisor = |pair: u32| {
        let frequency = base.powf(-2.0 * f64::from(pair) / f64::from(dimensions));
        let turns = f64::from(context) * frequency / std::f64::consts::TAU;
        let kept = ((turns - few) / (many - few)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok((0..dimensions / 2).map(divisor).collect())
}

/// For layers with a window and heads of size `local`, and the others. Returns the divisors of the others.
pub fn write_by_kind(fields: &Fields, header: &mut Header, local: u32, global: u32) -> Result<Vec<f32>> {
    let both = fields.object("rope_parameters")?;
    let sliding = both.object("sliding_attention")?;
    let (field, name) = kind(&sliding)?;
    if name != "default" {
        return sliding.refuse(field, "and only default is supported");
    }
    header.set("rope.freq_base_swa", sliding.factor("rope_theta")? as f32);
    header.set("rope.dimension_count_swa", local);

    let full = both.object("full_attention")?;
    header.set("rope.freq_base", full.factor("rope_theta")? as f32);
    header.set("rope.dimension_count", global);
    let share = full.optional_factor(PARTIAL)?.unwrap_or(1.0);
    let (share, factor) = match kind(&full)? {
        (_, "default") => (1.0, 1.0),
        (_, "proportional") if share <= 1.0 => (share, full.optional_factor("factor")?.unwrap_or(1.0)),
        (_, "linear") if share == 1.0 => (share, full.factor("factor")?),
        (_, "proportional" | "linear") => return full.refuse(PARTIAL, "which this type of RoPE cannot have"),
        (field, _) => return full.refuse(field, "and only default, linear or proportional is supported"),
    };
    let turning = (share * f64::from(global) / 2.0) as u32;
    Ok((0..global / 2).map(|pair| if pair < turning { factor as f32 } else { UNROTATED }).collect())
}

/// How the pairs are shared among an image's axes. Text has one position on all, but llama.cpp needs the key.
pub fn write_sections(fields: &Fields, header: &mut Header) -> Result<()> {
    let rope = parameters(fields)?;
    let sections = match rope.counts("mrope_section")?[..] {
        [] => [11, 11, 10, 0],
        [time, height, width] | [time, height, width, 0] => [time, height, width, 0],
        _ => return rope.refuse("mrope_section", "but should have three sections"),
    };
    header.set("rope.dimension_sections", sections.to_vec());
    Ok(())
}
