//! Every setting, declared once. The declaration is its flag, its experiment key, its field in results and its row in
//! `particle variants`.

mod value;

use std::path::PathBuf;

use particle_kernels::{Activations, Choice, Device, KvType, named_enum};

use crate::policy::Tuning;
use crate::{Error, Result, Size, suggest};
use value::SettingValue;
pub use value::{
    Attention, CachePolicy, Count, Fraction, Grouping, Isa, Name, Predictor, Projection, RoutePolicy, Routing,
};

named_enum!(
    /// How experts get from their file to their slots.
    Io {
        /// Past the page cache.
        Direct = "direct",
        Buffered = "buffered",
        /// Copied from the mapped file.
        Mmap = "mmap",
    }
);

named_enum!(
    /// Where the model is, and so whether a tier makes sense.
    Profile {
        /// Anywhere; there is a tier if one of its settings is given.
        Legacy = "legacy",
        SdOnly = "sd-only",
        SdHybrid = "sd-hybrid",
        /// The model's own disk must measure fast.
        Ssd = "ssd",
    }
);

named_enum!(
    /// What the tier keeps.
    Policy {
        /// Experts that RAM evicted.
        Victim = "victim",
        /// Experts that were read from the origin.
        ReadThrough = "read-through",
        /// All of a pack, as `prepare-cache` copied it.
        Mirror = "mirror",
    }
);

value::choices!(Device, Activations, KvType, Io, Profile, Policy);

/// A row of [`SETTINGS`].
pub struct Setting {
    pub name: &'static str,
    pub help: &'static str,
    /// The words it takes; numbers and sizes are not listed.
    pub choices: fn() -> Vec<&'static str>,
    /// Whether the bare flag means `true`.
    pub is_switch: bool,
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $name:literal $field:ident: $type:ty = $default:expr;)*) => {
        /// `None` stands for `auto`, which a session resolves for its model and machine.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[doc = $help])+ pub $field: $type,)*
            /// No setting, but what the caller knows of its input: see [`Settings::with_room_for`].
            pub room: Option<usize>,
        }

        impl Default for Settings {
            fn default() -> Settings {
                Settings { $($field: $default,)* room: None }
            }
        }

        /// `reference` comes first. It is a shorthand for several others, and has no field.
        pub const SETTINGS: &[Setting] = &[
            Setting {
                name: "reference",
                help: "Every scalar reference variant on the CPU, with FP32 activations and KV cache",
                choices: bool::choices,
                is_switch: true,
            },
            $(Setting {
                name: $name,
                help: concat!($($help),+).trim_ascii(),
                choices: <$type>::choices,
                is_switch: <$type>::IS_SWITCH,
            }),*
        ];

        impl Settings {
            fn set_field(&mut self, name: &str, value: &str) -> Option<std::result::Result<(), String>> {
                match name {
                    $($name => Some(<$type>::parse(value).map(|value| self.$field = value)),)*
                    _ => None,
                }
            }

            /// Every setting's name and value, in a form that [`Settings::apply`] reads back.
            pub fn pairs(&self) -> Vec<(String, String)> {
                vec![$(($name.to_string(), self.$field.show())),*]
            }
        }
    };
}

