//! The versions and tags of artifacts, and who may read or change them.

use std::collections::{BTreeMap, BTreeSet};

use covey_access::Ability;
use covey_spec::{ArtifactId, ArtifactReference};
use covey_wire::ImageFile;

use crate::api::AuditAction;
use crate::context::{Context, Event};
use crate::error::ApiError;
use crate::store::{
    ARTIFACT_NAMES, ARTIFACTS, ArtifactName, ArtifactRecord, ReadTables, Store, StoreError,
    UserRecord,
};

/// A name's record is written whole at each move of a tag.
const MAX_TAGS: usize = 1000;

#[derive(Default)]
pub(crate) struct Catalog {
    names: BTreeMap<String, ArtifactName>,
    records: BTreeMap<ArtifactId, ArtifactRecord>,
    /// By name, and then by version.
    stored: BTreeMap<String, BTreeMap<String, ArtifactId>>,
    /// The records that wait for their copies. They are not stored, so a new leader's puts begin again.
    pending: BTreeSet<ArtifactId>,
}

impl Catalog {
    pub(super) fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let mut catalog = Self::default();
        for name in store.all(ARTIFACT_NAMES) {
            let name = name?;
            catalog.names.insert(name.name.clone(), name);
        }
        for record in store.all(ARTIFACTS) {
            let record = record?;
            catalog
                .stored
                .entry(record.name.clone())
                .or_default()
                .insert(record.version.clone(), record.id());
            catalog.records.insert(record.id(), record);
        }
        Ok(catalog)
    }

    pub(crate) fn get(&self, id: ArtifactId) -> Option<&ArtifactRecord> {
        self.records.get(&id)
    }

    pub(crate) fn is_pending(&self, id: ArtifactId) -> bool {
        self.pending.contains(&id)
    }

    pub(crate) fn name(&self, name: &str) -> Option<&ArtifactName> {
        self.names.get(name)
    }

    /// Uploads and pending versions too.
    pub(super) fn records(&self) -> impl Iterator<Item = &ArtifactRecord> {
        self.records.values()
    }

    /// Every stored version of every name.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &ArtifactRecord> {
        self.names.keys().flat_map(|name| self.versions_of(name))
    }

    pub(crate) fn versions_of(
        &self,
        name: &str,
    ) -> impl Iterator<Item = &ArtifactRecord> + use<'_> {
        self.stored.get(name).into_iter().flat_map(BTreeMap::values).filter_map(|&id| self.get(id))
    }

    /// `label` is a version or a tag.
    pub(crate) fn resolve(&self, name: &str, label: &str) -> Option<&ArtifactRecord> {
        let version =
            self.name(name).and_then(|it| it.tags.get(label)).map_or(label, String::as_str);
        self.get(*self.stored.get(name)?.get(version)?)
    }

    /// `reference` is `NAME:VERSION`.
    pub(crate) fn by_reference(&self, reference: &str) -> Option<&ArtifactRecord> {
        let (name, version) = reference.split_once(':')?;
        self.get(*self.stored.get(name)?.get(version)?)
    }

    pub(crate) fn may_read(&self, user: &UserRecord, name: &str) -> bool {
        self.name(name).is_some_and(|it| {
            it.owner == user.name || it.users.contains(&user.name) || user.can(Ability::Admin)
        })
    }

    /// To a user who may not read it, a name does not exist.
    pub(crate) fn find_name(
        &self,
        user: &UserRecord,
        name: &str,
    ) -> Result<&ArtifactName, ApiError> {
        let missing = ApiError::not_found(format!(
            "there is no artifact named {name} that {} may read",
            user.name
        ));
        match self.name(name) {
            Some(found) if self.may_read(user, name) => Ok(found),
            Some(_) => Err(missing.masking("it is not shared with this user")),
            None => Err(missing),
        }
    }

    /// `reference` is `NAME:VERSION` or `NAME:TAG`.
    pub(crate) fn find(
        &self,
        user: &UserRecord,
        reference: &str,
    ) -> Result<&ArtifactRecord, ApiError> {
        let (name, label) = ArtifactReference::split(reference).map_err(ApiError::invalid)?;
        self.find_name(user, &name)?;
        self.resolve(&name, &label).ok_or_else(|| {
            ApiError::not_found(format!(
                "{name} has no version or tag {label}; see `covey artifact list {name}`"
            ))
        })
    }

    /// Fails unless the user may change this name, or be its first publisher.
    pub(crate) fn check_may_change(&self, user: &UserRecord, name: &str) -> Result<(), ApiError> {
        if !user.can(Ability::Publish) {
            return Err(ApiError::forbidden(format!("{} lacks the right `publish`", user.name)));
        }
        match self.name(name) {
            Some(found) if found.owner != user.name && !user.can(Ability::Admin) => {
                Err(ApiError::forbidden(format!(
                    "the name {name} belongs to {}, who published it first",
                    found.owner
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns the name and the version.
    pub(crate) fn check_may_put(
        &self,
        user: &UserRecord,
        reference: &str,
    ) -> Result<(String, String), ApiError> {
        let (name, version) = ArtifactReference::split(reference).map_err(ApiError::invalid)?;
        self.check_may_change(user, &name)?;
        if self.name(&name).is_some_and(|it| it.tags.contains_key(&version)) {
            return Err(ApiError::conflict(format!(
                "{name}:{version} is a tag; put a version, and move the tag to it"
            )));
        }
        Ok((name, version))
    }

    /// Returns the stored version that a new one repeats. Fails if that has other content.
    pub(super) fn same_as(
        &self,
        new: &ArtifactRecord,
    ) -> Result<Option<&ArtifactRecord>, ApiError> {
        let Some(old) = self.resolve(&new.name, &new.version).filter(|_| !new.is_upload()) else {
            return Ok(None);
        };
        let difference = match old.sealed.file_mode {
            _ if old.sealed.blake3 != new.sealed.blake3 => "other content".into(),
            Some(mode) if new.sealed.file_mode != Some(mode) => format!("the mode {mode:o}"),
            _ => return Ok(Some(old)),
        };
        Err(ApiError::conflict(format!(
            "{}:{} already exists with {difference}, and a version never changes; put this under a new version",
            new.name, new.version
        )))
    }

    pub(super) fn add_pending(&mut self, record: ArtifactRecord) -> ArtifactId {
        let id = record.id();
        self.pending.insert(id);
        self.records.insert(id, record);
        id
    }

    /// Stores a pending record, and returns the artifact that has had its version, which the caller must remove.
    pub(super) fn commit(
        &mut self,
        cx: &mut Context,
        id: ArtifactId,
        user: &str,
    ) -> Result<Option<ArtifactId>, ApiError> {
        let record = self
            .records
            .get(&id)
            .ok_or_else(|| ApiError::conflict("the artifact was removed meanwhile"))?;
        self.same_as(record)?;
        if !self.pending.remove(&id) {
            return Ok(None);
        }
        cx.stage(ARTIFACTS.put(id, record));
        let (name, version) = (record.name.clone(), record.version.clone());
        if !record.is_upload() && !self.names.contains_key(&name) {
            let (tags, users) = Default::default();
            self.save_name(
                cx,
                ArtifactName { name: name.clone(), owner: user.into(), tags, users, hosts: None },
            );
        }
        let replaced = self.stored.entry(name.clone()).or_default().insert(version, id);
        cx.emit(Event::ArtifactMoved(name));
        Ok(replaced)
    }

    pub(super) fn update(
        &mut self,
        cx: &mut Context,
        id: ArtifactId,
        change: impl FnOnce(&mut ArtifactRecord),
    ) {
        let Some(record) = self.records.get_mut(&id) else { return };
        let before = (record.copies, record.keepers.clone());
        change(record);
        if !self.pending.contains(&id) && (before.0 != record.copies || before.1 != record.keepers)
        {
            cx.stage(ARTIFACTS.put(id, record));
        }
    }

    pub(super) fn remove(&mut self, cx: &mut Context, id: ArtifactId) -> Option<ArtifactRecord> {
        let record = self.records.remove(&id)?;
        if !self.pending.remove(&id) {
            cx.stage(ARTIFACTS.delete(id));
        }
        if let Some(versions) =
            self.stored.get_mut(&record.name).filter(|it| it.get(&record.version) == Some(&id))
        {
            versions.remove(&record.version);
        }
        Some(record)
    }

    /// Returns the version that the tag now names.
    pub(crate) fn tag(
        &mut self,
        cx: &mut Context,
        user: &UserRecord,
        reference: &str,
        tag: &str,
        from: Option<&str>,
    ) -> Result<ArtifactId, ApiError> {
        ArtifactReference::check_label(tag).map_err(ApiError::invalid)?;
        let record = self.find(user, reference)?;
        let (id, version) = (record.id(), record.version.clone());
        self.check_may_change(user, &record.name)?;
        let mut name = self.find_name(user, &record.name)?.clone();
        if self.stored.get(&name.name).is_some_and(|it| it.contains_key(tag)) {
            return Err(ApiError::conflict(format!(
                "{}:{tag} is a version, and so cannot be a tag",
                name.name
            )));
        }
        // A file and a folder land differently at one destination, so a sync could not replace one with the other.
        if self.resolve(&name.name, tag).is_some_and(|old| old.is_folder() != record.is_folder()) {
            return Err(ApiError::conflict(format!(
                "a tag cannot move between a file and a folder; use another tag, or first run `covey artifact remove {}:{tag}`",
                name.name
            )));
        }
        let before = name.tags.insert(tag.into(), version.clone());
        // A repeat finds the tag where it has put it.
        if let Some(from) =
            from.filter(|&it| before.as_ref().is_none_or(|was| was != it && *was != version))
        {
            let named = before.map_or("no version".into(), |it| format!("version {it}"));
            return Err(ApiError::conflict(format!(
                "{}:{tag} names {named} and not {from}, so it has not been moved",
                name.name
            )));
        }
        if name.tags.len() > MAX_TAGS {
            return Err(ApiError::conflict(format!(
                "a name can have {MAX_TAGS} tags; remove some"
            )));
        }
        let from = before.map(|it| format!(", which was on {it}")).unwrap_or_default();
        cx.audit(
            &user.name,
            AuditAction::Change,
            None,
            &format!("gave {}:{version} the tag {tag}{from}", name.name),
        );
        cx.emit(Event::ArtifactMoved(name.name.clone()));
        self.save_name(cx, name);
        Ok(id)
    }

    pub(crate) fn save_name(&mut self, cx: &mut Context, name: ArtifactName) {
        cx.stage(ARTIFACT_NAMES.put(name.key(), &name));
        self.names.insert(name.name.clone(), name);
    }

    /// The name must have no versions left.
    pub(crate) fn remove_name(&mut self, cx: &mut Context, name: &str) {
        self.stored.remove(name);
        cx.stage_all(self.names.remove(name).map(|it| ARTIFACT_NAMES.delete(it.key())));
    }

    /// The tags and the newest versions that are images, as many as fit one message.
    pub(super) fn image_labels(&self, name: &str) -> Vec<String> {
        let mut versions = Vec::from_iter(self.versions_of(name));
        versions.sort_by_key(|it| std::cmp::Reverse(it.id()));
        let labels = self
            .name(name)
            .into_iter()
            .flat_map(|it| it.tags.keys())
            .chain(versions.into_iter().map(|it| &it.version));
        let is_image =
            |label: &&String| self.resolve(name, label).is_some_and(|it| it.sealed.image.is_some());
        BTreeSet::from_iter(labels.filter(is_image).take(MAX_TAGS).cloned()).into_iter().collect()
    }

    /// `reference` is a digest, a version or a tag. Of the versions that have a digest, one that `is_held` is preferred, and then the newest.
    pub(super) fn find_image(
        &self,
        name: &str,
        reference: &str,
        is_held: impl Fn(ArtifactId) -> bool,
    ) -> Option<(&ArtifactRecord, ImageFile)> {
        self.name(name)?;
        let (record, digest) = match self.resolve(name, reference) {
            Some(record) => (record, &*record.sealed.image.as_ref()?.digest),
            None => {
                let has_it = |it: &&ArtifactRecord| {
                    it.sealed
                        .image
                        .as_ref()
                        .is_some_and(|image| image.blobs.contains_key(reference))
                };
                (
                    self.versions_of(name)
                        .filter(has_it)
                        .max_by_key(|it| (is_held(it.id()), it.id()))?,
                    reference,
                )
            }
        };
        let blob = record.sealed.image.as_ref()?.blobs.get(digest)?;
        let content = record.sealed.content.clone();
        Some((
            record,
            ImageFile {
                content,
                digest: digest.into(),
                size_bytes: blob.size_bytes,
                media_type: blob.media_type.clone(),
            },
        ))
    }
}
