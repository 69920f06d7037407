//! A file gets the owner, group, ACL and attributes that its place gives it.
