//! The error for a setting that is out of range.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use crate::error::{Error, ErrorKind, Result};

pub(super) fn check<T: PartialOrd + Debug>(
    setting: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let text =
        format!("`{setting}` is {value:?}; set it from {:?} to {:?}", range.start(), range.end());
    Err(Error::new(ErrorKind::InvalidInput, text))
}
