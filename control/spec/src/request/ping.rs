//! A ping: each host answers, and does nothing else.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::JobRequest;
use super::kind::KindRules;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PingRequest {}

impl KindRules for PingRequest {
    fn describe(&self) -> String {
        "ping".into()
    }

    fn inapplicable_field(&self, request: &JobRequest) -> Option<&'static str> {
        request.secret_or_password_field()
    }
}
