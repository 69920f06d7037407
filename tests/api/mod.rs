//! The HTTP API and the console.

mod basics;
mod console;
mod integration;
mod uploads;
