use particle_kernels::sha256::{Hash, Hasher, LEAF};
use rand::{Rng, SeedableRng};
use sha2::{Digest, Sha256};

#[test]
fn every_hasher_agrees_with_the_reference_at_any_length_and_address() {
    let mut bytes = vec![0; 41 * LEAF];
    rand_xoshiro::Xoshiro256PlusPlus::seed_from_u64(1).fill_bytes(&mut bytes);
    for (leaves, extra) in (0..40).flat_map(|leaves| [(leaves, 0), (leaves, 1 + 401 * leaves)]) {
        let bytes = &bytes[leaves..][..leaves * LEAF + extra];
        let expected: Vec<Hash> = bytes.chunks(LEAF).map(|leaf| Sha256::digest(leaf).into()).collect();
        for hasher in Hasher::available() {
            assert!(hasher.leaves(bytes) == expected, "{} on {} bytes", hasher.name, bytes.len());
        }
    }
}
