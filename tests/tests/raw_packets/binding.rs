//! The choice of path, and the number of slots.

use std::ffi::CStr;

use rustix::process::{Resource, Rlimit, setrlimit};
use verbstream::{Config, ErrorKind, RecvQueue, UdpPath};
use verbstream_tests::assert_error;

use crate::card::{Arrival, Card};
use crate::frames::Packet;
use crate::log::warnings;
use crate::rig::{INTERFACE, WIRE};
use crate::support::{ADDRESS, bind, expect, ip, numbered, send, verbs};
use crate::wire::Wire;

on_test_device![
    the_card_is_chosen_by_default_with_8192_slots,
    by_default_a_group_is_not_taken_from_other_programs,
    insisting_on_the_kernel_leaves_the_card_alone,
    the_slots_are_cut_to_the_limits_of_the_device,
    the_default_slots_are_cut_to_half_of_locked_memory,
    a_failure_at_any_step_falls_back_or_is_reported_and_leaks_nothing,
    a_device_without_flow_steering_falls_back,
    destinations_that_no_exact_rule_fits_fall_back,
    a_group_is_joined_and_the_port_is_held_until_the_queue_goes,
];

async fn the_card_is_chosen_by_default_with_8192_slots(card: Card) {
    let mut rx = RecvQueue::bind(ADDRESS).await.unwrap();
    let binding = rx.udp().unwrap();
    assert_eq!(binding.path(), UdpPath::Verbs, "{binding}");
    assert_eq!(binding.reason(), "card0 has a raw-packet queue pair on port 2 of test_1");
    assert_eq!(rx.capacity(), 8192);
    send(card, 0..8192);
    assert_eq!(card.inject(&numbered(8192)), Arrival::Lost);
    expect(&mut rx, 0..8192).await;
}

async fn by_default_a_group_is_not_taken_from_other_programs(card: Card) {
    let (config, wire) = (Config::new().interface(INTERFACE), Wire::new(WIRE));
    for (group, beside) in [("239.1.2.3:7000", ""), ("[ff15::4]:7000", ",192.0.2.1:7001")] {
        let other = config.clone().udp_path(UdpPath::Kernel);
        let mut other = other.bind(format!("udp://{group}")).await.unwrap();
        let mut rx = config.bind(format!("udp://{group}{beside}")).await.unwrap();
        let frame = Packet::new(group, 5_u32.to_be_bytes()).frame();
        assert_eq!(card.inject(&frame), Arrival::Unmatched);
        wire.send(&frame);
        expect(&mut other, 5..6).await;
        expect(&mut rx, 5..6).await;
        assert_kernel(&rx, "other programs");
    }
}

async fn insisting_on_the_kernel_leaves_the_card_alone(card: Card) {
    let rx = Config::new().udp_path(UdpPath::Kernel).bind(ADDRESS).await.unwrap();
    assert_eq!((rx.udp().unwrap().path(), card.count(c"context")), (UdpPath::Kernel, 0));
}

async fn the_slots_are_cut_to_the_limits_of_the_device(card: Card) {
    let mut warnings = warnings();
    card.set(c"max_qp_wr", 1000);
    assert_eq!((bind(1000).await.capacity(), warnings()), (1000, String::new()));
    assert_eq!(bind(5000).await.capacity(), 1000);
    assert!(warnings().contains("cut to the device's limit asked=5000 slots=1000"));
    card.set(c"max_cqe", 300);
    let mut rx = verbs().bind(ADDRESS).await.unwrap();
    assert_eq!(rx.capacity(), 300);
    send(card, 0..300);
    expect(&mut rx, 0..300).await;
}

async fn the_default_slots_are_cut_to_half_of_locked_memory(card: Card) {
    let limit = |bytes| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(bytes) })
            .unwrap();
        card.set(c"locked_memory", bytes);
    };
    let mut warnings = warnings();
    limit(1 << 20);
    assert_eq!(verbs().bind(ADDRESS).await.unwrap().capacity(), (1 << 19) / 1536);
    assert!(warnings().contains("cut to fit locked memory"));
    card.idle().await;
    let error = verbs().slots(1000).bind(ADDRESS).await.unwrap_err();
    assert_error(&error, ErrorKind::LockedMemory, &["1048576", "ulimit -l", "Config::slots"]);
    for bytes in [64 << 10, 0] {
        limit(bytes);
        falls_back(ADDRESS, Config::new(), ErrorKind::LockedMemory, "RLIMIT_MEMLOCK").await;
    }
}

/// Insisting gives an error that says `why`, and otherwise the kernel path does.
async fn falls_back(address: &str, config: Config, kind: ErrorKind, why: &str) {
    let error = config.clone().udp_path(UdpPath::Verbs).bind(address).await.unwrap_err();
    assert_error(&error, kind, &[why]);
    assert_kernel(&config.bind(address).await.unwrap(), why);
}

