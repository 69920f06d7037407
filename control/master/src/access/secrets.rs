//! The secrets that users keep with the master. A value is decrypted only on its way to a host.

use std::collections::BTreeMap;

use covey_spec::{JobSecrets, SecretString};
use covey_types::CipherKey;

use crate::context::Context;
use crate::error::ApiError;
use crate::store::{ReadTables, SECRETS, SECRETS_KEY, SecretRecord, Store, StoreError};

const MAX_SECRETS_EACH: usize = 1000;

pub(crate) type Values = BTreeMap<String, SecretString>;

pub(crate) struct Secrets {
    key: Option<CipherKey>,
    by_owner: BTreeMap<String, BTreeMap<String, SecretRecord>>,
}

impl Secrets {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let mut secrets = Self { key: store.get(SECRETS_KEY, ())?, by_owner: BTreeMap::new() };
        for record in store.all(SECRETS) {
            secrets.insert(record?);
        }
        Ok(secrets)
    }

    pub(crate) fn of(&self, owner: &str) -> impl Iterator<Item = &SecretRecord> {
        self.by_owner.get(owner).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn find(&self, owner: &str, name: &str) -> Result<&SecretRecord, ApiError> {
        self.by_owner.get(owner).and_then(|own| own.get(name)).ok_or_else(|| {
            ApiError::not_found(format!(
                "{owner} has no secret named {name}; see `covey secret list`"
            ))
        })
    }

    /// Leaves out any that the owner does not have.
    pub(crate) fn values<'a>(
        &self,
        owner: &str,
        names: impl IntoIterator<Item = &'a String>,
    ) -> Values {
        let value = |name: &String| decrypt(self.key?, self.find(owner, name).ok()?);
        names.into_iter().filter_map(value).collect()
    }

    /// Checks that the owner has them all, and that they fit one message.
    pub(crate) fn check<'a>(
        &self,
        owner: &str,
        names: impl IntoIterator<Item = &'a String> + Clone,
    ) -> Result<(), ApiError> {
        for name in names.clone() {
            self.find(owner, name).map_err(|error| ApiError::invalid(error.message()))?;
        }
        check_values(self.values(owner, names))
    }

    /// Returns whether the value is new.
    pub(crate) fn set(
        &mut self,
        cx: &mut Context,
        owner: &str,
        name: &String,
        value: SecretString,
    ) -> Result<bool, ApiError> {
        check_values([(name.clone(), value.clone())].into())?;
        let last_version = self.find(owner, name).map_or(0, |it| it.version);
        if last_version == 0 && self.of(owner).count() >= MAX_SECRETS_EACH {
            return Err(ApiError::over_quota(format!(
                "a user can have {MAX_SECRETS_EACH} secrets"
            )));
        }
        if self.values(owner, [name]).get(name) == Some(&value) {
            return Ok(false);
        }
        let key = self.key.get_or_insert_with(|| {
            let key = cx.random_key();
            cx.stage(SECRETS_KEY.put((), &key));
            key
        });
        let (row, mut bytes) = (SecretRecord::key_of(owner, name), value.0.into_bytes());
        let record = SecretRecord {
            owner: owner.into(),
            name: name.clone(),
            version: last_version + 1,
            updated_at: cx.now.wall,
            tag: key.encrypt(row.as_bytes(), &mut bytes),
            encrypted: bytes.into(),
        };
        cx.stage(SECRETS.put(row, &record));
        self.insert(record);
        Ok(true)
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, owner: &str, name: &str) {
        self.by_owner.get_mut(owner).map(|own| own.remove(name));
        cx.stage(SECRETS.delete(SecretRecord::key_of(owner, name)));
    }

    fn insert(&mut self, record: SecretRecord) {
        self.by_owner.entry(record.owner.clone()).or_default().insert(record.name.clone(), record);
    }
}

/// Like [`Secrets::values`], from what has been committed. It gives none if they have outgrown one message.
pub(crate) fn committed_values<'a>(
    store: &dyn Store,
    owner: &str,
    names: impl IntoIterator<Item = &'a String>,
) -> Values {
    let value = |name: &String| {
        decrypt(
            store.get(SECRETS_KEY, ()).ok()??,
            &store.get(SECRETS, SecretRecord::key_of(owner, name)).ok()??,
        )
    };
    let values = Values::from_iter(names.into_iter().filter_map(value));
    check_values(values.clone()).map(|()| values).unwrap_or_default()
}

pub(crate) fn check_values(secrets: Values) -> Result<(), ApiError> {
    JobSecrets { password: None, secrets }.check().map_err(ApiError::invalid)
}

fn decrypt(key: CipherKey, record: &SecretRecord) -> Option<(String, SecretString)> {
    let (row, mut bytes) =
        (SecretRecord::key_of(&record.owner, &record.name), record.encrypted.to_vec());
    key.decrypt(row.as_bytes(), &mut bytes, &record.tag).then_some(())?;
    Some((record.name.clone(), SecretString(String::from_utf8(bytes).ok()?)))
}
