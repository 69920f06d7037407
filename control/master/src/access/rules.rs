//! The fleet's rules: what needs a second person, and which commands are dangerous.

use covey_access::danger::RuleSet;
use covey_api_types::Rules;

use crate::context::Context;
use crate::error::ApiError;
use crate::store::{RULES, ReadTables, Store, StoreError};

pub(crate) struct FleetRules {
    rules: Rules,
    /// `rules.dangerous`, compiled.
    dangerous: RuleSet,
}

impl FleetRules {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let rules = Rules::from(store.get(RULES, ())?.unwrap_or_default());
        let dangerous = RuleSet::new(&rules.dangerous)
            .map_err(|error| StoreError::Malformed(error.to_string()))?;
        Ok(Self { rules, dangerous })
    }

    /// Checks new rules for a fleet that has this many users who can approve.
    pub(crate) fn new(rules: Rules, approvers: usize) -> Result<Self, ApiError> {
        if rules.approve_changes && approvers < 2 {
            return Err(ApiError::conflict(
                "approve_changes needs a second user who can approve; add one first",
            ));
        }
        let dangerous = RuleSet::new(&rules.dangerous).map_err(ApiError::invalid)?;
        Ok(Self { rules, dangerous })
    }

    pub(crate) fn get(&self) -> &Rules {
        &self.rules
    }

    pub(crate) fn dangerous(&self) -> &RuleSet {
        &self.dangerous
    }

    /// Whether a job on this many hosts needs a second person.
    pub(crate) fn is_large(&self, hosts: usize) -> bool {
        self.rules.approve_above.is_some_and(|most| hosts > most as usize)
    }

    pub(crate) fn replace(&mut self, cx: &mut Context, new: Self) {
        *self = new;
        cx.stage(RULES.put((), &self.rules.clone().into()));
    }

    pub(crate) fn stop_approving_changes(&mut self, cx: &mut Context) {
        self.rules.approve_changes = false;
        cx.stage(RULES.put((), &self.rules.clone().into()));
    }
}
