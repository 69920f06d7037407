//! JSON schemas of the types that are written as text.

use crate::{Amount, JobId, Pause};

/// Gives a type this schema. The crate that uses it needs `schemars`.
#[macro_export]
macro_rules! schema_of {
    ($kind:ident, $schema:tt) => {
        impl schemars::JsonSchema for $kind {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($kind).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Stands in a schema for a field that takes one string or several.
pub(crate) struct Strings;

schema_of!(JobId, {"type": "string", "pattern": "^[0-9a-fA-F]{16}$"});
schema_of!(Strings, {"type": ["string", "array"], "items": {"type": "string"}});
schema_of!(Amount, {
    "description": "A number of hosts, or a share of them like \"10%\".",
    "anyOf": [
        {"type": "integer", "format": "uint32", "minimum": 0},
        {"type": "string", "pattern": "^([0-9]{1,9}|([0-9]{1,2}(\\.[0-9]+)?|100)%)$"},
    ],
});
schema_of!(Pause, {
    "description": "Seconds, a time like \"5m\", or \"confirm\".",
    "anyOf": [
        {"type": "number", "minimum": 0, "maximum": 315_360_000},
        {"type": "string", "pattern": "^(confirm|[0-9]+(\\.[0-9]+)?(ms|s|m|h|d)?)$"},
    ],
});
