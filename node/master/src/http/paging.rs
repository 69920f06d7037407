//! Pages of the lists that are held whole.

use axum::Json;
use covey_api::Page;
use schemars::JsonSchema;
use serde::Deserialize;

const MAX_PAGE: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Paging {
    /// Only the items with this text in their name.
    search: Option<String>,
    /// The `next` of the page before.
    after: Option<String>,
    /// At most 1,000, which is the default.
    limit: Option<usize>,
}

impl Paging {
    /// Sorts the items by their names, which must all differ, and returns the page that was asked for.
    pub(crate) fn page<T>(self, items: Vec<T>, name_of: impl Fn(&T) -> String) -> Json<Page<T>> {
        let mut named = Vec::from_iter(items.into_iter().map(|it| (name_of(&it), it)));
        named.retain(|(name, _)| {
            Some(name) > self.after.as_ref()
                && self.search.as_ref().is_none_or(|it| name.contains(it))
        });
        named.sort_by(|one, other| one.0.cmp(&other.0));
        let limit = self.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
        let next = (named.len() > limit).then(|| named[limit - 1].0.clone());
        Json(Page { items: named.into_iter().take(limit).map(|(_, it)| it).collect(), next })
    }
}
