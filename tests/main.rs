//! End-to-end tests of real `covey` processes, on loopback.

mod access;
mod api;
mod audit;
mod borders;
mod bridges;
mod certificates;
mod confinement;
mod demo;
mod durability;
mod enrolment;
mod exec;
mod faults;
mod guards;
mod host_sets;
mod hostile;
mod jobs;
mod output;
mod passwords;
mod pulls;
mod push;
mod rollouts;
mod savings;
mod secrets;
mod support;
mod trees;
mod zones;
