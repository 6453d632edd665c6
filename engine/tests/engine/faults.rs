//! Reads that are slow, out of order, failing or cancelled, and files that change.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use particle_engine::experts::source::{ExpertId, Extent, Files, Placement, Source};
use particle_engine::settings::Io;
use particle_engine::{Error, Model, Result, Segment, Session};

use crate::common::{bits, pass, session, settings, tiny, tiny_path};

/// Spoils the slot, calls `before` with the read's number, and reads only if that succeeds.
struct Hooked<F> {
    files: Files,
    reads: AtomicUsize,
    before: F,
}

impl<F: Fn(usize) -> Result<()> + Send + Sync> Source for Hooked<F> {
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        out.fill(0xff);
        (self.before)(self.reads.fetch_add(1, SeqCst))?;
        self.files.read(id, extent, out)
    }

    fn io(&self) -> Io {
        self.files.io()
    }
}

fn hooked(text: &str, before: impl Fn(usize) -> Result<()> + Send + Sync + 'static) -> Session {
    let source = |model: &Model| -> Result<Arc<dyn Source>> {
        Ok(Arc::new(Hooked { files: Files::open(model, Io::Buffered)?, reads: AtomicUsize::new(0), before }))
    };
    Session::with_source(tiny(), &settings(text), source).unwrap()
}

/// Up to half a millisecond, and for one read in 32 much longer than a token takes.
fn dawdle(seed: usize, read: usize) {
    let mixed = (read + 7919 * seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    std::thread::sleep(Duration::from_micros(if mixed.is_multiple_of(32) { 4000 } else { mixed as u64 % 500 }));
}

#[test]
fn reads_may_finish_in_any_order() {
    let expected = pass(&mut session("")).unwrap();
    for seed in 0..12 {
        let text =
            format!("expert-cache-slots={} prefetch={} ssd-read-workers={}", 6 + seed / 2, seed % 3, [3, 24][seed % 2]);
        let mut session = hooked(&text, move |read| {
            dawdle(seed, read);
            Ok(())
        });
        assert!(pass(&mut session).unwrap() == expected, "{text}");
    }
}

#[test]
fn a_failed_read_is_reported_and_the_session_recovers() {
    let expected = pass(&mut session("")).unwrap();
    for failing in (0..200).step_by(13) {
        let mut session = hooked("expert-cache-slots=7 ssd-read-workers=8", move |read| {
            dawdle(failing, read);
            if read == failing { Err(Error::io("model.gguf", std::io::Error::from_raw_os_error(5))) } else { Ok(()) }
        });
        let message = pass(&mut session).expect_err("the failure is reported").to_string();
        assert!(message.starts_with("model.gguf: Input/output error"), "{message}");
        assert!(pass(&mut session).unwrap() == expected, "after read {failing} failed");
    }
}

#[test]
fn a_step_that_fails_changes_no_sequence() {
    let tokens = particle_engine::tokens::default_stream(&tiny(), 200);
    // A fork, its parent and a new sequence, over several batches. The first two start in a page that they share.
    let run = |runner: &mut Session, arm: &dyn Fn()| {
        let mut parent = runner.sequence();
        runner.step(&mut [Segment::new(&mut parent, &tokens[..60])], |_| ()).unwrap();
        let mut sequences = [parent.fork(), parent, runner.sequence()];
        let before = sequences.each_ref().map(|sequence| sequence.tokens().to_vec());
        arm();
        let mut failures = 0;
        loop {
            let parts = [&tokens[60..61], &tokens[100..130], &tokens[130..150]];
            let segments = sequences.iter_mut().zip(parts).map(|(sequence, part)| Segment::new(sequence, part));
            let mut logits = Vec::new();
            if runner.step(&mut Vec::from_iter(segments), |output| logits.push(bits(output.logits))).is_ok() {
                return (logits, failures);
            }
            failures += 1;
            assert!(failures == 1 && sequences.iter().map(|sequence| sequence.tokens()).eq(&before));
        }
    };
    let (expected, _) = run(&mut session(""), &|| ());
    for failing in (1..80).step_by(13) {
        let countdown = Arc::new(AtomicUsize::new(0));
        let left = countdown.clone();
        let mut runner = hooked("expert-cache-slots=6 prefetch=0 prefill-chunk=16", move |_| {
            match left.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
                Ok(1) => Err(Error::Invalid("a planted fault".into())),
                _ => Ok(()),
            }
        });
        let (logits, failures) = run(&mut runner, &|| countdown.store(failing, SeqCst));
        assert!(failures == 1 && logits == expected, "read {failing} failed");
    }
}

