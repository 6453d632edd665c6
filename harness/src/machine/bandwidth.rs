//! How fast this machine reads, in GB/s: the limits that decoding runs into.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use particle_engine::io::{aligned_buffer, bypass_cache};
use particle_engine::{Model, Result};
use rand::{Rng, RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use serde::Serialize;

use super::capacity::{available_memory, cores};
use crate::At;
use crate::os::{self, FileExt};

/// About the size of one of an expert's matrices.
const READ_BYTES: u64 = 2 << 20;
const READ_TIME: Duration = Duration::from_millis(400);
const READERS: u64 = 8;
const SAMPLE_BYTES: u64 = 128 << 20;

/// Uncached reads at random places.
#[derive(Clone, Debug, Serialize)]
pub struct Disk {
    pub gb_per_s: f64,
    /// With only one read in flight.
    pub serial_gb_per_s: f64,
}

/// The disk that holds a model's largest file.
pub fn disk_of(model: &Model) -> Result<Disk> {
    let path = &model.gguf.files.iter().max_by_key(|file| file.size()).expect("a model has a file").path;
    File::open(path).and_then(|file| disk(&file)).at(path)
}

/// The disk that holds `folder`, measured on a file that is written for the purpose and never has a name.
pub fn disk_in(folder: &Path) -> Result<Disk> {
    let measure = || {
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::tempfile_in(folder)?;
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let mut block = vec![0; READ_BYTES as usize];
        for _ in 0..SAMPLE_BYTES / READ_BYTES {
            // Random, or a file system that compresses would read next to nothing.
            random.fill_bytes(&mut block);
            file.write_all(&block)?;
        }
        file.sync_data().and_then(|()| disk(&file))
    };
    measure().at(folder)
}

/// A quick figure for the disk that holds the largest of `files`, if it has uncached reads.
pub fn disk_at_a_glance(files: &[PathBuf]) -> Option<f64> {
    let largest = files.iter().max_by_key(|path| path.metadata().map_or(0, |file| file.len()))?;
    read_rate(&File::open(largest).ok()?, READERS, READ_TIME / 4).ok()
}

fn disk(file: &File) -> io::Result<Disk> {
    let serial_gb_per_s = read_rate(file, 1, READ_TIME)?;
    Ok(Disk { gb_per_s: read_rate(file, READERS, READ_TIME)?.max(serial_gb_per_s), serial_gb_per_s })
}

fn read_rate(file: &File, readers: u64, time: Duration) -> io::Result<f64> {
    // macOS serves even an uncached read from pages that it already holds.
    if cfg!(target_os = "macos") {
        os::evict(file)?;
    }
    bypass_cache(file).map_err(|error| io::Error::other(format!("its file system has no uncached reads ({error})")))?;
    let places = (file.metadata()?.len() / READ_BYTES).max(1);
    // The first write to a page can take longer than a read into it.
    let touched = |_| {
        aligned_buffer(READ_BYTES as usize).map(|mut buffer| {
            buffer.fill(1);
            buffer
        })
    };
    let mut buffers = (0..readers).map(touched).collect::<io::Result<Vec<_>>>()?;
    let start = Instant::now();
    let read = |seed, buffer: &mut [u8]| {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(readers << 8 | seed);
        let mut bytes = 0;
        while bytes == 0 || start.elapsed() < time {
            bytes += file.read_at(buffer, random.random_range(0..places) * READ_BYTES)?.max(1);
        }
        Ok(bytes)
    };
    let bytes: io::Result<usize> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..).zip(&mut buffers).map(|(seed, buffer)| scope.spawn(move || read(seed, buffer))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a reader does not panic")).sum()
    });
    bytes.map(|bytes| bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
}

/// Reads a buffer far larger than any cache on all cores, and returns the best of several tries.
pub fn memory() -> f64 {
    const LINE: usize = 64;
    const STREAMS: usize = 4;
    const SWEEPS: usize = 8;
    let cores = cores();
    let share = (available_memory() as usize / 4).min((128 << 20) * cores.clamp(2, 8)) / cores;
    let stream = share / STREAMS;
    let start_line = std::sync::Barrier::new(cores);
    let read = || {
        let buffer = black_box(vec![1u8; share]);
        // One byte brings in a whole cache line, so the loop is bound by memory with or without vector units.
        let sweep = |_| {
            start_line.wait();
            let start = Instant::now();
            for offset in (0..stream).step_by(LINE) {
                black_box(
                    buffer[offset]
                        ^ buffer[offset + stream]
                        ^ buffer[offset + 2 * stream]
                        ^ buffer[offset + 3 * stream],
                );
            }
            [start, Instant::now()]
        };
        (0..SWEEPS).map(sweep).collect::<Vec<_>>()
    };
    let times: Vec<_> = std::thread::scope(|scope| {
        let readers: Vec<_> = (0..cores).map(|_| scope.spawn(read)).collect();
        readers.into_iter().filter_map(|reader| reader.join().ok()).collect()
    });
    // From the first reader's start to the last one's end: on a busy machine they may well take turns.
    let span = |sweep: usize| {
        let ends = || times.iter().flat_map(|reader| reader[sweep]);
        Some(ends().max()? - ends().min()?)
    };
    (share * cores) as f64 / (0..SWEEPS).filter_map(span).min().unwrap_or(Duration::MAX).as_secs_f64() / 1e9
}
