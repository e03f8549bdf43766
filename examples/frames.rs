//! Streams camera frames from one process to another, with no copy.
//!
//!     cargo run --release --example frames -- view [ADDRESS]
//!     cargo run --release --example frames -- film [ADDRESS]
//!
//! The address is `shm://frames`, or any other of a connection, such as `auto://HOST:PORT`.

use verbstream::{Connection, Listener, Result};

const WIDTH: usize = 1280;
const HEIGHT: usize = 720;
const FRAMES: u8 = 12;

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (role, addr) =
        (arguments.next(), arguments.next().unwrap_or_else(|| "shm://frames".into()));
    match role.as_deref() {
        Some("film") => film(&addr).await,
        Some("view") => view(&addr).await,
        _ => {
            eprintln!("usage: frames view|film [ADDRESS]");
            std::process::exit(2)
        }
    }
}

/// Draws each frame in the memory that the viewer will read.
async fn film(addr: &str) -> Result<()> {
    let (_, tx) = Connection::connect(addr).await?.into_split();
    for number in 0..FRAMES {
        let mut frame = tx.loan(WIDTH * HEIGHT).await?;
        frame.fill(0);
        frame[usize::from(number) * WIDTH..][..WIDTH].fill(255);
        tx.send_loan(frame).await?;
    }
    println!("sent {FRAMES} frames, of which {} were copied", tx.stats().copied_loans);
    tx.shutdown().await
}

/// A loan arrives as any other message does.
async fn view(addr: &str) -> Result<()> {
    let listener = Listener::bind(addr).await?;
    println!("listening on {}", listener.local_addr());
    let (mut rx, _tx) = listener.accept().await?.into_split();
    while let Some(batch) = rx.next_batch(4).await? {
        for frame in &batch {
            match frame.chunks(WIDTH).position(|row| row[0] == 255) {
                Some(row) => println!("the line is in row {row}"),
                None => println!("the frame is dark"),
            }
        }
    }
    Ok(())
}