/// Changes where an expert's reads go.
struct Misplaced(Files, fn(&mut Vec<Extent>));

impl Source for Misplaced {
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        self.0.read(id, extent, out)
    }

    fn io(&self) -> Io {
        self.0.io()
    }

    fn reads(&self, _: ExpertId, mut placement: Placement) -> Vec<Extent> {
        (self.1)(&mut placement.extents);
        placement.extents
    }
}

#[test]
fn spans_that_overlap_or_leave_their_slot_are_refused() {
    let outcome = |change| {
        let source = |model: &Model| -> Result<Arc<dyn Source>> {
            Ok(Arc::new(Misplaced(Files::open(model, Io::Buffered)?, change)))
        };
        pass(&mut Session::with_source(tiny(), &settings("expert-cache-slots=6"), source)?)
    };
    assert!(outcome(|_| ()).is_ok());
    let changes: [fn(&mut Vec<Extent>); 5] = [
        |extents| extents.push(extents[0].clone()),
        |extents| extents[0].span.end += 1,
        |extents| extents[2].span.end += 1 << 20,
        |extents| extents[1].span.end = 0,
        |extents| extents.clear(),
    ];
    for change in changes {
        let message = outcome(change).expect_err("the spans are refused").to_string();
        assert!(message.contains("must lie in its slot, one after another"), "{message}");
    }
}

#[test]
fn cancelling_drains_reads_before_their_slots_are_reused() {
    let expected = pass(&mut session("")).unwrap();
    for last in (0..200).step_by(17) {
        let flag = Arc::new(OnceLock::<Arc<std::sync::atomic::AtomicBool>>::new());
        let shared = flag.clone();
        let mut session = hooked("expert-cache-slots=6 ssd-read-workers=8", move |read| {
            if read == last {
                shared.wait().store(true, SeqCst);
                std::thread::sleep(Duration::from_millis(30));
            }
            Ok(())
        });
        flag.set(session.cancel_flag()).unwrap();
        assert!(matches!(pass(&mut session), Err(Error::Cancelled)));
        session.cancel_flag().store(false, SeqCst);
        assert!(pass(&mut session).unwrap() == expected, "after cancelling at read {last}");
    }
}

#[test]
fn a_model_that_changes_in_use_is_an_error_and_one_renamed_over_is_not() {
    let expected = pass(&mut session("")).unwrap();
    let ways = ["", "expert-cache-slots=6", "expert-cache-slots=6 io=buffered", "expert-cache-slots=6 io=mmap"];
    for (text, change) in
        ways.into_iter().flat_map(|text| ["truncate", "overwrite", "rename"].map(|change| (text, change)))
    {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        let other = folder.path().join("other");
        std::fs::copy(tiny_path(), &path).unwrap();
        let file = std::fs::File::options().write(true).open(&path).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        let mut session = Session::new(Model::open(&path).unwrap(), &settings(text)).unwrap();
        match change {
            "truncate" => file.set_len(file.metadata().unwrap().len() / 2),
            "overwrite" => file.write_all_at(&[0; 4096], 1 << 20),
            _ => std::fs::write(&other, "another file").and_then(|()| std::fs::rename(&other, &path)),
        }
        .unwrap();
        match pass(&mut session) {
            Ok(logits) => assert!(change == "rename" && logits == expected, "{change} with {text}"),
            Err(error) => {
                assert!(change != "rename" && error.to_string().contains("model.gguf: was truncated or overwritten"))
            }
        }
    }
}
