//! Soft-RoCE has no raw-packet queue pairs.

use std::net::UdpSocket;

use verbstream::{Config, ErrorKind, RecvQueue, UdpPath};
use verbstream_tests::{Flavor, assert_error, lab, run};

#[test]
#[ignore = "needs an RDMA device"]
fn the_kernel_takes_over_and_insisting_says_why() {
    run(Flavor::CurrentThread, async {
        let (address, why) =
            (format!("udp://{}:0", lab::server_ip()), "rxe1 cannot steer raw packets");
        let error = Config::new().udp_path(UdpPath::Verbs).bind(&*address).await.unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &[why, "ConnectX"]);

        let mut rx = RecvQueue::bind(&*address).await.unwrap();
        let binding = rx.udp().unwrap();
        assert_eq!(binding.path(), UdpPath::Kernel);
        assert!(binding.reason().contains(why), "{binding}");
        let sender = UdpSocket::bind((lab::client_ip(), 0)).unwrap();
        sender.send_to(b"hello", binding.destinations()[0]).unwrap();
        assert_eq!(&*rx.recv().await.unwrap().unwrap(), b"hello");
    });
}
