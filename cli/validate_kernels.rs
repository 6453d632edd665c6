//! `particle validate-kernels`: every variant against the scalar reference.

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use particle_engine::Settings;
use particle_kernels::{Device, registry, validate};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Check only this back end [default: every one that is present]
    #[arg(long, value_name = "cpu|cuda|metal")]
    backend: Option<String>,
    /// Seed of the random weights and inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut settings = Settings::default();
    settings.set("backend", args.backend.as_deref().unwrap_or("auto"))?;
    let devices = settings.backend.map_or_else(registry::devices, |device| vec![device]);
    particle_engine::keep_gpu_kernels();
    let mut passed = 0;
    let mut failed = 0;
    for check in devices.iter().flat_map(|&device| validate::checks(device)) {
        let (outcome, choice, (setting, variant)) = (check.run(args.seed)?, &check.choice, check.setting);
        *(if outcome.passed { &mut passed } else { &mut failed }) += 1;
        writeln!(
            stdout(),
            "{:4}  {:6} {:26} {:6} activations={:3} kv-type={}  {}",
            if outcome.passed { "ok" } else { "FAIL" },
            choice.isa.unwrap_or(check.device.name()),
            format!("{setting}={variant}"),
            check.format.to_string(),
            choice.activations.name(),
            choice.kv_type,
            if outcome.error == 0.0 {
                "equal".into()
            } else {
                format!("{:.1e} in {}", outcome.error, outcome.operation)
            },
        )?;
    }
    for device in Device::ALL.iter().filter(|device| settings.backend.is_none() && !devices.contains(device)) {
        writeln!(stdout(), "skip  {device}: not present")?;
    }
    writeln!(stdout(), "{passed} passed, {failed} failed")?;
    Ok(ExitCode::from(u8::from(failed > 0 || passed == 0)))
}
