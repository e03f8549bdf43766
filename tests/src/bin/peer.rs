//! The other process of a test: `peer ADDRESS [from=IP] [send=COUNT] [memlock=BYTES] [user=UID]
//! [allow=UID] [lend=COUNT] [trust=CERTIFICATE]`.
//!
//! It connects, sends numbered messages and then loans of 256 KiB, and prints one line. It never receives. When its standard
//! input closes it shuts down and exits, so it cannot outlive its test.

use std::{env, io};

use rustix::process::{Resource, Rlimit, Uid, setrlimit};
use verbstream::{Config, Error};
use verbstream_tests::{End, KIB, MIB, patterned, queue};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = env::args().skip(1);
    let addr = args.next().ok_or("the address is missing")?;
    let (mut config, mut count, mut loans) = (Config::new(), 0, 0);
    for arg in args {
        match arg.split_once('=') {
            Some(("from", ip)) => config = config.local_addr(ip.parse()?),
            Some(("allow", uid)) => config = config.allow_uids([uid.parse()?]),
            Some(("trust", bytes)) => {
                let root: Vec<u8> =
                    bytes.split_terminator(',').map(str::parse).collect::<Result<_, _>>()?;
                config = config.tls_client(verbstream_tests::tls::client(None, &root.into()));
            }
            Some(("send", n)) => count = n.parse()?,
            Some(("lend", n)) => (config, loans) = (config.loan_pool(MIB), n.parse()?),
            Some(("memlock", bytes)) => {
                let limit = Some(bytes.parse()?);
                setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit })?;
            }
            // This is still the only thread, and later ones inherit its user.
            Some(("user", uid)) => rustix::thread::set_thread_uid(Uid::from_raw(uid.parse()?))?,
            _ => return Err(format!("unknown argument `{arg}`").into()),
        }
    }
    Ok(run(config, &addr, count, loans)?)
}

#[tokio::main(flavor = "current_thread")]
async fn run(config: Config, addr: &str, count: u64, loans: u64) -> Result<(), Error> {
    let end = match config.connect(addr).await {
        Ok(connection) => End::from(connection),
        Err(error) => {
            println!("{:?}: {error}", error.kind());
            return Ok(());
        }
    };
    queue(&end.tx, 0..count).await;
    for n in 0..loans {
        let mut loan = end.tx.loan(256 * KIB).await?;
        loan.copy_from_slice(&patterned(n, 256 * KIB));
        end.tx.send_loan(loan).await?;
        end.tx.flush().await?;
    }
    println!("ok");
    let _ = tokio::task::spawn_blocking(|| io::read_to_string(io::stdin())).await;
    end.tx.shutdown().await
}
