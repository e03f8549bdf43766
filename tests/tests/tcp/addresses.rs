//! Each form of host.

use verbstream::{Config, Connection, ErrorKind, Listener};
use verbstream_tests::*;

async fn reaches(listener: &Listener, host: &str) {
    let addr = format!("tcp://{host}:{}", listener.local_addr().port().unwrap());
    let client = End::from(Connection::connect(addr).await.unwrap());
    queue(&client.tx, 0..2).await;
    expect_numbers(listener.accept().await.unwrap().split().0, 0..2).await;
}

#[test]
fn a_host_is_an_address_of_either_version_or_a_name() {
    crate::links::in_namespace(
        "addresses::a_host_is_an_address_of_either_version_or_a_name",
        async {
            for (bound, host) in
                [("[::1]", "[::1]"), ("127.0.0.1", "localhost"), ("[::]", "127.0.0.1")]
            {
                reaches(&Listener::bind(format!("tcp://{bound}:0")).await.unwrap(), host).await;
            }
            let error = Listener::bind("tcp://192.0.2.9:0").await.unwrap_err();
            assert_error(&error, ErrorKind::InvalidAddress, &["0.0.0.0"]);
        },
    );
}

#[test]
fn what_only_rdma_has_is_unsupported() {
    run(Flavor::CurrentThread, async {
        let error = Config::new().plain().listen("tcp://127.0.0.1:0").await.unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &["rdma://"]);
    });
}
