//! A map from hosts' numbers, for what the master looks up at each message.

use crate::HostId;

const PAGE_HOSTS: usize = 64;

/// The master gives out numbers in a row, but for a gap of a million after a restore, which costs 125 kB here. So a number can index a table. That costs one miss of the cache, where a hash
/// map costs two, and keeps the hosts in order. A page goes with its last host.
pub struct HostMap<T> {
    pages: Vec<Option<Box<[Option<T>; PAGE_HOSTS]>>>,
    len: usize,
}

impl<T> Default for HostMap<T> {
    fn default() -> Self {
        Self { pages: Vec::new(), len: 0 }
    }
}

impl<T> HostMap<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, host: HostId) -> bool {
        self.get(host).is_some()
    }

    pub fn get(&self, host: HostId) -> Option<&T> {
        let (page, slot) = place_of(host);
        self.pages.get(page)?.as_ref()?[slot].as_ref()
    }

    pub fn get_mut(&mut self, host: HostId) -> Option<&mut T> {
        let (page, slot) = place_of(host);
        self.pages.get_mut(page)?.as_mut()?[slot].as_mut()
    }

    /// The table grows with the highest number, so `host` must be one that the master has given out.
    pub fn insert(&mut self, host: HostId, value: T) {
        let (page, slot) = place_of(host);
        if self.pages.len() <= page {
            self.pages.resize_with(page + 1, || None);
        }
        let page = self.pages[page].get_or_insert_with(|| Box::new([const { None }; PAGE_HOSTS]));
        self.len += usize::from(page[slot].replace(value).is_none());
    }

    pub fn remove(&mut self, host: HostId) -> Option<T> {
        let (page, slot) = place_of(host);
        let page = self.pages.get_mut(page)?;
        let value = page.as_mut()?[slot].take()?;
        page.take_if(|slots| slots.iter().all(Option::is_none));
        self.len -= 1;
        Some(value)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (HostId, &T)> {
        self.iter_from(HostId(0))
    }

    /// The hosts whose numbers are at least `first`, in order.
    pub fn iter_from(&self, first: HostId) -> impl DoubleEndedIterator<Item = (HostId, &T)> {
        let pages = self.pages.iter().enumerate().skip(place_of(first).0);
        let slots = pages.flat_map(|(page, slots)| {
            let slots = slots.as_ref().map_or(&[][..], |slots| &slots[..]);
            slots.iter().enumerate().map(move |(slot, value)| (page * PAGE_HOSTS + slot, value))
        });
        slots
            .filter_map(|(number, value)| Some((HostId(number as u32), value.as_ref()?)))
            .filter(move |&(host, _)| host >= first)
    }
}

fn place_of(HostId(number): HostId) -> (usize, usize) {
    (number as usize / PAGE_HOSTS, number as usize % PAGE_HOSTS)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_does_what_an_ordered_map_does_and_frees_empty_pages() {
        let mut map = HostMap::default();
        let mut model = BTreeMap::new();
        for step in 0..3000u32 {
            let host = HostId(step * 37 % 211 + step % 2 * 10_000);
            if step % 3 == 0 {
                assert_eq!(map.remove(host), model.remove(&host));
            } else {
                map.insert(host, step);
                model.insert(host, step);
            }
            assert_eq!((map.len(), map.get(host)), (model.len(), model.get(&host)));
            if step % 100 == 0 {
                assert!(map.iter_from(host).eq(model.range(host..).map(|(&id, it)| (id, it))));
                assert_eq!(map.iter().next_back().map(|it| it.1), model.values().next_back());
            }
        }
        assert_eq!(map.get(HostId(u32::MAX)), None);
        model.keys().for_each(|&host| _ = map.remove(host));
        assert!(map.is_empty() && map.pages.iter().all(Option::is_none));
    }
}
