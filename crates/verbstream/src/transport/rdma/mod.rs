//! The transports over verbs.

pub(crate) mod ud;
