//! Makes the staging's folders pass on to new entries what the destination's folders would.
//!
//! The kernel gives a new entry its ACL, group and security label from the folder that it is created
//! in, and a rename changes none of them. Each staged folder therefore stands in for its counterpart.

use std::fs::File;
use std::io::{self, ErrorKind};

use covey_chunking::EntryId;

use super::plan::Plan;
use super::staging::{Staging, random_name};
use super::state::{EXISTS, MADE, OTHER_DEVICE, PASSES_RIGHTS, PLANTED};
use crate::cursor::Cursor;
use crate::os::{self, Folder, Owner, Stat, acl};

const SET_GROUP_ID: u16 = 0o2000;
const SELINUX_LABEL: &[u8] = b"security.selinux";
const NFS4_ACL: &[u8] = b"system.nfs4_acl";

/// What a folder passes on to the entries that are created in it.
#[derive(PartialEq, Eq, serde::Serialize)]
pub(super) struct Inheritance {
    pub(super) default_acl: Option<Vec<u8>>,
    label: Option<Vec<u8>>,
    /// The folder's group, if the folder is setgid.
    group: Option<u32>,
}

impl Inheritance {
    pub(super) fn of(folder: &Folder) -> io::Result<Self> {
        let stat = Stat::of(folder.file())?;
        Ok(Self {
            default_acl: os::attribute(folder, b".", acl::DEFAULT)?,
            label: os::attribute(folder, b".", SELINUX_LABEL)?,
            group: (stat.meta.mode & SET_GROUP_ID != 0).then_some(stat.gid),
        })
    }
}

/// The staging, as the tree of entries that a plan builds in it.
#[derive(Clone, Copy)]
pub(super) struct StagedTree<'a> {
    pub(super) plan: &'a Plan,
    pub(super) staging: &'a Staging,
}

