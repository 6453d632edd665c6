//! Figures as text.

use particle_engine::Size;

/// Three significant digits, or all of a whole part that is longer.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.001..1e6 => format!("{value:.*}", (2 - value.abs().log10().floor() as i32).max(0) as usize),
        _ => format!("{value:.1e}"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// To three digits or so.
pub fn size(bytes: f64) -> String {
    let unit = 1024f64.powi((bytes.max(1.0).log2() / 10.0) as i32);
    let step = unit * 10f64.powi((bytes / unit).clamp(1.0, 100.0).log10() as i32 - 2);
    Size(((bytes / step).round() * step).round() as u64).to_string()
}
