use particle_kernels::cpu::Cpu;
use particle_kernels::grouping::{Job, Part, Split};
use particle_kernels::validate::sample::{Sample, capacity};
use particle_kernels::{Attention, Batch, Buffer, Ffn, Format, Memory, Segment, States};
use particle_kernels::{Choice, Dense, Embeddings, Experts};

#[test]
fn work_that_would_write_one_place_twice_is_refused() {
    let sample = Sample::random(Format::Q4_K, 1).unwrap();
    let mut cpu = Cpu::new(&sample.shape, capacity(&[3]), &Choice::fastest(2)).unwrap();
    sample.run(&mut cpu, &[3]).unwrap();
    let routed = sample.layer.feed_forward.routed.as_ref().unwrap();
    let job = Job { expert: Some(0), ffn: &routed.experts[0], part: Part::Whole, tokens: 1 };
    let wide = Ffn { gate: routed.banks[0].clone(), up: routed.banks[1].clone(), ..routed.experts[1].clone() };
    let too_wide = Job { expert: Some(1), ffn: &wide, ..job };
    for split in [Split::Rows, Split::Experts] {
        assert!(cpu.run_jobs(&[job], split).is_ok());
        assert!(cpu.run_jobs(&[job, job], split).is_err() && cpu.run_jobs(&[job, too_wide], split).is_err());
    }
    let part = &sample.layer.mixer.qkv[0];
    assert!(cpu.project(&[part.clone(), part.clone()], Buffer::Normed, Buffer::Qkv).is_err());
    assert!(cpu.project(std::slice::from_ref(part), Buffer::Qkv, Buffer::Qkv).is_err());

    let segment = Segment { tokens: 1, wanted: 1, pages: vec![0], ..Segment::default() };
    cpu.begin(Batch { segments: vec![segment.clone(), segment], is_prefill: false }, Embeddings::floats(&[1.0; 512]))
        .unwrap();
    assert!(cpu.attend(1, &Attention::default(), false).is_err());
}

#[test]
fn a_state_that_would_be_written_twice_or_while_it_is_read_is_refused() {
    let sample = Sample::unusual(Format::Q4_K, 1).unwrap();
    let mut cpu = Cpu::new(&sample.shape, capacity(&[3]), &Choice::fastest(2)).unwrap();
    sample.run(&mut cpu, &[3]).unwrap();
    let mut begin = |pages: [[usize; 2]; 2]| {
        let segment = |[before, after]: [usize; 2]| {
            let states = Some(States { before: Some(before), checkpoint: None, after });
            Segment { tokens: 1, pages: vec![0], window_pages: vec![0], states, ..Segment::default() }
        };
        cpu.begin(Batch { segments: pages.map(segment).into(), is_prefill: false }, Embeddings::floats(&[1.0; 512]))
            .is_ok()
    };
    assert_eq!([[[0, 1], [0, 2]], [[0, 1], [2, 1]], [[0, 1], [1, 2]]].map(&mut begin), [true, false, false]);
}

#[test]
fn releasing_a_slot_spares_its_neighbours_whatever_the_page_size() {
    const SLOT: usize = 9 * 16384;
    for page in [16384, 65536] {
        let memory = Memory::zeroed(3 * SLOT).unwrap();
        // SAFETY: nothing else has the memory.
        unsafe {
            memory.bytes_mut(0..3 * SLOT).fill(1);
            memory.hold(0..3 * SLOT);
            memory.release_pages(SLOT..2 * SLOT, page);
        }
        let kept = |range| memory.bytes(range).iter().filter(|&&byte| byte == 1).count();
        assert_eq!([kept(0..SLOT), kept(2 * SLOT..3 * SLOT)], [SLOT; 2]);
        // Other systems take the pages only when they need them.
        if cfg!(target_os = "linux") {
            assert_eq!(kept(SLOT..2 * SLOT), if page == 16384 { 0 } else { SLOT - page });
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_neighbour_does_not_bring_a_released_slot_back_with_its_huge_page() {
    use std::os::unix::fs::FileExt;
    const SLOT: usize = 1 << 19;
    let memory = Memory::zeroed(16 * SLOT).unwrap();
    let is_present = |slot: usize| {
        let page = (memory.raw().as_ptr().addr() + slot * SLOT) / rustix::param::page_size();
        let mut entry = [0; 8];
        std::fs::File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entry, 8 * page as u64).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    };
    // SAFETY: nothing else has the memory.
    unsafe {
        memory.release(6 * SLOT..7 * SLOT);
        memory.bytes_mut(0..6 * SLOT).fill(1);
        memory.bytes_mut(7 * SLOT..16 * SLOT).fill(1);
    }
    assert_eq!([5, 6, 7].map(is_present), [true, false, true]);
}
