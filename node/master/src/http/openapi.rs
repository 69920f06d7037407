//! The OpenAPI document. All but each route's summary follows from its handler's signature.
//!
//! The `aide` crate does the same, but only an alpha of it works with this version of `schemars`, and its
//! model of the document alone adds about 470 kB to a program that is sent to every host.

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use covey_api::Problem;
use covey_types::JobId;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use super::auth::Needs;
use super::error::{HttpError, PROBLEM_JSON};
use super::json_body::JsonBody;
use super::responses::{JSON, OCTETS};
use super::routes::Route;

pub(super) struct Operation<'a> {
    json: Value,
    schemas: &'a mut SchemaGenerator,
}

/// An argument of a handler.
pub(super) trait HandlerInput {
    const IS_QUERY: bool = false;

    fn describe(_: &mut Operation) {}
}

/// What a handler returns.
pub(super) trait HandlerOutput {
    fn describe(operation: &mut Operation);
}

/// A handler whose arguments and result all describe themselves.
pub(super) trait Described<Arguments> {
    const TAKES_QUERY: bool;

    fn describe(operation: &mut Operation);
}

/// Returns the document as it is served, and as `docs/openapi.json` has it.
pub(super) fn document(routes: Vec<Route>) -> String {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into());
    let mut schemas = settings
        .with_transform(RecursiveTransform(tidy))
        .with_transform(RecursiveTransform(separate_reference))
        .into_generator();
    let mut paths = json!({});
    for (path, summary, kind) in [
        ("/healthz", "Answers `ok` while this master has a leader.", "text/plain"),
        ("/openapi.json", "This document.", JSON),
    ] {
        let mut operation = Operation::new(&mut schemas, "get", path, summary);
        operation.json["security"] = json!([]);
        operation.gives_bytes(kind, "It needs no credentials.");
        paths[path]["get"] = operation.json;
    }
    for route in routes {
        let method = route.method.as_str().to_lowercase();
        let path = route.path.replace("{*", "{");
        let mut operation = Operation::new(&mut schemas, &method, &path, route.summary);
        operation.json["description"] = match route.needs {
            Needs::User => "For any user, within their rights.".into(),
            Needs::Right(ability) => format!("Needs the right `{ability}`.").into(),
            Needs::JobOwner => "For the job's submitter, or an admin.".into(),
            Needs::Login => "Needs the token of a link to the console.".into(),
        };
        (route.describe)(&mut operation);
        paths[path][method] = operation.json;
    }
    let document = json!({
        "openapi": "3.1.0",
        "info": {"title": "Covey", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}, {"profile": []}],
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}, "profile": {"type": "mutualTLS"}},
        },
    });
    format!("{document:#}\n")
}

/// Gives integers the bounds of their types, and joins the lines of a doc comment.
fn tidy(schema: &mut Schema) {
    let bounds = match schema.get("format").and_then(Value::as_str) {
        Some("uint32") => Some((0, u64::from(u32::MAX))),
        Some("int32") => Some((i32::MIN, i32::MAX as u64)),
        Some("uint" | "uint64") => Some((0, u64::MAX)),
        _ => None,
    };
    if let Some((least, most)) = bounds {
        schema.remove("format");
        schema.insert("minimum".into(), least.into());
        schema.insert("maximum".into(), most.into());
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}

/// Rewrites a `$ref` that has properties beside it as an `allOf`. The two mean the same, but
/// generators of clients drop those properties, and so an enum's tag.
fn separate_reference(schema: &mut Schema) {
    if schema.get("properties").is_some()
        && let Some(reference) = schema.remove("$ref")
    {
        let own = std::mem::take(schema);
        schema.insert("allOf".into(), json!([{"$ref": reference}, own]));
    }
}

impl<'a> Operation<'a> {
    fn new(schemas: &'a mut SchemaGenerator, method: &str, path: &str, summary: &str) -> Self {
        let words =
            path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !["", "v1"].contains(it));
        let id = Vec::from_iter([method].into_iter().chain(words)).join("_");
        let mut operation = Self {
            json: json!({"operationId": id, "summary": summary, "parameters": []}),
            schemas,
        };
        for name in path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}')) {
            let schema = match name {
                "id" => operation.schemas.subschema_for::<JobId>().into(),
                _ => json!({"type": "string", "minLength": 1}),
            };
            operation
                .takes(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        }
        operation.gives::<Problem>("4XX", PROBLEM_JSON, "It is refused.");
        operation.gives::<Problem>("5XX", PROBLEM_JSON, "With `Retry-After`, nothing was done.");
        operation
    }

    pub(super) fn takes(&mut self, parameter: Value) {
        self.json["parameters"].as_array_mut().expect("it began as one").push(parameter);
    }

    pub(super) fn gives<T: JsonSchema>(&mut self, status: &str, kind: &str, description: &str) {
        self.json["responses"][status]["description"] = description.into();
        self.json["responses"][status]["content"][kind]["schema"] =
            self.schemas.subschema_for::<T>().into();
    }

    pub(super) fn gives_bytes(&mut self, kind: &str, description: &str) {
        self.json["responses"]["200"]["description"] = description.into();
        self.json["responses"]["200"]["content"][kind] = json!({});
    }
}

