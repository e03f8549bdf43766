//! The rows of docs/internals/architecture.md: a module uses only those of lower rows, and no files
//! form a cycle.

mod imports;

use std::path::Path;

use imports::Graph;

/// From the bottom up. The modules of one group may use each other, and those of one row may not.
const ROWS: [&[&[&str]]; 10] = [
    &[&["error", "addr", "config", "driver", "memory_file"]],
    &[&["remote"], &["bulk"]],
    &[&["send"]],
    &[&["recv"]],
    &[&["connection", "listener", "byte_stream"]],
    &[&["peers"]],
    &[&["fan_in"], &["fan_out"], &["link"], &["datagram"], &["nic"]],
    &[
        &["transport/shm"],
        &["transport/tcp"],
        &["transport/udp"],
        &["transport/pcap"],
        &["transport/rdma"],
    ],
    // Of the transports, it alone uses the others.
    &[&["transport/auto"]],
    &[&["open"]],
];

fn graph() -> Graph {
    imports::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))
}

/// The row of `file`, and its group there.
fn place(file: &str) -> (usize, usize) {
    let holds = |module: &&str| Path::new(file).starts_with(module);
    let mut rows = ROWS.iter().enumerate();
    rows.find_map(|(row, groups)| {
        Some((row, groups.iter().position(|group| group.iter().any(holds))?))
    })
    .unwrap_or_else(|| panic!("{file:?} is in no row"))
}

#[test]
fn a_module_uses_only_lower_rows() {
    let graph = graph();
    assert!(graph["open"].contains("error"), "the imports were misread: {:?}", graph["open"]);
    let mut upward = Vec::new();
    for (file, uses) in &graph {
        let is_allowed = |used: &str| place(used) == place(file) || place(used).0 < place(file).0;
        upward.extend(uses.iter().filter(|used| !is_allowed(used)).map(|used| (file, used)));
    }
    assert!(upward.is_empty(), "the first of each pair may not use the second: {upward:#?}");
}

#[test]
fn no_files_form_a_cycle() {
    let mut graph = graph();
    // Only the files on or between cycles always have both a user and a use left.
    while let Some(file) = graph.keys().find(|&file| {
        graph[file].iter().all(|used| !graph.contains_key(used))
            || graph.values().all(|uses| !uses.contains(file))
    }) {
        graph.remove(&file.clone());
    }
    let inside =
        |file: &String| Vec::from_iter(graph[file].iter().filter(|used| graph.contains_key(*used)));
    let cycles = Vec::from_iter(graph.keys().map(|file| (file, inside(file))));
    assert!(cycles.is_empty(), "these files use each other: {cycles:?}");
}
