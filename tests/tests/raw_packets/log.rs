//! The warnings of a test, which has its process to itself.

use std::io::{Read, pipe};
use std::sync::Arc;

/// Starts listening. Each call of the result gives what was logged since the last.
pub(crate) fn warnings() -> impl FnMut() -> String + Send {
    let (mut reader, writer) = pipe().unwrap();
    rustix::io::ioctl_fionbio(&reader, true).unwrap();
    let subscriber = tracing_subscriber::fmt().with_env_filter("warn").with_ansi(false);
    subscriber.with_writer(Arc::new(writer)).init();
    move || {
        let mut text = Vec::new();
        reader.read_to_end(&mut text).expect_err("the pipe stays open");
        String::from_utf8(text).unwrap()
    }
}
