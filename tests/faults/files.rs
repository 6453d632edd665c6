//! Plants a fault in a copy of a model.

use std::path::Path;

use particle_engine::Model;

use crate::catalogue::InFile;
use crate::site::Site;

pub fn plant(model: &Model, site: &Site, fault: InFile, copy: &Path) {
    let mut file = std::fs::read(model.path()).unwrap();
    let tensor = site.tensor.as_ref().map_or(0..0, |tensor| tensor.offset..tensor.offset + tensor.size());
    let bytes = &mut file[tensor];
    match fault {
        InFile::Scaled(_, factor) => scale(bytes, factor),
        InFile::OneWeightScaled(_, factor) => scale(&mut bytes[20..24], factor),
        InFile::Rotated(_) => bytes.rotate_left(bytes.len() / 2),
        InFile::TwoExpertsSwapped => {
            let expert = bytes.len() / model.config.shape.mixture.experts;
            bytes[3 * expert..5 * expert].rotate_left(expert);
        }
        InFile::Key(key, factor) => {
            // A key is followed by four bytes of type, then its value.
            let value = file.windows(key.len()).position(|window| window == key.as_bytes()).unwrap() + key.len() + 4;
            scale(&mut file[value..value + 4], factor);
        }
    }
    std::fs::write(copy, file).unwrap();
}

fn scale(floats: &mut [u8], factor: f32) {
    for float in floats.as_chunks_mut().0 {
        *float = (f32::from_le_bytes(*float) * factor).to_le_bytes();
    }
}
