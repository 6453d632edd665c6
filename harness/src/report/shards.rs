//! Whether merged shards make up one whole experiment.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::record::{Record, Results};

fn by_experiment(results: &Results) -> Vec<Vec<&Record>> {
    let mut experiments: BTreeMap<&str, Vec<&Record>> = BTreeMap::new();
    results.records.iter().for_each(|record| experiments.entry(&record.plan_sha256).or_default().push(record));
    experiments.into_values().collect()
}

/// A sentence for each reason why the results are not whole experiments.
pub fn gaps(results: &Results) -> Vec<String> {
    [missing(results), mixed_models(results)].concat()
}

/// A sentence for each sweep that lacks comparisons.
fn missing(results: &Results) -> Vec<String> {
    let sentence = |records: Vec<&Record>| {
        let here = BTreeSet::from_iter(records.iter().map(|record| record.plan.index)).len();
        let all = records[0].plan.of;
        (here < all).then(|| format!("Only {here} of the sweep's {all} comparisons are here."))
    };
    by_experiment(results).into_iter().filter_map(sentence).collect()
}

/// A sentence for each model whose contents differ between the comparisons of one sweep.
fn mixed_models(results: &Results) -> Vec<String> {
    let mut sentences = BTreeSet::new();
    for records in by_experiment(results) {
        let points = BTreeSet::from_iter(records.iter().map(|record| (&record.plan.point, record.plan.index)));
        let comparisons = HashSet::<usize>::from_iter(records.iter().map(|record| record.plan.index));
        // Whole runs of one experiment are meant to differ, and so are swept models that share a file name.
        if records[0].plan.of == 1
            || HashSet::<_>::from_iter(points.iter().map(|point| point.0)).len() < comparisons.len()
        {
            continue;
        }
        let mut contents = HashMap::new();
        for record in records {
            for (index, (arm, inputs)) in record.plan.arms.iter().zip(&record.inputs).enumerate() {
                let own = (&inputs.model_fingerprint, &inputs.model_digest);
                if *contents.entry((index, &arm.model)).or_insert(own) != own {
                    sentences.insert(format!("The sweep's shards ran different models under the name {}.", arm.model));
                }
            }
        }
    }
    sentences.into_iter().collect()
}
