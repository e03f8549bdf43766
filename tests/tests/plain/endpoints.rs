//! Plain ends that are joined by hand.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use verbstream::plain::Details;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

lab_tests!(
    roce:
    two_endpoints_join_over_either_ip_version,
    the_default_gid_is_routable_ipv4,
    wrong_details_are_refused_with_their_cause,
    a_peer_that_never_connects_fails_the_first_send,
);

async fn two_endpoints_join_over_either_ip_version() {
    let versions: [[IpAddr; 2]; 2] = [
        [lab::client_ip().into(), lab::server_ip().into()],
        [lab::CLIENT_V6.into(), lab::SERVER_V6.into()],
    ];
    for [near, far] in versions {
        let near = Config::new().local_addr(near).endpoint().await.unwrap();
        let far = Config::new().local_addr(far).endpoint().await.unwrap();
        let (to_near, to_far) = (near.details(), far.details());
        let (near, far) =
            (near.connect(to_far).await.unwrap(), far.connect(to_near).await.unwrap());
        assert_eq!((near.device(), far.device()), (Some("rxe0"), Some("rxe1")));
        let (near, mut far) = (End::from(near), End::from(far));
        tokio::join!(near.tx.send_batch(overfill().take(50)), expect_numbers(&mut far.rx, 0..50))
            .0
            .unwrap();
    }
}

async fn the_default_gid_is_routable_ipv4() {
    let details = Config::new().device("rxe1").endpoint().await.unwrap().details();
    assert_eq!(
        (Ipv6Addr::from(details.gid), details.mtu),
        (lab::server_ip().to_ipv6_mapped(), Some(4096))
    );
    let first = Config::new().device("rxe1").gid_index(0).endpoint().await.unwrap().details();
    assert!(Ipv6Addr::from(first.gid).is_unicast_link_local());
    let absent = Config::new().device("rxe1").local_addr(lab::client_ip().into()).endpoint().await;
    assert_error(&absent.unwrap_err(), ErrorKind::NoDevice, &["local_addr"]);
}

async fn wrong_details_are_refused_with_their_cause() {
    let good = Details::new(20, 0, lab::server_ip().to_ipv6_mapped().octets());
    let mut odd_mtu = good;
    odd_mtu.mtu = Some(1000);
    for (details, cause) in [
        (Details::new(20 << 24, 0, good.gid), "byte order"),
        (Details::new(20, 0, [0; 16]), "no GID"),
        (Details::new(20, 0, lab::SERVER_V6.octets()), "IP version"),
        (odd_mtu, "MTU"),
    ] {
        let endpoint = Config::new().device("rxe0").endpoint().await.unwrap();
        assert_error(
            &endpoint.connect(details).await.unwrap_err(),
            ErrorKind::InvalidInput,
            &[cause],
        );
    }
}

async fn a_peer_that_never_connects_fails_the_first_send() {
    let absent = Config::new().device("rxe1").endpoint().await.unwrap();
    let config = Config::new().device("rxe0").link_timeout(Duration::from_secs(1));
    let mut end =
        End::from(config.endpoint().await.unwrap().connect(absent.details()).await.unwrap());
    end.tx.send(b"anyone?").await.unwrap();
    assert_error(&end.rx.recv().await.unwrap_err(), ErrorKind::PeerLost, &["connected"]);
    assert_eq!(end.tx.flush().await.unwrap_err().kind(), ErrorKind::PeerLost);
}