settings! {
    /// Where the arithmetic runs
    "backend" backend: Option<Device> = None;
    /// What quantized weights are multiplied with; auto is f32 on Metal, and otherwise q8
    "activations" activations: Option<Activations> = None;
    /// Kernel of the attention projections, the routers and the output head
    "projection" projection: Option<Name<Projection>> = None;
    /// Kernel of the expert, shared and dense FFNs
    "ffn-vector" ffn_vector: Option<Name<Projection>> = None;
    /// Attention kernel
    "attention" attention: Option<Name<Attention>> = None;
    /// Top-k kernel of the router
    "routing" routing: Option<Name<Routing>> = None;
    /// Run several experts in each dispatch; false is the same as `grouping = single`
    "grouped-experts" grouped_experts: bool = true;
    /// Which of the ready experts go into the next dispatch, and how it is split over the threads
    "grouping" grouping: Option<Name<Grouping>> = None;
    /// Compute what is ready while the rest is being read, and queue a GPU's work without waiting for each operation
    "deferred-decode" deferred_decode: bool = true;
    /// Let greedy replies skip the logits that cannot win, and a GPU draw tokens itself; it changes the speed and never the tokens
    "prune-head" prune_head: bool = true;
    /// Ceiling on the process's whole footprint, such as 6GiB; auto is what the machine has free
    "memory" memory: Option<Size> = None;
    /// Ceiling on GPU memory, the driver's share included; auto is what the GPU has free
    "gpu-memory" gpu_memory: Option<Size> = None;
    /// On CUDA, the share of a step's missed experts that the CPU computes in place of an upload; auto goes by their speeds
    "cpu-share" cpu_share: Option<Fraction> = None;
    /// On CUDA, launch a streamed step's layers before their routers have run; the GPU then asks the host for its experts
    "run-ahead" run_ahead: bool = true;
    /// Experts cached in each layer, from the model's top-k up; auto is as many as the memory allows
    "expert-cache-slots" expert_cache_slots: Option<Count<1, 65536>> = None;
    /// Which cached expert makes room for a new one
    "cache-policy" cache_policy: Name<CachePolicy> = Name::new("learned");
    /// Which experts to read early
    "predictor" predictor: Name<Predictor> = Name::new("early-router");
    /// How many layers ahead the predictor is asked; 0 turns prefetch off
    "prefetch" prefetch: Count<0, 8> = Count(1);
    /// How experts are read
    "io" io: Io = Io::Direct;
    /// Copies of the model on other disks, with colons between them; experts are read from all
    "model-copies" model_copies: Option<PathBuf> = None;
    /// Reads in flight, for the model and for each of its copies
    "ssd-read-workers" ssd_read_workers: Count<1, 256> = Count(4);
    /// Where the model is: sd-hybrid adds an SSD tier, sd-only and ssd have none, legacy has one if it is asked for
    "storage-profile" storage_profile: Profile = Profile::Legacy;
    /// Directory of the SSD tier; auto is in the user's cache folder
    "ssd-cache" ssd_cache: Option<PathBuf> = None;
    /// Cap on the SSD tier's payload in MiB; auto is 4096, or for a mirror its size
    "ssd-cache-mib" ssd_cache_mib: Option<Count<1, 16_777_216>> = None;
    /// What the SSD tier keeps; auto is victim
    "ssd-cache-policy" ssd_cache_policy: Option<Policy> = None;
    /// Use no SSD tier, whatever the other settings say
    "no-ssd-cache" no_ssd_cache: bool = false;
    /// Emulate a slow disk: limit expert reads from the model to this many MB/s, such as 17 for an SD card; 0 is off
    "emulated-origin-mbps" emulated_origin_mbps: Count<0, 100_000> = Count(0);
    /// Emulate a slow bus: limit uploads of experts to a CUDA GPU to this many MB/s; 0 is off
    "emulated-bus-mbps" emulated_bus_mbps: Count<0, 100_000> = Count(0);
    /// Prompt tokens that go through the layers together
    "prefill-chunk" prefill_chunk: Option<Count<1, 65536>> = None;
    /// Number format of the KV cache
    "kv-type" kv_type: KvType = KvType::F16;
    /// Compute threads; auto is one for each core
    "threads" threads: Option<Count<1, 1024>> = None;
    /// Instruction set of the CPU kernels
    "isa" isa: Option<Name<Isa>> = None;
    /// The longest sequence, for which the plan keeps room; auto is what the memory allows, up to the model's own limit
    "max-context" max_context: Option<Count<1, 16_777_216>> = None;
    /// Approximate: experts used for each token, where auto is the model's own number
    "active-experts" active_experts: Option<Count<1, 65536>> = None;
    /// Approximate unless exact: how a decode step's picks give way to the expert cache's contents
    "route-policy" route_policy: Name<RoutePolicy> = Name::new(EXACT);
    /// What cache-aware adds to a cached expert's logit, as a share of the token's range of logits
    "cache-bias" cache_bias: Fraction = Fraction(0.2);
    /// The share of a token's mixture weight below which drop-missed leaves out an expert that is not cached
    "drop-below" drop_below: Fraction = Fraction(0.1);
}

/// The route policy that leaves the router's choice alone.
const EXACT: &str = "exact";

impl Settings {
    pub fn reference() -> Settings {
        Settings::default().with_kernels(Some(Device::Cpu), &Choice::reference(1))
    }

    /// Takes the kernels of `choice`, but neither its threads nor its instruction set.
    pub(crate) fn with_kernels(self, backend: Option<Device>, choice: &Choice) -> Settings {
        Settings {
            backend,
            projection: choice.projection.map(Name::new),
            ffn_vector: choice.ffn.map(Name::new),
            attention: choice.attention.map(Name::new),
            routing: choice.routing.map(Name::new),
            grouped_experts: choice.grouping != Some(Choice::UNGROUPED),
            grouping: choice.grouping.map(Name::new),
            activations: Some(choice.activations),
            kv_type: choice.kv_type,
            ..self
        }
    }

