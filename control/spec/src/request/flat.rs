//! Reads a request from its flat JSON object, and describes that object in the API's schema.
//!
//! The object's fields belong to several structs, and `kind`, which chooses one of them, may come last.
//! `#[serde(flatten)]` would buffer the object, which loses the path of a field that is wrong, and it
//! cannot refuse unknown fields. So each value is checked as it arrives, by the struct that has its
//! field, and the structs are built once all have been read.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use covey_chunking::FilterRules;
use covey_hosts::Selection;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, MapAccess, Visitor,
};
use serde::{Deserialize, Deserializer, Serialize, forward_to_deserialize_any};
use serde_json::{Map, Value, json};

use super::{JobKind, JobOptions, JobRequest, RequestError};
use crate::schema::Strings;
use crate::{JobSecrets, SecretString, SecretsSummary};

const KIND: &str = "kind";

/// The fields that every kind has, other than `kind` and the [`JobOptions`], as JSON has them.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
struct SharedFields {
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "Strings")]
    hosts: Vec<String>,
    all: bool,
    #[serde(rename = "where", deserialize_with = "one_or_many")]
    #[schemars(with = "Strings")]
    filters: Vec<String>,
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "Strings")]
    exclude: Vec<String>,
    pick: Option<usize>,
    /// The master makes its checks, and starts nothing.
    dry_run: bool,
    /// The OS user's password. The master seals it at once, and does not keep it.
    #[schemars(extend("writeOnly" = true))]
    password: Option<SecretString>,
    /// Variables for a command. The master seals them at once, and does not keep them.
    #[schemars(extend("writeOnly" = true))]
    secrets: BTreeMap<String, SecretString>,
    /// In place of `password` and `secrets`: what the submitter will seal for each host. The job waits for that.
    sealed: Option<SecretsSummary>,
}

/// The struct that checks a field's value.
#[derive(Clone, Copy)]
enum FieldOwner {
    Kind,
    Shared,
    Options,
    /// A field that several kinds have must have the same type in all of them.
    Action(JobKind),
}

static FIELD_OWNERS: LazyLock<BTreeMap<&str, FieldOwner>> = LazyLock::new(|| {
    let mut owners = BTreeMap::from([(KIND, FieldOwner::Kind)]);
    let mut add = |names: &[&'static str], owner| {
        owners.extend(names.iter().map(|&name| (name, owner)));
    };
    add(field_names::<SharedFields>(), FieldOwner::Shared);
    add(field_names::<JobOptions>(), FieldOwner::Options);
    for &kind in JobKind::ALL {
        add(kind.field_names(), FieldOwner::Action(kind));
    }
    owners
});

static FIELD_NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| FIELD_OWNERS.keys().copied().collect());

/// Whether a field with this value is as good as absent. Covey 0.1 writes every kind's fields so.
fn is_unset(value: &Value) -> bool {
    static NO_FILTER: LazyLock<Value> = LazyLock::new(|| json!(FilterRules::default()));
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty() || *value == *NO_FILTER,
        Value::Bool(true) | Value::Number(_) | Value::String(_) => false,
    }
}

pub(super) fn without_unset_fields(mut request: Value) -> Value {
    if let Some(fields) = request.as_object_mut() {
        fields.retain(|_, value| !is_unset(value));
    }
    request
}

impl<'de> Deserialize<'de> for JobRequest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("JobRequest", FIELD_NAMES.as_slice(), RequestVisitor)
    }
}

struct RequestVisitor;

impl<'de> Visitor<'de> for RequestVisitor {
    type Value = JobRequest;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a job's request")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<JobRequest, M::Error> {
        let mut fields = Map::new();
        while let Some(KnownField { name, owner }) = map.next_key()? {
            let value = match owner {
                FieldOwner::Kind => json!(map.next_value::<JobKind>()?),
                FieldOwner::Shared => read_field::<SharedFields, M>(name, &mut map)?,
                FieldOwner::Options => read_field::<JobOptions, M>(name, &mut map)?,
                FieldOwner::Action(kind) => kind.read_field(name, &mut map)?,
            };
            if fields.insert(name.into(), value).is_some() {
                return Err(M::Error::duplicate_field(name));
            }
        }
        build_request(&Value::Object(fields)).map_err(M::Error::custom)
    }
}

