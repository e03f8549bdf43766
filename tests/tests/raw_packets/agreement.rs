//! The verbs path, the kernel path and a capture give the same packets for the same frames.

use std::net::SocketAddr;
use std::{env, fs};

use verbstream::{Config, MessageRef, RecvQueue, UdpPath};
use verbstream_tests::{Flavor, run};

use crate::card::{Arrival, Card};
use crate::frames::{CARD_MAC, Packet};
use crate::rig::{INTERFACE, WIRE};
use crate::wire::Wire;

on_test_device![the_three_paths_agree];

const ADDRESS: &str = "udp://192.0.2.1:7000,[fd00::1]:7001,239.1.2.3:7002,[ff15::1:2]:7003,\
                       192.0.2.2@232.1.1.1:7004,[fd00::2]@[ff35::9]:7005";
const DESTINATIONS: [&str; 6] = [
    "192.0.2.1:7000",
    "[fd00::1]:7001",
    "239.1.2.3:7002",
    "[ff15::1:2]:7003",
    "232.1.1.1:7004",
    "[ff35::9]:7005",
];
/// VLAN 0 only gives a priority, so the kernel needs no interface for it.
const PRIORITY_TAG: &[u8] = &[0x81, 0, 0xa0, 0];
/// The payload of the packets that are for somebody else.
const FOREIGN: &[u8] = b"foreign";

/// The source, the destination and the payload.
type Seen = (Option<SocketAddr>, Option<SocketAddr>, Vec<u8>);

struct Traffic {
    frames: Vec<Vec<u8>>,
    whole: Vec<Seen>,
    fragmented: Vec<Seen>,
}

fn traffic(mac: [u8; 6]) -> Traffic {
    let packet = |to, payload: &[u8]| Packet { mac, ..Packet::new(to, payload) };
    let bytes = |len: usize| (0..len).map(|at| (at * 31 + len) as u8).collect::<Vec<_>>();
    let sent = |packet: Packet| (Some(packet.source), Some(packet.destination), packet.payload);
    let foreign = [
        packet("192.0.2.1:7999", FOREIGN),
        packet("239.129.2.3:7002", FOREIGN),
        packet("232.1.1.1:7004", FOREIGN).sent_by("192.0.2.3:5000"),
        packet("[ff35::9]:7005", FOREIGN).sent_by("[fd00::3]:5000"),
    ];
    let mut frames: Vec<_> = foreign.iter().map(Packet::frame).collect();
    let (mut whole, mut fragmented) = (Vec::new(), Vec::new());
    for to in DESTINATIONS {
        frames.push(packet(to, &bytes(200)).frame()[..100].to_vec());
        let large = packet(to, &bytes(3000));
        frames.extend(large.fragments(1400));
        fragmented.push(sent(large));
        for len in [0, 1, 17, 18, 1001, 1440] {
            for (tags, has_options) in [(&[][..], false), (PRIORITY_TAG, false), (&[], true)] {
                let packet = Packet { tags, has_options, ..packet(to, &bytes(len)) };
                frames.push(packet.frame());
                whole.push(sent(packet));
            }
        }
    }
    Traffic { frames, whole, fragmented }
}

fn seen(packet: MessageRef<'_>) -> Seen {
    (packet.source(), packet.destination(), packet.to_vec())
}

/// The kernel keeps no order between sockets.
#[track_caller]
fn assert_same(path: &str, mut got: Vec<Seen>, mut sent: Vec<Seen>) {
    got.sort();
    sent.sort();
    assert_eq!(got.len(), sent.len(), "the count on the {path} path");
    got.iter().zip(&sent).for_each(|(got, sent)| assert_eq!(got, sent, "on the {path} path"));
}

/// A little-endian pcap file of Ethernet frames.
fn capture(frames: &[Vec<u8>]) -> Vec<u8> {
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let mut file = words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 65535, 1]);
    for frame in frames {
        file.extend(words(&[1, 0, frame.len() as u32, frame.len() as u32]));
        file.extend(frame);
    }
    file
}

/// `transmit` brings a frame to `interface`, whose hardware address is `mac`.
async fn compare(interface: &str, mac: [u8; 6], transmit: impl Fn(&[u8])) {
    let Traffic { frames, whole, fragmented } = traffic(mac);
    let all = [whole.clone(), fragmented].concat();
    for (path, sent) in [(UdpPath::Kernel, &all), (UdpPath::Verbs, &whole)] {
        let mut rx = Config::new().udp_path(path).interface(interface).bind(ADDRESS).await.unwrap();
        println!("{}", rx.udp().unwrap());
        frames.iter().for_each(|frame| transmit(frame));
        let got =
            rx.next_batch_exact(sent.len()).await.unwrap().unwrap().iter().map(seen).collect();
        assert_same(&path.to_string(), got, sent.clone());
        assert_eq!(rx.waiting().unwrap(), 0, "on the {path} path");
    }

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, capture(&frames)).unwrap();
    let mut rx = RecvQueue::bind(&*format!("pcap://{}", file.path().display())).await.unwrap();
    let mut got = Vec::new();
    while let Some(batch) = rx.next_batch(64).await.unwrap() {
        got.extend(batch.iter().filter(|packet| packet.payload() != FOREIGN).map(seen));
    }
    assert_same("capture", got, all);
}

async fn the_three_paths_agree(card: Card) {
    let wire = Wire::new(WIRE);
    compare(INTERFACE, CARD_MAC, |frame| {
        if card.inject(frame) == Arrival::Unmatched {
            wire.send(frame);
        }
    })
    .await;
}

/// docs/transports/raw-packets.md says how to set it up.
#[test]
#[ignore = "needs a card with raw-packet queue pairs, cabled to a second interface"]
fn on_a_card() {
    let named =
        |variable| env::var(variable).unwrap_or_else(|_| panic!("set {variable} to an interface"));
    let (interface, wire) = (named("CARD"), Wire::new(&named("WIRE")));
    let mac = fs::read_to_string(format!("/sys/class/net/{interface}/address")).unwrap();
    let mac: Vec<_> =
        mac.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    run(Flavor::CurrentThread, async move {
        compare(&interface, mac.try_into().unwrap(), |frame| wire.send(frame)).await;
    });
}
