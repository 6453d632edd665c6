//! The memory plan.

use particle_engine::bench::Bench;
use particle_engine::{Plan, Session, Size};

use crate::common::{pass, pass_of, session, settings, tiny};

const PLENTY: Option<u64> = Some(64 << 30);

#[test]
fn a_budget_is_never_exceeded_and_more_memory_never_means_fewer_slots() {
    let model = tiny();
    let settings = |text: &str| settings(text).with_room_for(64);
    let resident = Plan::within(&model, &settings(""), PLENTY).unwrap();
    assert_eq!(resident.slots, None);
    let budgets = (resident.total() - resident.experts - resident.scratch..resident.total()).step_by(100_000);
    let plans = budgets.filter_map(|budget| Plan::within(&model, &settings(&format!("memory={budget}")), PLENTY).ok());
    let slots: Vec<_> =
        plans.inspect(|plan| assert!(plan.total() <= plan.budget)).map(|plan| plan.slots.unwrap()).collect();
    assert!(slots.is_sorted() && slots[0] == 6 && slots[slots.len() - 1] == 16, "{slots:?}");
}

#[test]
fn the_budget_is_what_the_machine_has_free_even_under_a_higher_ceiling() {
    let plan = Plan::within(&tiny(), &settings("memory=32GiB"), Some(1 << 30)).unwrap();
    assert!(plan.budget < 1 << 30);
    let message = Plan::within(&tiny(), &settings(""), Some(170 << 20)).unwrap_err().to_string();
    assert!(message.starts_with("this machine has 10 MiB to spare"), "{message}");
}

#[test]
fn a_refusal_names_the_smallest_budget_that_works() {
    let within = |budget: u64| Session::new(tiny(), &settings(&format!("memory={budget}")));
    let message = within(1 << 20).err().unwrap().to_string();
    let Size(smallest) = message.rsplit_once("at least ").unwrap().1.parse().unwrap();
    assert!(within(smallest - (1 << 20)).is_err());
    assert!(pass(&mut within(smallest).unwrap()).unwrap() == pass(&mut session("")).unwrap());
}

#[test]
fn a_long_prompt_borrows_slots_and_gives_the_same_logits() {
    let model = tiny();
    let mut resident = session("");
    let budget = session("expert-cache-slots=14").plan().total();
    let mut tight = session(&format!("memory={budget} max-context=600"));
    let tokens = particle_engine::tokens::default_stream(&model, 600);
    let plan = tight.plan();
    assert!(plan.slots_lent_to(plan.batch.min(500), 1) > 0 && plan.slots_lent_to(1, 1) == 0);
    for step in [&tokens[..30], &tokens[30..31], &tokens[31..590], &tokens[590..591], &tokens[591..]] {
        assert!(tight.feed(step).unwrap() == resident.feed(step).unwrap());
    }
}

#[test]
fn memory_that_is_short_of_a_slot_in_every_layer_gives_some_layers_one() {
    let whole = session("expert-cache-slots=8 max-context=128").plan().clone();
    let [without, with] = [0, whole.slot_bytes * 3 / 4].map(|more| {
        let mut session = session(&format!("memory={} max-context=128 prefetch=0", whole.total() + more));
        assert_eq!(session.plan().slots, Some(8));
        let logits = pass_of(&mut session, Bench::new(2, 60)).unwrap();
        let misses =
            Bench::new(1, 60).run(&mut session, &[1, 2, 3, 5, 8, 13, 21].repeat(9), |_| Ok(())).unwrap().decode.misses;
        (logits, misses)
    });
    assert!(with.0 == without.0 && with.1 < without.1, "{} and {} misses", with.1, without.1);
}