    pub(crate) fn choice(&self, device: Device) -> Choice {
        Choice {
            projection: self.projection.map(Name::get),
            ffn: self.ffn_vector.map(Name::get),
            attention: self.attention.map(Name::get),
            routing: self.routing.map(Name::get),
            grouping: if self.grouped_experts { self.grouping.map(Name::get) } else { Some(Choice::UNGROUPED) },
            activations: self.activations.unwrap_or(Activations::best_on(device)),
            kv_type: self.kv_type,
            isa: self.isa.map(Name::get),
            threads: self.threads.map_or_else(crate::os::machine::cores, |threads| threads.0),
        }
    }

    /// Sets one setting from text. Letter case does not matter, and `_` may stand for `-` in the name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let key = canonical(name);
        let value = value.trim();
        let outcome = if key == "reference" {
            bool::parse(value).map(|on| {
                let (backend, choice) =
                    if on { (Some(Device::Cpu), Choice::reference(1)) } else { (None, Choice::fastest(1)) };
                *self = self.clone().with_kernels(backend, &choice);
                self.activations.take_if(|_| !on);
            })
        } else {
            let near = || suggest(&key, SETTINGS.iter().map(|setting| setting.name));
            self.set_field(&key, value).ok_or_else(|| Error::Invalid(format!("unknown setting `{name}`{}", near())))?
        };
        // Two names for one choice: the later holds.
        match (key.as_str(), self.grouping) {
            ("grouped-experts", _) => self.grouping = None,
            ("grouping", Some(name)) => self.grouped_experts = name.get() != Choice::UNGROUPED,
            _ => {}
        }
        outcome.map_err(|cause| Error::Invalid(format!("`{key}`: {cause}")))
    }

    /// Sets several. `reference` goes first wherever it stands, so the others override it.
    pub fn apply(&mut self, pairs: &[(String, String)]) -> Result<()> {
        let (first, rest): (Vec<_>, Vec<_>) = pairs.iter().partition(|(name, _)| canonical(name) == "reference");
        first.into_iter().chain(rest).try_for_each(|(name, value)| self.set(name, value))
    }

    /// Has the plan keep room for `positions` of KV cache, over all sequences. More may fit.
    pub fn with_room_for(self, positions: usize) -> Settings {
        Settings { room: self.room.max(Some(positions)), ..self }
    }

    /// Whether the picks, and so the logits, depend on what is cached.
    pub fn steers(&self) -> bool {
        self.route_policy.get() != EXACT
    }

    pub(crate) fn copies(&self) -> impl Iterator<Item = PathBuf> {
        self.model_copies.iter().flat_map(std::env::split_paths)
    }

    pub(crate) fn tuning(&self) -> Tuning {
        Tuning { cache_bias: self.cache_bias.0, drop_below: self.drop_below.0 }
    }
}

/// The positions that a plan keeps room for, if it is told nothing.
pub const USUAL_CONTEXT: usize = 4096;

fn canonical(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('_', "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied(pairs: &[(&str, &str)]) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.apply(&pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect::<Vec<_>>())?;
        Ok(settings)
    }

    #[test]
    fn pairs_read_back_as_the_same_settings() {
        let changed = applied(&[("Memory", "6.4999GB"), ("kv_type", "F32"), ("threads", "3"), ("ffn-vector", "true")]);
        for settings in [Settings::default(), Settings::reference(), changed.unwrap()] {
            let mut copy = applied(&[("prefetch", "7")]).unwrap();
            copy.apply(&settings.pairs()).unwrap();
            assert_eq!(copy, settings);
        }
    }

    #[test]
    fn named_settings_override_reference_in_any_order() {
        let settings = applied(&[("projection", "vector"), ("reference", "true")]).unwrap();
        assert_eq!(settings, Settings { projection: Some(Name::new("vector")), ..Settings::reference() });
    }

    #[test]
    fn the_later_of_the_two_names_for_grouping_holds() {
        let grouping = |pairs| applied(pairs).unwrap().choice(Device::Cpu).grouping;
        assert_eq!(grouping(&[("grouping", "waves"), ("grouped-experts", "false")]), Some("single"));
        assert_eq!(grouping(&[("grouped-experts", "false"), ("grouping", "waves")]), Some("waves"));
        assert_eq!(grouping(&[("reference", "true"), ("grouped-experts", "true")]), None);
    }

    #[test]
    fn mistakes_name_the_setting_and_the_near_word() {
        let message = |name, value| applied(&[(name, value)]).unwrap_err().to_string();
        assert_eq!(message("atention", "split"), "unknown setting `atention`; did you mean `attention`?");
        assert!(message("attention", "spilt").ends_with("did you mean `split`?"));
        assert_eq!(message("threads", "0"), "`threads`: `0` is not a whole number from 1 to 1024");
    }
}
