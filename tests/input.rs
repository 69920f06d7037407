//! A command gets all of its input, or does not see that input end.
