//! A user's rights, worked out against the fleet's hosts as they are now.

use std::collections::BTreeSet;

use covey_hosts::Inventory;
use covey_types::HostId;

use crate::{ANY_USER, Ability, Right};

pub struct Scope<'a> {
    rights: Vec<(&'a Right, BTreeSet<HostId>)>,
    /// The hosts on which the user has any right, or `None` for an admin.
    visible: Option<BTreeSet<HostId>>,
}

impl<'a> Scope<'a> {
    /// A right whose set can no longer be worked out gives nothing.
    pub fn new(rights: &'a [Right], inventory: &Inventory) -> Self {
        if rights.iter().any(|right| right.can.contains(&Ability::Admin)) {
            return Self { rights: Vec::new(), visible: None };
        }
        let hosts = |right: &Right| inventory.granted(right.hosts.as_ref()?).ok();
        let rights = Vec::from_iter(rights.iter().filter_map(|it| Some((it, hosts(it)?))));
        Self { visible: Some(rights.iter().flat_map(|it| &it.1).copied().collect()), rights }
    }

    /// The hosts on which the user has any right. `None` stands for all.
    pub fn visible(&self) -> Option<&BTreeSet<HostId>> {
        self.visible.as_ref()
    }

    /// The user that a job runs as if it names none. `None` is the agent's own user.
    pub fn default_user(&self, ability: Ability) -> Option<&'a str> {
        let rights = self.rights.iter().filter(|(right, _)| right.can.contains(&ability));
        rights
            .flat_map(|(right, _)| &right.run_as)
            .map(String::as_str)
            .next()
            .filter(|it| *it != ANY_USER)
    }

    /// The `hosts` on which no single right allows `ability` as `user`. Approving needs no user.
    pub fn denied_hosts(
        &self,
        ability: Ability,
        user: Option<&str>,
        hosts: &[HostId],
    ) -> Vec<HostId> {
        let allows = |host: &HostId, (right, hosts): &(&Right, BTreeSet<HostId>)| {
            right.can.contains(&ability)
                && (ability == Ability::Approve || right.allows_user(user))
                && hosts.contains(host)
        };
        let lacks = |&host: &&HostId| {
            self.visible.is_some() && !self.rights.iter().any(|it| allows(host, it))
        };
        hosts.iter().filter(lacks).copied().collect()
    }

    /// Whether a right that names hosts allows `ability` on one of `hosts`, as any user at all.
    pub fn allows_as_some_user(&self, ability: Ability, hosts: &[HostId]) -> bool {
        let mut rights = self.rights.iter().filter(|(right, _)| right.can.contains(&ability));
        rights.any(|(_, granted)| hosts.iter().any(|host| granted.contains(host)))
    }
}

#[cfg(test)]
mod tests {
    use covey_hosts::Host;

    use super::*;
    use crate::Ability::*;

    #[test]
    fn rights_do_not_combine_and_never_follow_what_a_host_claims() {
        let mut inventory = Inventory::default();
        for (id, name) in [(1, "web1"), (2, "db1"), (3, "spy")] {
            let ips = vec![[10, 0, 0, id as u8].into()];
            let facts = [("role".into(), "web".into())].into();
            inventory.insert(HostId(id), Host { name: name.into(), ips, facts, ..Host::default() });
        }
        inventory.groups.insert("net".into(), "*!10.9.0.0/16".into());
        let right = |hosts: &str, user: &str, can| Right {
            hosts: Some(hosts.into()),
            run_as: vec![user.into()],
            can: [can].into(),
        };
        let claimed = ["@role:web", "10.0.0.3", "10.0.0.0/8", "@zone:root", "@net", "@gone"];
        let mut rights = vec![right("web[1-9]", "deploy", Exec), right("db*", "*", Pull)];
        rights.extend(claimed.map(|hosts| right(hosts, "*", Exec)));

        let scope = Scope::new(&rights, &inventory);
        let all = [1, 2, 3].map(HostId);
        assert_eq!(scope.visible(), Some(&[HostId(1), HostId(2)].into()));
        assert_eq!([scope.default_user(Exec), scope.default_user(Pull)], [Some("deploy"), None]);
        assert_eq!(scope.denied_hosts(Exec, Some("deploy"), &all), all[1..]);
        assert_eq!(scope.denied_hosts(Pull, None, &all), [all[0], all[2]]);
        for (ability, user) in [(Exec, Some("root")), (Exec, None), (Push, Some("deploy"))] {
            assert_eq!(scope.denied_hosts(ability, user, &all), all);
        }
    }
}
