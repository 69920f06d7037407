//! Makes the record of a new version, checks it against its deployer's quota and secrets, and says what it would change.

use std::collections::BTreeSet;

use covey_api_types::Deployed;
use covey_types::{HostId, JobId};
use covey_workload::{Kind, differences};

use super::catalog::Catalog;
use super::quota::Account;
use super::{Described, Fleet, Version, Workload, WorkloadView};
use crate::context::Context;
use crate::defect::Defect;
use crate::error::ApiError;
use crate::store::{NewVersion, VersionOutcome, VersionRecord, WorkloadId, WorkloadRecord};

pub(crate) struct Admission<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) fleet: &'a mut Fleet,
    pub(super) view: WorkloadView<'a>,
    /// The user who asks for the version.
    pub(super) by: &'a str,
}

impl Admission<'_> {
    /// Checks a version against its quota, for which a system workload has `hosts` instances. Says what it would change and, if `is_shown` is given, where its instances would go.
    pub(crate) fn preview(
        self,
        cx: &mut Context,

        new: &NewVersion,
        hosts: usize,
        is_shown: Option<&dyn Fn(HostId) -> bool>,
    ) -> Result<Deployed, ApiError> {
        let Self { catalog, fleet, view, by } = self;
        let unborn = Workload::new(new_record(JobId(0), by, new), Vec::new());
        let known = catalog.named(&new.spec.name);
        let workload = known.unwrap_or(&unborn);
        let record = version_record(cx, workload, by, new);
        // Another user's rights may place what those of the last could not.
        let takes_over = |it: &Workload| {
            let deployer = &it.current().record.deployer;
            *deployer != record.deployer
                && (it.standing.pending > 0 || view.access.users.active(deployer).is_err())
        };
        let changed = new.restarts
            || new.reruns.is_some()
            || known.is_some_and(|it| it.current().record.revision != record.revision)
            || known
                .is_none_or(|it| it.record.is_stopped || *it.spec() != new.spec || takes_over(it));
        let mut answer = Deployed {
            name: new.spec.name.clone(),
            kind: new.spec.kind,
            version: if changed { record.number } else { workload.record.current },
            changed,
            restarts: known.is_some_and(|it| {
                !it.record.is_stopped && it.current().record.revision != record.revision
            }),
            differences: differences(known.map(Workload::spec), &new.spec),
            first_instance: (changed && is_shown.is_none() && new.spec.kind == Kind::Batch)
                .then(|| cx.next_job_id()),
            ..Deployed::default()
        };
        let version = Version::new(record);
        if changed && !cx.defect.is(Defect::IgnoresQuotas) {
            let goes_on =
                known.filter(|it| it.current().record.revision == version.record.revision);
            let count = match (new.spec.kind, goes_on.and_then(|it| it.batch.as_ref())) {
                (Kind::System, _) => hosts as u32,
                (_, Some(batch)) => batch.open_after(&new.spec, new.reruns),
                (_, None) => new.spec.count,
            };
            let deployer = view.access.users.named(&version.record.deployer)?;
            let band = new.spec.instance.priority;
            Account { user: deployer, band, catalog, instances: &fleet.instances }
                .admit(known, &version, count)?;
        }
        if changed {
            let secrets = new.spec.instance.secrets();
            view.access.secrets.check(&version.record.deployer, secrets.iter().copied())?;
        }
        if let Some(is_shown) = is_shown {
            let plan = Described { workload, fleet, view, held: BTreeSet::new() }
                .plan(cx, &version, is_shown);
            (answer.placements, answer.preemptions, answer.why) =
                (plan.placements, plan.preemptions, plan.why);
        }
        Ok(answer)
    }
}

pub(super) fn new_record(id: WorkloadId, by: &str, new: &NewVersion) -> WorkloadRecord {
    WorkloadRecord {
        id,
        name: new.spec.name.clone(),
        owner: by.into(),
        current: 0,
        stable: None,
        scaled_to: None,
        awaits_others: false,
        is_stopped: false,
        update: None,
        ended_at: None,
        usage: Vec::new(),
    }
}

pub(super) fn version_record(
    cx: &mut Context,
    workload: &Workload,
    by: &str,
    new: &NewVersion,
) -> VersionRecord {
    // An admin who scales another's workload does not lend it an admin's rights.
    let deployer =
        new.deployer.clone().filter(|_| by != workload.record.owner).unwrap_or_else(|| by.into());
    VersionRecord {
        number: workload.next_number(),
        revision: workload
            .revision_for(&new.spec, &deployer)
            .filter(|_| !new.restarts)
            .unwrap_or_else(|| cx.next_job_id()),
        spec: new.spec.clone(),
        by: by.into(),
        deployer,
        created_at: cx.now.wall,
        cause: new.cause.clone(),
        allow_dangerous: new.allow_dangerous,
        outcome: VersionOutcome::Updating,
    }
}
