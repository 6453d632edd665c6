use particle_kernels::cpu::Cpu;
use particle_kernels::grouping::{Job, Part, Split};
use particle_kernels::validate::sample::{Sample, capacity};
use particle_kernels::{Batch, Format, Mixer, Segment};
use particle_kernels::{Choice, Dense, Experts};

#[test]
fn work_that_would_write_one_place_twice_is_refused() {
    let sample = Sample::random(Format::Q4_K, 1).unwrap();
    let mut cpu = Cpu::new(&sample.shape, capacity(&[3]), &Choice::fastest(2)).unwrap();
    sample.run(&mut cpu, &[3]).unwrap();
    let routed = sample.layer.feed_forward.routed.as_ref().unwrap();
    let job = Job { expert: Some(0), ffn: &routed.experts[0], part: Part::Whole, tokens: 1 };
    let too_wide = Job { expert: Some(1), ffn: routed.bank.as_ref().unwrap(), ..job };
    for split in [Split::Rows, Split::Experts] {
        assert!(cpu.run_jobs(&[job], split).is_ok());
        assert!(cpu.run_jobs(&[job, job], split).is_err() && cpu.run_jobs(&[job, too_wide], split).is_err());
    }
    let Mixer::Attention(attention) = &sample.layer.mixer;
    assert!(cpu.project_qkv(1, &[attention.qkv[0].clone(), attention.qkv[0].clone()]).is_err());

    let segment = Segment { position: 0, tokens: 1, wanted: 1, pages: vec![0] };
    cpu.begin(Batch { segments: vec![segment.clone(), segment], is_prefill: false }, &[1.0; 512]).unwrap();
    assert!(cpu.attend(1, None, false).is_err());
}
