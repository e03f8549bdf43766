//! Promise 5 for faults below the peer: a dead link and a removed device.
//!
//! Each test breaks a pair of devices of its own, and leaves rxe0 and rxe1 alone.

use std::net::Ipv4Addr;
use std::time::Duration;

use verbstream::ErrorKind;
use verbstream_tests::*;

/// Devices `rxe_NAME0` and `rxe_NAME1`, on a veth pair `NAME0` and `NAME1`.
struct Link {
    name: &'static str,
    addresses: [Ipv4Addr; 2],
}

impl Link {
    fn add(name: &'static str, subnet: u8) -> Self {
        let addresses = [1, 2].map(|host| Ipv4Addr::new(198, 51, 100, subnet * 4 + host));
        lab::configure(&format!("ip link add {name}0 type veth peer name {name}1"));
        for (n, address) in addresses.iter().enumerate() {
            lab::configure(&format!(
                "ip addr add {address}/30 dev {name}{n}; ip link set {name}{n} up"
            ));
        }
        for n in 0..2 {
            lab::configure(&format!("rdma link add rxe_{name}{n} type rxe netdev {name}{n}"));
        }
        Self { name, addresses }
    }

    async fn connect(&self) -> (End, End) {
        let config = narrow().link_timeout(Duration::from_secs(1));
        let [client, server] = self.addresses;
        let listener = config.listen(format!("rdma://{server}:0").as_str()).await.unwrap();
        let client = config.local_addr(client.into()).connect(listener.local_addr()).await.unwrap();
        (client.into(), listener.accept().await.unwrap().into())
    }

    fn cut(&self) {
        for n in 0..2 {
            lab::configure(&format!("tc qdisc add dev {}{n} root netem loss 100%", self.name));
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_dead_link_fails_idle_and_sending_ends_after_what_had_arrived() {
    let link = Link::add("dead", 0);
    run(Flavor::CurrentThread, async move {
        let (mut client, mut server) = link.connect().await;
        queue(&client.tx, 0..3).await;
        let idle = Parked::new(client.rx.recv()).await;
        link.cut();
        let sending = Parked::new(server.tx.send_batch(overfill())).await;
        let errors = [idle.woken().await.unwrap_err(), sending.woken().await.unwrap_err()];
        expect_numbers(&mut server.rx, 0..3).await;
        for error in errors.into_iter().chain([server.rx.recv().await.unwrap_err()]) {
            // The device's retries and the keepalive run out at about the same time.
            assert!(matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::TimedOut), "{error}");
            assert!(error.is_fatal());
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_removed_device_fails_its_waiters_and_is_let_go() {
    let link = Link::add("gone", 1);
    run(Flavor::MultiThread, async move {
        let (client, mut server) = link.connect().await;
        queue(&client.tx, 0..3).await;
        let kept = server.rx.recv().await.unwrap().unwrap();
        let sending = Parked::new(server.tx.send_batch(overfill())).await;
        let removal = tokio::task::spawn_blocking(|| lab::configure("rdma link delete rxe_gone1"));

        assert_error(&sending.woken().await.unwrap_err(), ErrorKind::Device, &["removed"]);
        expect_numbers(&mut server.rx, 1..3).await;
        assert_eq!(server.rx.recv().await.unwrap_err().kind(), ErrorKind::Device);
        drop(server);
        // The kernel finishes only once this process holds nothing of the device.
        removal.await.unwrap();
        assert_eq!(number(&kept), 0);
    });
}
