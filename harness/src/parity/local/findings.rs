//! What the local check has found.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::judge::Symptom;

/// How many faults are listed one by one.
const LISTED_FAULTS: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Local {
    /// Those at which every operation was checked, and the furthest of them.
    pub positions: usize,
    pub last_position: usize,
    /// Counted once in each layer.
    pub operations: usize,
    pub faulty_operations: usize,
    /// In the order of the forward pass.
    pub faults: Vec<Finding>,
    /// The operation with the largest excess.
    pub worst: Finding,
    /// For each layer and then the head: the largest excess, and the largest relative error.
    pub excess_by_layer: Vec<f64>,
    pub error_by_layer: Vec<f64>,
}

/// How one operation of one layer did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    /// `None` after the last layer.
    pub layer: Option<usize>,
    pub operation: String,
    pub symptom: Symptom,
    /// The error over its limit. Above 1 is a fault.
    pub excess: f64,
    /// Where the error was largest, with that error and its allowance as shares of the output's size.
    pub position: usize,
    pub token: u32,
    pub relative_error: f64,
    pub allowance: f64,
}

impl Local {
    pub(super) fn add(&mut self, finding: Finding) {
        let row = finding.layer.unwrap_or(self.excess_by_layer.len() - 1);
        self.excess_by_layer[row] = self.excess_by_layer[row].max(finding.excess);
        self.error_by_layer[row] = self.error_by_layer[row].max(finding.relative_error);
        self.operations += 1;
        if finding.excess > 1.0 {
            self.faulty_operations += 1;
            self.faults.extend((self.faults.len() < LISTED_FAULTS).then(|| finding.clone()));
        }
        if finding.excess >= self.worst.excess {
            self.worst = finding;
        }
    }

    /// What is wrong, in words.
    pub fn failure(&self) -> Option<String> {
        let first = self.faults.first()?;
        Some(match self.faulty_operations {
            1 => first.to_string(),
            count => format!("{first}, and {count} of {} operations are wrong in all", self.operations),
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let operation = &self.operation;
        let how = match self.symptom {
            Symptom::NotFinite => return write!(f, "{operation} gives NaN or infinity from a finite input"),
            Symptom::Picks if operation == "selection" => {
                return write!(f, "selection does not choose the best blocks");
            }
            Symptom::Picks => return write!(f, "{operation} does not pick the model's number of best-ranked experts"),
            Symptom::Position => "at one position or more",
            Symptom::Typical => "at most positions",
            Symptom::Element => "in one element or more",
            Symptom::Scale => "in scale",
        };
        let [error, allowance] = [self.relative_error, self.allowance].map(|share| 100.0 * share);
        write!(f, "{operation} is wrong {how}: off by {error:.3}% where rounding explains {allowance:.3}%")
    }
}
