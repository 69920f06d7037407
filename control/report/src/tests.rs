//! The manual's tables of codes, against the enums.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::{ProblemCode, Reason};

const PAGE: &str = include_str!("../../../docs/error-codes.md");

/// The rows of the table under a heading of the page, without the table's header.
fn rows_under(heading: &str) -> Vec<&'static str> {
    let section = PAGE.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.lines().filter(|line| line.starts_with("| `")).collect()
}

/// A row for each variant, made by `row` from its name in JSON, the variant and its doc comment.
fn rows_of<T: JsonSchema + DeserializeOwned>(row: impl Fn(&str, T, &str) -> String) -> Vec<String> {
    let schema = schemars::schema_for!(T).to_value();
    let mut rows = Vec::new();
    for variant in schema["oneOf"].as_array().unwrap() {
        let name = &variant["const"];
        let meaning = variant["description"].as_str().expect("each code has a doc comment");
        let meaning = meaning.trim_end_matches('.').replace('\n', " ");
        rows.push(row(name.as_str().unwrap(), T::deserialize(name).unwrap(), &meaning));
    }
    rows
}

#[test]
fn the_manual_has_each_problem_code_with_its_status_and_meaning() {
    let row = |name: &str, code: ProblemCode, meaning: &str| {
        format!("| `{name}` | {} | {meaning} |", code.status())
    };
    assert_eq!(rows_under("Problems"), rows_of(row));
}

#[test]
fn the_manual_has_each_result_code_with_its_meaning() {
    let row = |name: &str, _: Reason, meaning: &str| format!("| `{name}` | {meaning} |");
    assert_eq!(rows_under("Results"), rows_of(row));
}
