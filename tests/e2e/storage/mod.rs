//! Packs and SSD tiers.

mod crashes;
mod packs;
mod tiers;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use particle_engine::synth::Preset;
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{particle, stdout};

const WORKLOAD: &str = "--prompt-tokens 12 --decode-tokens 8";
const PACK: &str = "pack --source m.gguf --output m.particle";

/// A folder that commands run in, with a model `m.gguf`.
struct Shed(TempDir);

impl Shed {
    fn new() -> Shed {
        Shed::with(Preset::named("tiny").unwrap())
    }

    fn with(preset: Preset) -> Shed {
        let shed = Shed(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        preset.write(&shed.path("m.gguf"), 1, &mut |_, _, _| {}).unwrap();
        shed
    }

    /// Also with its pack, `m.particle`.
    fn packed() -> Shed {
        let shed = Shed::new();
        shed.ok(PACK);
        shed
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = particle();
        command.current_dir(self.0.path()).env("PARTICLE_CACHE_DIR", self.path("home")).args(line.split_whitespace());
        command
    }

    /// A command for which no file can grow past `limit` bytes, as on a full disk.
    fn cramped(&self, limit: usize, line: &str) -> Command {
        let mut command = Command::new("sh");
        let script = format!("trap '' XFSZ; ulimit -f {}; exec \"$0\" {line}", limit / 512);
        command.current_dir(self.0.path()).args(["-c", &script, env!("CARGO_BIN_EXE_particle")]);
        command
    }

    fn ok(&self, line: &str) -> String {
        stdout(&mut self.command(line))
    }

    #[track_caller]
    fn refuses(&self, line: &str, words: &str) {
        let message = crate::common::refusal(&mut self.command(line));
        assert!(message.contains(words), "`{words}` is not in: {message}");
    }

    /// The logits of a run, and its warnings.
    fn logits(&self, options: &str) -> (Vec<u8>, String) {
        let run = self.command(&format!("logits {WORKLOAD} --out logits.f32 {options}")).assert().success();
        (fs::read(self.path("logits.f32")).unwrap(), String::from_utf8_lossy(&run.get_output().stderr).into())
    }

    fn bench(&self, options: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("bench {WORKLOAD} --json {options}"))).unwrap()
    }

    /// Flips one bit. Doing it again undoes it.
    fn flip(&self, name: &str, bit: u64) {
        let file = File::options().read(true).write(true).open(self.path(name)).unwrap();
        let mut byte = [0];
        file.read_exact_at(&mut byte, bit / 8).unwrap();
        file.write_all_at(&[byte[0] ^ 1 << (bit % 8)], bit / 8).unwrap();
    }

    fn size(&self, name: &str) -> u64 {
        self.path(name).metadata().unwrap().len()
    }

    /// Every file below a folder but the lease, which names a process.
    fn contents(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        fn below(folder: &Path) -> Vec<PathBuf> {
            let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
            paths.flat_map(|path| if path.is_dir() { below(&path) } else { vec![path] }).collect()
        }
        let files = below(&self.path(name)).into_iter().filter(|path| !path.ends_with("particle.lease"));
        files.map(|path| (path.strip_prefix(self.path(name)).unwrap().into(), fs::read(path).unwrap())).collect()
    }
}

/// Numbers that are spread evenly over 0 to 1, however many are taken.
fn scattered() -> impl Iterator<Item = f64> {
    (1..).map(|index| (f64::from(index) * 0.618_033_988_749_895).fract())
}