/// Builds a request from fields whose names and types have been checked.
fn build_request(fields: &Value) -> serde_json::Result<JobRequest> {
    let kind = fields.get(KIND).ok_or_else(|| de::Error::missing_field(KIND));
    let kind = kind.and_then(JobKind::deserialize)?;
    let own_names = kind.field_names();
    for (&field, owner) in FIELD_OWNERS.iter() {
        let is_foreign = matches!(owner, FieldOwner::Action(_)) && !own_names.contains(&field);
        if is_foreign && !is_unset(&fields[field]) {
            return Err(de::Error::custom(RequestError::ForeignField { kind, field }));
        }
    }
    let SharedFields { hosts, all, filters, exclude, pick, dry_run, password, secrets, sealed } =
        SharedFields::deserialize(fields)?;
    Ok(JobRequest {
        action: kind.read_action(fields)?,
        selection: Selection { hosts, all, filters, exclude, pick },
        options: JobOptions::deserialize(fields)?,
        dry_run,
        sealed,
        plain_secrets: JobSecrets { password, secrets },
    })
}

struct KnownField {
    name: &'static str,
    owner: FieldOwner,
}

impl<'de> Deserialize<'de> for KnownField {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        match FIELD_OWNERS.get_key_value(name.as_str()) {
            Some((&name, &owner)) => Ok(Self { name, owner }),
            None => Err(D::Error::unknown_field(&name, FIELD_NAMES.as_slice())),
        }
    }
}

/// Reads the next value of `map` as the field `name` of `T`, all of whose fields must have defaults.
pub(super) fn read_field<'de, T: DeserializeOwned + Serialize, M: MapAccess<'de>>(
    name: &'static str,
    map: &mut M,
) -> Result<Value, M::Error> {
    let owner = T::deserialize(MapAccessDeserializer::new(OneField { name: Some(name), map }))?;
    Ok(json!(owner)[name].take())
}

/// A map with one key, whose value is the next one of another map.
struct OneField<'a, M> {
    name: Option<&'static str>,
    map: &'a mut M,
}

impl<'de, M: MapAccess<'de>> MapAccess<'de> for OneField<'_, M> {
    type Error = M::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, M::Error> {
        self.name.take().map(|name| seed.deserialize(name.into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, M::Error> {
        self.map.next_value_seed(seed)
    }
}

/// The names that a struct's derived `Deserialize` knows.
pub(super) fn field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    /// A deserializer that only notes which fields it is asked for.
    struct Probe<'a>(&'a mut &'static [&'static str]);

    impl<'de> Deserializer<'de> for Probe<'_> {
        type Error = de::value::Error;

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _name: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("a probe has no value"))
        }

        forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut names: &[&str] = &[];
    _ = T::deserialize(Probe(&mut names));
    names
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum OneOrMany {
        One(String),
        Many(Vec<String>),
    }
    Ok(match OneOrMany::deserialize(deserializer)? {
        OneOrMany::One(one) => vec![one],
        OneOrMany::Many(many) => many,
    })
}

impl JsonSchema for JobRequest {
    fn schema_name() -> Cow<'static, str> {
        "JobRequest".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut properties = Map::new();
        properties.insert(KIND.into(), generator.subschema_for::<JobKind>().into());
        let mut parts =
            vec![SharedFields::json_schema(generator), JobOptions::json_schema(generator)];
        parts.extend(JobKind::ALL.iter().map(|kind| kind.fields_schema(generator)));
        for mut part in parts {
            let Some(Value::Object(fields)) = part.remove("properties") else { continue };
            for (name, schema) in fields {
                properties.entry(name).or_insert(schema);
            }
        }
        for (name, schema) in &mut properties {
            note_kinds(name, schema);
        }
        json_schema!({
            "description": "A job. A field that is only for other kinds must be absent, or else null, false or empty.",
            "type": "object",
            "properties": properties,
            "required": [KIND],
            "additionalProperties": false,
        })
    }
}

/// Starts the description of a field that not every kind has with the kinds that have it.
fn note_kinds(name: &str, schema: &mut Value) {
    let kinds = JobKind::ALL.iter().filter(|kind| kind.field_names().contains(&name));
    let kinds = Vec::from_iter(kinds.map(|kind| format!("`{kind}`")));
    if !kinds.is_empty() {
        let description = schema["description"].as_str().unwrap_or_default();
        schema["description"] = format!("For {}. {description}", kinds.join(" and ")).trim().into();
    }
}
