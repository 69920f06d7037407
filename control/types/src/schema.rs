//! JSON schemas that are written by hand, for types that JSON carries as text.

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