impl<'a> StagedTree<'a> {
    pub(super) fn in_staging(&self) -> Option<Cursor<'a>> {
        self.staging.made().map(|root_entry| Cursor::new(root_entry, self.plan.manifest()))
    }

    /// Makes the staging, unless it is there.
    pub(super) fn ensure_staging(&self) -> io::Result<Cursor<'a>> {
        let mut staged = Cursor::new(self.staging.make()?, self.plan.manifest());
        if !self.plan.manifest().is_one_file() {
            self.make_folder(0, &mut staged)?;
        }
        Ok(staged)
    }

    /// Where an entry goes in staging. The folders on the way there are made if they never were.
    pub(super) fn ensure_parent<'b>(
        &self,
        id: EntryId,
        staged: &'b mut Cursor,
    ) -> io::Result<(&'b Folder, &'b [u8])> {
        if id > 0 {
            self.make_folder(self.plan.manifest().entry(id).parent, staged)?;
        }
        staged.locate(id)
    }

    /// A folder is made only once. If it then vanishes, so have the files that were written in it.
    pub(super) fn make_folder(&self, id: EntryId, staged: &mut Cursor) -> io::Result<()> {
        if self.plan.is(id, MADE) {
            return Ok(());
        }
        let (parent, name) = self.ensure_parent(id, staged)?;
        // No thread may create a file in a folder that another is still preparing.
        let _alone = self.staging.making_folder.lock().expect("no holder panics");
        if self.plan.is(id, MADE) {
            return Ok(());
        }
        if id == 0 {
            self.prepare_folder(0, staged.enter(0)?)?;
        } else {
            parent.create_folder(name, self.plan.wanted().mode_while_open(id))?;
            if !self.prepare_folder(id, &parent.enter(name)?)? {
                // If this fails, the user could not have created files in that folder either.
                _ = self.borrow_folder(id, (parent, name));
            }
        }
        self.plan.set(id, MADE);
        Ok(())
    }

    /// Gives an entry's empty file. For the root, that is the staging itself.
    pub(super) fn create_staged(&self, id: EntryId, staged: &mut Cursor) -> io::Result<File> {
        if id == 0 {
            return staged.open_file(0, Folder::write);
        }
        let (folder, name) = self.ensure_parent(id, staged)?;
        folder.create(name)
    }

    pub(super) fn reopen_finished(&self, id: EntryId, staged: &mut Cursor) -> io::Result<File> {
        staged.open_file(id, if id == 0 { Folder::read } else { Folder::read_own })
    }

    /// Makes a staged folder pass on what its counterpart does, and returns whether that fully
    /// succeeded. As in rsync, the mode that the push gives decides: a folder that arrives without
    /// its setgid bit passes on no group.
    pub(super) fn prepare_folder(&self, id: EntryId, folder: &Folder) -> io::Result<bool> {
        let mut dest = self.plan.at_dest();
        // A merge copies to another file system, and the copies inherit there.
        let unfit = if self.plan.write_options.atomic { PLANTED } else { PLANTED | OTHER_DEVICE };
        let is_model = self.plan.is(id, EXISTS) && !self.plan.is(id, unfit);
        let model = match is_model.then(|| dest.enter(id)).transpose() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            model => model?,
        };
        let mut mode = self.plan.wanted().mode_while_open(id);
        let mut now = Stat::of(folder.file())?;
        let mut is_faithful = true;
        if let Some(model) = model {
            let stat = Stat::of(model.file())?;
            let wanted = Inheritance::of(model)?;
            if self.plan.wanted().keeps_mode(id) {
                mode = stat.meta.mode;
            }
            os::set_attribute(folder.file(), acl::DEFAULT, wanted.default_acl.as_deref())?;
            if wanted.label.is_some() && wanted.label != os::attribute(folder, b".", SELINUX_LABEL)?
            {
                let label = wanted.label.as_deref();
                is_faithful &= os::set_attribute(folder.file(), SELINUX_LABEL, label).is_ok();
            }
            if now.gid != stat.gid {
                let group = Owner { uid: None, gid: Some(stat.gid) };
                is_faithful &= folder.set_owner(b".", group).is_ok() || mode & SET_GROUP_ID == 0;
            }
            is_faithful &= os::attribute(model, b".", NFS4_ACL).is_ok_and(|it| it.is_none());
            let passes_group = mode & SET_GROUP_ID != 0 || stat.gid != self.plan.user.gid;
            if wanted.default_acl.is_some() || passes_group || now.gid != self.plan.user.gid {
                self.plan.set(id, PASSES_RIGHTS);
            }
        } else {
            // The staging may itself lie in the planted folder, and have inherited the planter's ACL.
            if self.plan.is(id, PLANTED) || (id == 0 && self.plan.is_in_planted_folder()?) {
                os::set_attribute(folder.file(), acl::DEFAULT, None)?;
            }
            // A new folder's contents seldom replace anything, so assume that it passes rights on,
            // and do not look.
            self.plan.set(id, PASSES_RIGHTS);
        }
        if id == 0 {
            // The root keeps the whole staging private.
            mode = 0o700 | (mode & SET_GROUP_ID);
        }
        if now.meta.mode != mode {
            folder.set_own_mode(mode)?;
            // The kernel drops the setgid bit for a user who is not in the folder's group.
            if mode & SET_GROUP_ID != 0 {
                now = Stat::of(folder.file())?;
                is_faithful &= now.meta.mode & SET_GROUP_ID != 0;
            }
        }
        Ok(is_faithful || model.is_none())
    }

    /// Replaces an empty staged folder with one that is created inside its counterpart, and so has
    /// inherited what this user cannot set: a group that the user is not in, or an NFSv4 ACL.
    fn borrow_folder(&self, id: EntryId, to: (&Folder, &[u8])) -> io::Result<()> {
        let mut dest = self.plan.at_dest();
        let model = dest.enter(id)?;
        let name = random_name();
        let before = Stat::of(model.file())?;
        let mode = self.plan.wanted().mode_while_open(id);
        model.create_folder(&name, mode)?;
        let moved = model.rename(&name, to).inspect_err(|_| _ = model.remove_folder(&name));
        _ = model.set_modified(b".", before.meta);
        moved?;
        if mode & SET_GROUP_ID == 0 {
            to.0.enter(to.1)?.set_own_mode(mode)?;
        }
        Ok(())
    }
}
