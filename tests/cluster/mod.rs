//! Masters, zones and hosts: joining, failing, recovering and upgrading.

mod bootstrap;
mod borders;
mod enrolment;
mod masters;
mod monitoring;
mod overload;
mod partitions;
mod recovery;
mod stored_formats;
mod upgrades;
mod zones;
