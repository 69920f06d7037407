//! The master keeps serving through bad disks, bad clocks and requests that are too large.
