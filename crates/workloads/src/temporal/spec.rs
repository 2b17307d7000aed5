//! The keys of a TemporalWorker, and the mistakes that they show on their own.

use std::num::{NonZeroU8, NonZeroU16};
use std::time::Duration;

use orbiter_engine::duration::HumanDuration;
use orbiter_engine::moment::Moment;
use orbiter_engine::names::Name;
use orbiter_engine::secret::SecretRef;
use orbiter_engine::tree::Adapt;
use orbiter_engine::yaml::{At, YamlNode};
use schemars::JsonSchema;
use serde::Deserialize;

use super::state::BuildId;
use crate::app::with_pod_keys;
use crate::common::{DnsLabel, workload_spec};

const SHORTEST_PAUSE: HumanDuration = HumanDuration(Duration::from_secs(30));
const MOST_STEPS: usize = 20;

with_pod_keys!(workload_spec! {
    #[schemars(rename = "TemporalWorkerSpec")]
    pub struct Spec {
        /// Starts the names of the Deployments. Default: the workload's name.
        pub name: Option<DnsLabel>,
        /// The template to start from. Default: `default`.
        pub template: Option<At<String>>,
        /// Of each build that gets new workflows. Leave it out for 1, or for an autoscaler to decide.
        pub replicas: Option<NonZeroU16>,
        /// A build id of your own. While it stays the same, changed pods replace the old ones in place.
        #[schemars(with = "Option<String>")]
        pub unsafe_build_id: Option<BuildId>,
        /// Where Temporal is.
        pub temporal: Temporal,
        /// How a new build gets its workflows.
        #[serde(default)]
        pub rollout: Rollout,
        /// When old builds go.
        #[serde(default)]
        pub sunset: Sunset,
    }
});

impl Spec {
    /// The keys above that say nothing about pods.
    pub(super) const OWN_KEYS: [&str; 7] =
        ["name", "template", "replicas", "unsafeBuildId", "temporal", "rollout", "sunset"];
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Temporal {
    /// `HOST:PORT` of the gRPC API, for the workers.
    pub address: At<String>,
    /// The URL of the HTTP API, for Orbiter. Default: the host of `address`, on port 7243.
    pub http: Option<At<String>>,
    /// Temporal's namespace. Default: `default`.
    pub namespace: Option<At<String>>,
    /// `{}` turns TLS on, with the system's roots.
    pub tls: Option<At<Tls>>,
    /// Sent as a bearer token. It turns TLS on.
    pub api_key: Option<SecretRef>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "TemporalTls")]
pub struct Tls {
    /// The only authorities to trust, in PEM.
    pub ca: Option<SecretRef>,
    /// The client's certificate, in PEM.
    pub cert: Option<SecretRef>,
    /// The key of `cert`, in PEM.
    pub key: Option<SecretRef>,
    /// The name in the server's certificate, if it is not the host's.
    pub server_name: Option<At<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "TemporalRollout")]
pub struct Rollout {
    /// Default: `Progressive` if there are steps, else `AllAtOnce`.
    pub strategy: Option<At<TemporalStrategy>>,
    /// For `Progressive`, in rising order.
    #[serde(default)]
    pub steps: Vec<At<TemporalStep>>,
    /// A workflow that must complete on a new build before it gets any other.
    pub gate: Option<At<Gate>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(rename = "TemporalStrategy")]
pub enum TemporalStrategy {
    Manual,
    AllAtOnce,
    Progressive,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TemporalStep {
    /// The percentage of new workflows, from 1 to 99.
    pub ramp: u8,
    /// How long to stay there: 30s or more.
    pub pause: HumanDuration,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(rename = "TemporalGate")]
pub struct Gate {
    /// The workflow's type.
    pub workflow: At<String>,
    /// Its one argument.
    pub input: Option<YamlNode>,
    /// Where its one argument is, as JSON.
    pub input_from: Option<InputFrom>,
    /// From this time on, the gate is run once more.
    pub retry_after: Option<Moment>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct InputFrom {
    /// In the workload's namespace.
    pub config_map_key_ref: Option<KeyRef>,
    /// In the workload's namespace.
    pub secret_key_ref: Option<KeyRef>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyRef {
    /// Of the object.
    pub name: Name,
    /// In its `data`.
    pub key: String,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Sunset {
    /// How long a drained build keeps its pods. Default: 1h.
    pub scaledown_delay: HumanDuration,
    /// How much longer it keeps its Deployment. Default: 24h.
    pub delete_delay: HumanDuration,
    /// No new build starts while this many old ones are not yet drained and stopped. Default: 75.
    pub max_versions: NonZeroU8,
}

impl Default for Sunset {
    fn default() -> Self {
        Self {
            scaledown_delay: HumanDuration(Duration::from_hours(1)),
            delete_delay: HumanDuration(Duration::from_hours(24)),
            // Three quarters of what a server holds.
            max_versions: const { NonZeroU8::new(75).expect("not zero") },
        }
    }
}

impl Rollout {
    pub(super) fn strategy(&self) -> TemporalStrategy {
        let implied = if self.steps.is_empty() { TemporalStrategy::AllAtOnce } else { TemporalStrategy::Progressive };
        self.strategy.as_deref().copied().unwrap_or(implied)
    }

    pub(super) fn check(&self, adapt: &mut Adapt<'_>) {
        match &self.strategy {
            Some(given)
                if given.value == TemporalStrategy::Progressive && self.steps.is_empty() && adapt.is_whole() =>
            {
                adapt.mistake(&given.place, "Progressive needs steps", "add `steps: [{ramp: 10, pause: 5m}]`");
            }
            // Manual may keep them, for the day on which Orbiter gets the routing back.
            Some(given) if given.value == TemporalStrategy::AllAtOnce && !self.steps.is_empty() => {
                adapt.mistake(&given.place, "AllAtOnce takes no steps", "remove `steps`, or choose Progressive");
            }
            _ => {}
        }
        let mut before = 0;
        for step in &self.steps {
            if !(1..100).contains(&step.ramp) {
                adapt.mistake(
                    &step.place,
                    "a ramp is from 1 to 99",
                    "after the last step the build gets all by itself",
                );
            } else if step.ramp <= before {
                adapt.mistake(&step.place, format!("the ramp does not rise from {before}"), "sort the steps");
            }
            if step.pause < SHORTEST_PAUSE {
                adapt.mistake(&step.place, "the pause is too short", format!("make it {SHORTEST_PAUSE} or more"));
            }
            before = step.ramp;
        }
        if let Some(extra) = self.steps.get(MOST_STEPS) {
            adapt.mistake(&extra.place, format!("there are more than {MOST_STEPS} steps"), "remove some");
        }
    }
}
