//! Limits on file size, address space and descriptors. Each test has a process of its own.

use std::fs::File;
use std::process::Command;
use std::time::Duration;
use std::{env, iter};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::host::{Host, Shape};

fn run_alone(name: &str, test: impl Future<Output = ()> + Send + 'static) {
    const INSIDE: &str = "VERBSTREAM_TEST_INSIDE";
    if env::var_os(INSIDE).is_some() {
        return run(Flavor::CurrentThread, test);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args(["--exact", &format!("limits::{name}")]).env(INSIDE, "1").output();
    let output = output.unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("1 passed"), "{}\n{said}", output.status);
}

/// Lowers a limit until it is dropped.
struct Limit(Resource, Rlimit);

impl Limit {
    fn new(resource: Resource, most: usize) -> Self {
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(most as u64), ..before }).unwrap();
        Self(resource, before)
    }

    fn address_space(spare: usize) -> Self {
        Self::new(Resource::As, status_bytes("VmSize:") + spare)
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).unwrap();
    }
}

#[test]
fn memory_that_cannot_be_made_names_the_limit() {
    run_alone("memory_that_cannot_be_made_names_the_limit", async {
        type Lower = fn() -> Limit;
        let limits: [(_, Lower); 2] = [
            ("ulimit -f", || Limit::new(Resource::Fsize, 10 * MIB)),
            ("ulimit -v", || Limit::address_space(10 * MIB)),
        ];
        // Closing one would free address space in the next round.
        let mut connections = Vec::new();
        for (name, lower) in limits {
            let listener = Config::new().listen(Transport::Shm.free_address()).await.unwrap();
            let (addr, limit) = (listener.local_addr(), lower());
            let refused = narrow().connect(&addr).await.unwrap_err();
            assert_error(&refused, ErrorKind::ConnectionRefused, &[name]);
            assert_error(&listener.accept().await.unwrap_err(), ErrorKind::Io, &[name]);
            assert_error(&Config::new().connect(&addr).await.unwrap_err(), ErrorKind::Io, &[name]);
            assert_error(&Config::new().pair().unwrap_err(), ErrorKind::Io, &[name]);
            drop(limit);
            let client = narrow().connect(&addr).await.unwrap();
            connections.push((client, listener.accept().await.unwrap()));
        }
    });
}

#[test]
fn a_message_that_cannot_be_allocated_ends_only_its_connection() {
    run_alone("a_message_that_cannot_be_allocated_ends_only_its_connection", async {
        let (config, large) = (narrow().max_message_size(256 * MIB), vec![0; 256 * MIB]);
        for shape in [Shape::Connection, Shape::Queue] {
            let mut host = Host::start(shape, config.clone()).await;
            let client = End::from(config.connect(&host.addr).await.unwrap());
            let (_tx, _limit) = (host.admit().await, Limit::address_space(16 * MIB));
            queue(&client.tx, 0..1).await;
            let mut seen = Vec::new();
            let outcome = host.outcome(|message| seen.push(number(message)));
            let (sent, outcome) = tokio::join!(client.tx.send(&large), outcome);
            assert_error(&outcome.unwrap_err(), ErrorKind::Io, &["ulimit -v"]);
            assert_eq!((seen, sent.unwrap_err().is_fatal()), (vec![0], true));
            host.assert_unharmed().await;
        }
    });
}

#[test]
fn with_any_number_of_descriptors_left_a_client_that_connects_is_accepted() {
    run_alone("with_any_number_of_descriptors_left_a_client_that_connects_is_accepted", async {
        let config = narrow().handshake_timeout(Duration::from_millis(300));
        let (_limit, mut connections) = (Limit::new(Resource::Nofile, 256), Vec::new());
        for spare in 0..12 {
            let listener = config.listen(Transport::Shm.free_address()).await.unwrap();
            let mut files = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
            files.truncate(files.len() - spare);
            match config.connect(listener.local_addr()).await {
                Ok(client) => connections.push((client, listener.accept().await.unwrap())),
                Err(error) if error.kind() == ErrorKind::Io => {
                    assert_error(&error, ErrorKind::Io, &["ulimit -n"])
                }
                Err(_) => {
                    let error = listener.accept().await.unwrap_err();
                    assert_error(&error, ErrorKind::Io, &["ulimit -n"]);
                }
            }
        }
        assert!((1..12).contains(&connections.len()));
    });
}

/// Each end sends its first large message. Says whether both were read in place.
async fn exchange_large((mut near, mut far): (End, End)) -> bool {
    for (tx, rx) in [(&near.tx, &mut far.rx), (&far.tx, &mut near.rx)] {
        let message = patterned(0, MIB);
        tokio::join!(tx.send(&message), expect_numbers(rx, 0..1)).0.unwrap();
    }
    near.rx.stats().copied + far.rx.stats().copied == 0
}

#[test]
fn a_first_loan_needs_no_descriptor() {
    run_alone("a_first_loan_needs_no_descriptor", async {
        let ends = Transport::Shm.pair_with(Config::new()).await;
        let _limit = Limit::new(Resource::Nofile, 0);
        assert!(exchange_large(ends).await);
    });
}

#[test]
fn large_messages_are_copied_where_a_pool_would_not_fit() {
    run_alone("large_messages_are_copied_where_a_pool_would_not_fit", async {
        let config = Config::new().queue_depth(8);
        let limit = Limit::new(Resource::Fsize, 10 * MIB);
        assert!(!exchange_large(Transport::Shm.pair_with(config.clone()).await).await);
        drop(limit);
        // Room for the sender's pool, and not for the receiver's too.
        let _limit = Limit::address_space(100 * MIB);
        for transport in [Transport::Shm, Transport::Tcp] {
            assert!(!exchange_large(transport.pair_with(config.clone()).await).await);
        }
    });
}
