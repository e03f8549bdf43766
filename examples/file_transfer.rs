//! Copies a file by remote reads, with a progress bar and a checksum.
//!
//!     cargo run --release --example file_transfer serve auto://0.0.0.0:7471 FILE
//!     cargo run --release --example file_transfer fetch auto://HOST:7471 COPY
//!
//! The server exposes a few parts of the file at a time, so a file of any size fits in the locked
//! memory of an ordinary user. It serves one client, whoever that is, and exits.
//!
//! Messages carry the file's length, a descriptor for each part, and the SHA-256. The client
//! answers each part with an empty message once it has read it.

use std::collections::VecDeque;
use std::error::Error;

use futures::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use verbstream::remote::{Access, Descriptor, Region};
use verbstream::{Connection, Listener, Message, RecvQueue};

const PART_LEN: usize = 1 << 20;
const PARTS_EXPOSED: usize = 3;
const READ_LEN: usize = 64 << 10;
const READS_IN_FLIGHT: usize = 16;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match args.as_slice() {
        [role, addr, path] if role == "serve" => serve(addr, path).await,
        [role, addr, path] if role == "fetch" => fetch(addr, path).await,
        _ => Err("usage: file_transfer serve|fetch ADDRESS FILE".into()),
    };
    outcome.inspect_err(|error| eprintln!("file_transfer: {error}")).map_or(1, |()| 0).into()
}

async fn serve(addr: &str, path: &str) -> Result {
    let mut file =
        File::open(path).await.map_err(|error| format!("cannot open {path}: {error}"))?;
    let len = file.metadata().await?.len();
    let listener = Listener::bind(addr).await?;
    println!("listening on {}", listener.local_addr());
    let (mut rx, tx) = listener.accept().await?.into_split();
    let memory = tx.remote_memory()?;

    tx.send(&len.to_le_bytes()).await?;
    let (mut exposed, mut checksum) = (VecDeque::new(), Sha256::new());
    for start in (0..len).step_by(PART_LEN) {
        if exposed.len() == PARTS_EXPOSED {
            next(&mut rx).await?;
            // Dropping a part revokes it.
            exposed.pop_front();
        }
        let mut part = Region::new((len - start).min(PART_LEN as u64) as usize)?;
        file.read_exact(&mut part).await?;
        checksum.update(&*part);
        let part = memory.expose(part, Access::READ).await?;
        tx.send(&part.descriptor().to_bytes()).await?;
        exposed.push_back(part);
    }
    tx.send(&checksum.finalize()).await?;
    // The last parts stay exposed until the client has ended.
    while rx.recv().await?.is_some() {}
    Ok(tx.shutdown().await?)
}

async fn fetch(addr: &str, path: &str) -> Result {
    let (mut rx, tx) = Connection::connect(addr).await?.into_split();
    let memory = tx.remote_memory()?;
    let pool = memory.pool(READS_IN_FLIGHT, READ_LEN).await?;
    let len = u64::from_le_bytes(next(&mut rx).await?[..].try_into()?);
    let mut file =
        File::create(path).await.map_err(|error| format!("cannot create {path}: {error}"))?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let progress = ProgressBar::new(len).with_style(style);

    let mut checksum = Sha256::new();
    while progress.position() < len {
        let part = Descriptor::from_bytes(&next(&mut rx).await?)?;
        let read = async |offset: u64| {
            let mut buffer = pool.acquire().await;
            buffer.set_len((part.len() - offset).min(READ_LEN as u64) as usize)?;
            memory.read(part, offset, buffer).await
        };
        let offsets = stream::iter((0..part.len()).step_by(READ_LEN));
        let mut reads = offsets.map(&read).buffered(READS_IN_FLIGHT);
        while let Some(buffer) = reads.next().await.transpose()? {
            checksum.update(&buffer);
            file.write_all(&buffer).await?;
            progress.inc(buffer.len() as u64);
        }
        tx.send(b"").await?;
    }
    file.flush().await?;
    progress.finish();

    let checksum = checksum.finalize();
    if *next(&mut rx).await? != *checksum {
        return Err(format!("{path} does not have the server's checksum; fetch it again").into());
    }
    tx.shutdown().await?;
    while rx.recv().await?.is_some() {}
    let hex: String = checksum.iter().map(|byte| format!("{byte:02x}")).collect();
    println!("{len} bytes, SHA-256 {hex}");
    Ok(())
}

async fn next(rx: &mut RecvQueue) -> Result<Message> {
    Ok(rx.recv().await?.ok_or("the peer ended before the file did")?)
}
