//! A command gets what the host gives a login.
