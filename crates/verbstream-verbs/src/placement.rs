//! Where a device's buffers lie, and how it may write them.

use std::fs;

/// How [`ProtectionDomain::allocate`](crate::ProtectionDomain::allocate) makes memory, and how a
/// domain may open it to peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The device may write a buffer's bytes in any order (PCIe relaxed ordering). They are all there
    /// once the completion is. It needs rdma-core 28, and a device without it ignores it.
    pub relaxed_ordering: bool,
    /// Asks for transparent huge pages, for memory of 2 MiB or more.
    pub huge_pages: bool,
    /// The domain [has no windows](crate::ProtectionDomain::has_windows), whatever its device claims.
    pub avoids_windows: bool,
}

/// What is near a device. A software device has nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Locality {
    pub(crate) node: Option<u32>,
    pub(crate) processors: Option<u32>,
}

impl Locality {
    /// `folder` is the device's, in sysfs.
    pub(crate) fn of(folder: &str) -> Self {
        let read = |name| fs::read_to_string(format!("{folder}/device/{name}")).unwrap_or_default();
        Self::parse(&read("numa_node"), &read("local_cpus"))
    }

    fn parse(node: &str, mask: &str) -> Self {
        let processors = mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones);
        Self {
            node: node.trim().parse().ok(),
            processors: Some(processors.sum()).filter(|&n| n > 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_and_its_processors_are_read_as_sysfs_writes_them() {
        let near = Locality { node: Some(1), processors: Some(24) };
        assert_eq!(Locality::parse("1\n", "fff0,00fff000\n"), near);
        assert_eq!(Locality::parse("-1\n", ""), Locality { node: None, processors: None });
    }
}