impl<T> HandlerInput for State<T> {}
impl<T> HandlerInput for Extension<T> {}
impl<T> HandlerInput for Path<T> {}

impl<T: JsonSchema> HandlerInput for Query<T> {
    const IS_QUERY: bool = true;

    fn describe(operation: &mut Operation) {
        let mut whole = T::json_schema(operation.schemas);
        for transform in operation.schemas.transforms_mut() {
            transform.transform(&mut whole);
        }
        let Some(Value::Object(fields)) = whole.remove("properties") else { return };
        // A query has no way to write a map, or null.
        for (name, mut schema) in fields.into_iter().filter(|(_, it)| it["type"] != "object") {
            let fields = schema.as_object_mut().expect("a field's schema is an object");
            let description = fields.remove("description");
            fields.retain(|_, value| !value.is_null());
            if let Some(Value::Array(kinds)) = fields.get("type").cloned() {
                fields["type"] = kinds[0].clone();
            }
            let schema = schema["anyOf"].get(0).unwrap_or(&schema);
            let mut parameter = json!({"name": name, "in": "query", "schema": schema});
            if let Some(description) = description {
                parameter["description"] = description;
            }
            operation.takes(parameter);
        }
    }
}

impl<T: JsonSchema> HandlerInput for JsonBody<T> {
    fn describe(operation: &mut Operation) {
        let schema = operation.schemas.subschema_for::<T>();
        operation.json["requestBody"] =
            json!({"required": true, "content": {JSON: {"schema": schema}}});
    }
}

impl HandlerInput for Body {
    fn describe(operation: &mut Operation) {
        operation.json["requestBody"] =
            json!({"content": {OCTETS: {"schema": {"type": "string", "format": "binary"}}}});
    }
}

impl HandlerInput for Bytes {
    fn describe(operation: &mut Operation) {
        <Body as HandlerInput>::describe(operation);
    }
}

impl<T: JsonSchema> HandlerOutput for Json<T> {
    fn describe(operation: &mut Operation) {
        operation.gives::<T>("200", JSON, "It has been done.");
    }
}

impl<T: HandlerOutput> HandlerOutput for Result<T, HttpError> {
    fn describe(operation: &mut Operation) {
        T::describe(operation);
    }
}

macro_rules! describe_handlers {
    ($(($($argument:ident),*)),*) => {$(
        impl<H, F, $($argument: HandlerInput),*> Described<($($argument,)*)> for H
        where
            H: FnOnce($($argument),*) -> F,
            F: Future<Output: HandlerOutput>,
        {
            const TAKES_QUERY: bool = $($argument::IS_QUERY)||*;

            fn describe(operation: &mut Operation) {
                $($argument::describe(operation);)*
                F::Output::describe(operation);
            }
        }
    )*};
}

describe_handlers!((A), (A, B), (A, B, C), (A, B, C, D), (A, B, C, D, E), (A, B, C, D, E, G));
