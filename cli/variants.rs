//! `particle variants`: the settings and variants of this build.

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use particle_engine::policy::{CACHE_POLICIES, PREDICTORS, ROUTE_POLICIES};
use particle_engine::{SETTINGS, Settings};
use particle_kernels::Device;
use particle_kernels::registry::{self, Axis, describe};

use crate::output::table;

pub fn run() -> Result<ExitCode> {
    let defaults = Settings::default().pairs();
    let mut settings = vec![["SETTING", "DEFAULT", "CHOICES", "MEANING"].map(String::from)];
    settings.extend(SETTINGS.iter().map(|setting| {
        let default = defaults.iter().find(|(name, _)| name == setting.name).map_or("false", |(_, value)| value);
        [setting.name, default, &(setting.choices)().join(" "), setting.help].map(String::from)
    }));
    table(&settings)?;
    writeln!(stdout())?;

    let mut kernels = vec![["BACKEND", "AXIS", "VARIANT", "PARITY", "METHOD"].map(String::from)];
    for (&device, &axis) in Device::ALL.iter().flat_map(|device| Axis::ALL.iter().map(move |axis| (device, axis))) {
        kernels.extend(registry::variants(device, axis).iter().map(|variant| {
            let parity = if variant.exact { "exact" } else { "close" };
            [device.name(), axis.name(), variant.name, parity, variant.about].map(String::from)
        }));
    }
    let policies = [
        ("cache-policy", describe(CACHE_POLICIES.all())),
        ("predictor", describe(PREDICTORS.all())),
        ("route-policy", describe(ROUTE_POLICIES.all())),
    ];
    for (axis, variants) in policies {
        kernels.extend(variants.iter().map(|variant| {
            let parity = if variant.exact { "exact" } else { "approximate" };
            ["any", axis, variant.name, parity, variant.about].map(String::from)
        }));
    }
    table(&kernels)?;
    Ok(ExitCode::SUCCESS)
}
