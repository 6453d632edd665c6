//! What a Mac's figures mean for a run. It calls nothing, so it is tested on every system.

use super::SwapCounters;

/// What `vm_stat` prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmStat {
    pub wired_bytes: u64,
    pub swap: SwapCounters,
}

impl VmStat {
    pub fn parse(text: &str) -> Option<VmStat> {
        let number = |label: &str| {
            let word = text.split_once(label)?.1.split_whitespace().next()?;
            word.trim_end_matches('.').parse::<u64>().ok()
        };
        let page = number("page size of")?;
        let bytes = |label| Some(number(label)? * page);
        let swap = SwapCounters { in_bytes: bytes("Swapins:")?, out_bytes: bytes("Swapouts:")? };
        Some(VmStat { wired_bytes: bytes("Pages wired down:")?, swap })
    }
}

/// macOS keeps few pages free, and makes room by compressing other programs. So a run can have all that is not
/// wired, but for what those programs need once they are compressed.
pub fn available(physical: u64, wired: u64) -> u64 {
    let reserve = (1 << 30) + physical / 8;
    physical.saturating_sub(wired + reserve)
}

/// From the name and size of each level of cores. A step would wait for whatever an efficiency core took.
pub fn fast_cores(levels: &[(String, usize)]) -> usize {
    levels.iter().filter(|(name, _)| name != "Efficiency").map(|(_, cores)| cores).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn figures_are_in_pages_of_the_stated_size() {
        let text = "Mach Virtual Memory Statistics: (page size of 16384 bytes)\n\
            Pages free:                                4000.\n\
            Pages wired down:                        100000.\n\
            Swapins:                                      3.\n\
            Swapouts:                                    64.\n";
        let swap = SwapCounters { in_bytes: 49152, out_bytes: MIB };
        assert_eq!(VmStat::parse(text), Some(VmStat { wired_bytes: 1_638_400_000, swap }));
        assert_eq!(VmStat::parse(&text.replace("Swapins", "Other")), None);
    }

    /// The wired memory of Macs in use, as published in MeshInspector/MeshLib#6862 (two of 16 GB),
    /// eneskirca/nodeterm#135 (24 GB) and pstuart/Barista#49 (36 GB).
    #[test]
    fn a_run_gets_most_of_what_is_not_wired() {
        let recorded = [(16, 1_820_000_000), (16, 5_630_000_000), (24, 2_950_000_000), (36, 182_113 * 16384)];
        let budgets = recorded.map(|(gib, wired)| available(gib << 30, wired) / MIB);
        assert_eq!(budgets, [11576, 7942, 17666, 28386]);
        // Sarvam 30B needs up to 3.3 GiB, which 8 GB give with as much wired as the first of those had.
        assert!(available(8 << 30, recorded[0].1) > 4000 * MIB);
        assert_eq!(available(8 << 30, 7 << 30), 0);
    }

    #[test]
    fn every_level_but_the_efficiency_cores_counts() {
        let cores = |levels: [(&str, usize); 2]| fast_cores(&levels.map(|(name, count)| (name.into(), count)));
        assert_eq!(cores([("Performance", 4), ("Efficiency", 4)]), 4);
        // An M5 Max.
        assert_eq!(cores([("Super", 6), ("Performance", 12)]), 18);
    }
}
