//! JSON schemas of the types that are written as text.

use covey_types::schema_of;

use crate::{Amount, Pause};

/// Stands in a schema for a field that takes one string or several.
pub(crate) struct Strings;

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
