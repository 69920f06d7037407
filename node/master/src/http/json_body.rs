//! A request's JSON, read as its schema has it. serde alone would take a list for an object, and refuse `5.0` for 5.

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Error as _, IntoDeserializer, Unexpected, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Value};

/// Above this size, a float may not be the whole number that was written.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

pub(crate) struct JsonBody<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let Json(value) =
            Json::from_request(request, state).await.map_err(IntoResponse::into_response)?;
        read(value).map(Self).map_err(|why| (StatusCode::UNPROCESSABLE_ENTITY, why).into_response())
    }
}

/// Deserializes a body. An error starts with the field's path.
fn read<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(Exact(value)).map_err(|error| error.to_string())
}

/// Deserializes a value by the rules of JSON Schema.
struct Exact(Value);

impl IntoDeserializer<'_, Error> for Exact {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Exact {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => {
                SeqDeserializer::new(items.into_iter().map(Exact)).deserialize_any(visitor)
            }
            Value::Object(fields) => {
                MapDeserializer::new(fields.into_iter().map(|(name, it)| (name, Exact(it))))
                    .deserialize_any(visitor)
            }
            other => match other.as_f64().filter(|it| it.fract() == 0.0 && it.abs() <= MAX_EXACT) {
                Some(whole) if other.is_f64() => Value::from(whole as i64).deserialize_any(visitor),
                _ => other.deserialize_any(visitor),
            },
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(_) => Err(Error::invalid_type(Unexpected::Seq, &"an object")),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use covey_spec::JobRequest;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_whole_float_is_an_integer_and_a_list_is_no_object() {
        let read = |fields: Value| {
            read::<JobRequest>(fields).map(|it| (it.options.fanout, it.options.wait_seconds))
        };
        assert_eq!(
            read(json!({"kind": "ping", "fanout": 5.0, "wait_seconds": 2.0})),
            Ok((Some(5), Some(2.0)))
        );
        assert!(read(json!({"kind": "ping", "fanout": 5.5})).unwrap_err().starts_with("fanout: "));
        assert!(read(json!({"kind": "push", "filter": []})).unwrap_err().starts_with("filter: "));
    }
}
