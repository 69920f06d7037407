//! The bodies about the fleet's history.

use covey_report::HostResult;
use covey_spec::JobKind;
pub use covey_stats::{Amounts, Capacity, FailingHost, Figures, Headroom, Named, Stats, Trend};
use covey_types::JobId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One host's result, with all that is needed to analyse it alone.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PastResult {
    pub job: JobId,
    pub created: String,
    pub user: String,
    pub kind: JobKind,
    pub description: String,
    /// The flow of which the result's job is a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_of: Option<JobId>,
    pub zone: String,
    #[serde(flatten)]
    pub result: HostResult,
}
