//! The manual, the examples and the demo, run as they are written.

mod demo;
mod examples;
mod manual;
mod postgres;
