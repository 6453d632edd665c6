use particle_kernels::cpu::Cpu;
use particle_kernels::validate::sample::{Sample, capacity};
use particle_kernels::{Choice, Device, Format, Matrix, validate};

#[test]
fn the_cpu_back_end_passes_validation() {
    for (seed, check) in (0..).zip(validate::checks(Device::Cpu)) {
        let outcome = check.run(seed).unwrap();
        assert!(outcome.passed, "{:?} on {}: {} in {}", check.choice, check.format, outcome.error, outcome.operation);
    }
}

#[test]
fn validation_notices_a_reordered_sum_that_claims_to_be_exact() {
    let mut check = validate::checks(Device::Cpu).remove(0);
    check.choice = Choice { attention: Some("online"), ..Choice::reference(1) };
    check.exact = true;
    assert!(!check.run(0).unwrap().passed);
}

#[test]
fn experts_that_share_a_rounded_input_have_the_bits_of_running_singly() {
    for up_format in [Format::Q4_K, Format::F16] {
        let mut sample = Sample::random(Format::Q4_K, 1).unwrap();
        for (seed, expert) in (0..).zip(&mut sample.layer.feed_forward.routed.as_mut().unwrap().experts) {
            expert.up = Matrix::random(up_format, expert.up.rows, expert.up.columns, seed, 0.06).unwrap();
        }
        let [together, singly] = [None, Some(Choice::UNGROUPED)].map(|grouping| {
            let mut cpu = Cpu::new(&sample.shape, capacity(&[17]), &Choice { grouping, ..Choice::fastest(2) }).unwrap();
            sample.run(&mut cpu, &[17]).unwrap()
        });
        assert!(together == singly, "{up_format}");
    }
}
