//! Checking an error's kind and text.

use verbstream::{Error, ErrorKind};

/// Asserts the kind, and that the text reads "cause; remedy" and has each of `mentions`.
#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, mentions: &[&str]) {
    let text = error.to_string();
    assert_eq!(error.kind(), kind, "{text}");
    assert!(text.contains("; "), "no remedy follows the cause: {text}");
    for mention in mentions {
        assert!(text.contains(mention), "`{mention}` is missing from: {text}");
    }
}
