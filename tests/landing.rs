//! What a transfer commits is what it verified, whatever else happens at the destination.
