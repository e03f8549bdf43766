//! A process for a test to kill: `shm-peer ADDRESS ROLE`. It prints one line once it is in its role,
//! and exits when its standard input closes.
//!
//! - `listen` holds the name.
//! - `hold` sends 0 to 9, fills a permit, and sends 10 to 19 behind it.
//! - `flood SEED FILE` sends numbered messages by random calls, and keeps their count in `FILE`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::{env, future, io, process, thread};

use fastrand::Rng;
use verbstream::{Listener, Result, SendQueue};
use verbstream_tests::{End, narrow, numbered, patterned, queue};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    thread::spawn(|| {
        let _ = io::read_to_string(io::stdin());
        process::exit(1)
    });
    let args = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(args.iter().map(String::as_str))[..] {
        [addr, "listen"] => {
            let _listener = Listener::bind(addr).await?;
            println!("ok");
            future::pending().await
        }
        [addr, "hold"] => {
            let end = End::from(narrow().connect(addr).await?);
            queue(&end.tx, 0..10).await;
            let mut permit = end.tx.reserve(1000).await?;
            permit.fill(0xff);
            queue(&end.tx, 10..20).await;
            println!("ok");
            future::pending().await
        }
        [addr, "flood", seed, file] => {
            let end = End::from(narrow().connect(addr).await?);
            let (rng, file) = (Rng::with_seed(seed.parse()?), File::create(file)?);
            println!("ok");
            flood(&end.tx, rng, &file).await
        }
        _ => Err(format!("unknown arguments {args:?}").into()),
    }
}

async fn flood(
    tx: &SendQueue,
    mut rng: Rng,
    file: &File,
) -> Result<(), Box<dyn std::error::Error>> {
    let mut next = 0;
    loop {
        file.write_all_at(&numbered(next), 0)?;
        next += send_some(tx, &mut rng, next).await?;
    }
}

async fn send_some(tx: &SendQueue, rng: &mut Rng, n: u64) -> Result<u64> {
    match rng.u8(..8) {
        0 => tx.send(&patterned(n, rng.usize(8..16 * tx.max_reserve()))).await?,
        1 | 2 => tx.send(&patterned(n, rng.usize(8..200))).await?,
        3 | 4 => {
            let count = rng.u64(1..100);
            tx.send_batch((n..n + count).map(|n| patterned(n, rng.usize(8..200)))).await?;
            return Ok(count);
        }
        _ => {
            let len = rng.usize(8..=tx.max_reserve());
            let mut permit = tx.reserve(len).await?;
            permit.copy_from_slice(&patterned(n, len));
            permit.commit()?;
        }
    }
    Ok(1)
}
