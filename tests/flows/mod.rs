//! Flows and their schedules.

mod language;
mod lifecycle;
mod schedules;
