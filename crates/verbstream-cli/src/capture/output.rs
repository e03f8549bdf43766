//! A capture file that ends with a whole packet, whatever happens to the disk.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use verbstream::Addr;

use crate::exit::Usage;
use crate::stdio::{self, Blocking, is_stdout};

/// Bytes gathered for one write. A guess.
const BUFFER: usize = 256 << 10;

/// Each write to it must be one whole block.
#[derive(Debug)]
pub(super) struct Output {
    file: File,
    pending: Vec<u8>,
    /// Where each pending block ends.
    ends: Vec<usize>,
}

impl Output {
    /// `-` is the standard output. A file that one of `inputs` reads is refused.
    pub(super) fn create(path: &Path, inputs: &[Addr]) -> Result<Self> {
        let file = if is_stdout(path) {
            stdio::duplicate(io::stdout())?
        } else {
            let identity = |path: &Path| {
                path.metadata()
                    .ok()
                    .filter(|file| file.is_file())
                    .map(|file| (file.dev(), file.ino()))
            };
            for input in inputs.iter().map(Addr::to_string) {
                let read = input
                    .strip_prefix("pcap://")
                    .map(|path| if path == "-" { "/dev/stdin" } else { path });
                let is_same = read
                    .and_then(|read| identity(read.as_ref()))
                    .is_some_and(|read| Some(read) == identity(path));
                ensure!(
                    !is_same,
                    Usage(format!(
                        "writing {} would destroy {input}; choose another file",
                        path.display()
                    ))
                );
            }
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?
        };
        Ok(Self { file, pending: Vec::with_capacity(2 * BUFFER), ends: Vec::new() })
    }

    fn write_pending(&mut self) -> io::Result<()> {
        let mut done = 0;
        while done < self.pending.len() {
            let error = match Blocking(&self.file).write(&self.pending[done..]) {
                Ok(len @ 1..) => {
                    done += len;
                    continue;
                }
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Err(error) => error,
            };
            if error.kind() != io::ErrorKind::Interrupted {
                let whole = self.ends.iter().rfind(|&&end| end <= done).map_or(0, |&end| end);
                // From our own position, since the standard output may follow other data in its
                // file. A pipe has none and cannot be cut, but its reader is gone anyway.
                if let (Ok(end), part @ 1..) = (self.file.stream_position(), done - whole) {
                    let _ = self.file.set_len(end.saturating_sub(part as u64));
                }
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Write for Output {
    fn write(&mut self, block: &[u8]) -> io::Result<usize> {
        self.pending.extend_from_slice(block);
        self.ends.push(self.pending.len());
        if self.pending.len() >= BUFFER {
            self.flush()?;
        }
        Ok(block.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let outcome = self.write_pending();
        self.pending.clear();
        self.ends.clear();
        outcome
    }
}
