//! A fleet's own rules for dangerous commands, which travel with each command.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One of a fleet's own rules. A rule with no pattern changes the action of the built-in rule that has its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    #[serde(default)]
    pub action: RuleAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Action")]
pub enum RuleAction {
    #[default]
    Block,
    Warn,
    Allow,
}