#[track_caller]
fn assert_kernel(rx: &RecvQueue, why: &str) {
    let binding = rx.udp().unwrap();
    assert_eq!(binding.path(), UdpPath::Kernel, "{binding}");
    assert!(binding.reason().contains(why), "{binding}");
}

async fn a_failure_at_any_step_falls_back_or_is_reported_and_leaks_nothing(card: Card) {
    let steps: [(&CStr, _, _, _, _); 14] = [
        (c"ibv_get_device_list", 0, libc::ENOSYS, ErrorKind::NoDevice, "need an RDMA card"),
        (c"ibv_open_device", 1, libc::EACCES, ErrorKind::PermissionDenied, "/dev/infiniband"),
        (c"ibv_query_device", 2, libc::EIO, ErrorKind::Device, "query test_1"),
        (c"ibv_alloc_pd", 0, libc::ENOMEM, ErrorKind::Io, "protection domain"),
        (c"ibv_create_comp_channel", 0, libc::EMFILE, ErrorKind::Io, "ulimit -n"),
        (c"ibv_create_cq", 0, libc::EIO, ErrorKind::Device, "completion queue"),
        (c"ibv_create_qp", 0, libc::EPERM, ErrorKind::PermissionDenied, "CAP_NET_RAW"),
        (c"ibv_create_qp", 0, libc::EOPNOTSUPP, ErrorKind::Unsupported, "use a card with"),
        (c"ibv_modify_qp", 0, libc::EIO, ErrorKind::Device, "change the state"),
        (c"ibv_modify_qp", 1, libc::EIO, ErrorKind::Device, "change the state"),
        (c"ibv_reg_mr", 0, libc::EIO, ErrorKind::Device, "register"),
        (c"ibv_post_recv", 3, libc::EINVAL, ErrorKind::Device, "post a work request"),
        (c"ibv_create_flow", 1, libc::ENOMEM, ErrorKind::Io, "fewer addresses"),
        (c"ibv_create_flow", 1, libc::EINVAL, ErrorKind::Unsupported, "UDP to [fd00::1]:7000"),
    ];
    let (address, wire) = (format!("{ADDRESS},[fd00::1]:7000"), Wire::new(WIRE));
    for (verb, skip, errno, kind, why) in steps {
        card.refuse(verb, skip, errno);
        assert_error(&verbs().slots(8).bind(&*address).await.unwrap_err(), kind, &[why]);
        card.refuse(verb, skip, errno);
        let mut rx = Config::new().slots(8).bind(&*address).await.unwrap();
        assert_kernel(&rx, why);
        assert_eq!(card.count(c"context"), 0, "{verb:?}");
        wire.send(&numbered(0));
        expect(&mut rx, 0..1).await;
    }
}

async fn a_device_without_flow_steering_falls_back(card: Card) {
    card.set(c"flow_steering", 0);
    falls_back(ADDRESS, Config::new(), ErrorKind::Unsupported, "test_1 cannot steer").await;
}

async fn destinations_that_no_exact_rule_fits_fall_back(_: Card) {
    ip("route add 239.0.0.0/8 dev card0");
    for (address, kind, why) in [
        ("udp://0.0.0.0:7000", ErrorKind::Unsupported, "wildcard"),
        ("udp://192.0.2.255:7000", ErrorKind::Unsupported, "no interface has"),
        ("udp://192.0.2.1:7000,127.0.0.1:7000", ErrorKind::Unsupported, "several interfaces"),
        ("udp://127.0.0.1:7000", ErrorKind::NoDevice, "lo is not an Ethernet interface"),
    ] {
        falls_back(address, Config::new(), kind, why).await;
    }
    let error =
        Config::new().udp_path(UdpPath::Verbs).bind("udp://239.1.1.1:7000").await.unwrap_err();
    assert_error(&error, ErrorKind::Unsupported, &["Config::interface"]);
}

async fn a_group_is_joined_and_the_port_is_held_until_the_queue_goes(card: Card) {
    let groups = || ip(&format!("maddress show dev {INTERFACE}"));
    let is_member = || ["239.1.2.3", "ff15::4"].map(|group| groups().contains(group));
    let mut rx = verbs().bind("udp://192.0.2.1:0,239.1.2.3:7000,[ff15::4]:7000").await.unwrap();
    assert_eq!((is_member(), card.count(c"flow")), ([true; 2], 3));

    let picked = rx.udp().unwrap().destinations()[0];
    assert!(std::net::UdpSocket::bind(picked).is_err());
    card.inject(&Packet::new(&picked.to_string(), 5_u32.to_be_bytes()).frame());
    expect(&mut rx, 5..6).await;

    let watcher = rx.watcher();
    drop(rx);
    assert_eq!((is_member(), card.count(c"flow")), ([false; 2], 0));
    std::net::UdpSocket::bind(picked).unwrap();
    card.idle().await;
    assert_eq!(watcher.waiting().unwrap_err().kind(), ErrorKind::Closed);
}
