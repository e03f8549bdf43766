//! The regions that the two ends map for each other, where they share memory and a user.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use verbstream_proto::RegionOffer;

use crate::driver::destroy;
use crate::remote::direct::Mapping;
use crate::remote::region::RegionFile;

/// The most exposures of one peer that are mapped. It serves any others itself.
const MAX_MAPPINGS: usize = 1024;

/// Those of a region and of its gate.
type Files = (Arc<RegionFile>, OwnedFd);

#[derive(Default)]
pub(super) struct Offers {
    /// A withdrawal has no files.
    unsent: VecDeque<(RegionOffer, Option<Files>)>,
    mappings: HashMap<u32, Arc<Mapping>>,
}

impl Offers {
    pub(super) fn offer(&mut self, offer: RegionOffer, region: Arc<RegionFile>, gate: OwnedFd) {
        self.unsent.push_back((offer, Some((region, gate))));
    }

    pub(super) fn withdraw(&mut self, key: u32) {
        match self.unsent.iter().position(|(offer, _)| offer.key == key) {
            Some(index) => drop(self.unsent.remove(index)),
            None => self.unsent.push_back((RegionOffer { key, ..RegionOffer::default() }, None)),
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Gives `send` each in turn, until that says that it had no room.
    pub(super) fn send(&mut self, mut send: impl FnMut(RegionOffer, &[BorrowedFd<'_>]) -> bool) {
        while let Some((offer, files)) = self.unsent.front()
            && send(
                *offer,
                &Vec::from_iter(
                    files.iter().flat_map(|(region, gate)| [region.0.as_fd(), gate.as_fd()]),
                ),
            )
        {
            self.unsent.pop_front();
        }
    }

    pub(super) fn take(&mut self, offer: RegionOffer, files: Option<[OwnedFd; 2]>) {
        // Unmapping gigabytes takes milliseconds.
        self.mappings.remove(&offer.key).into_iter().for_each(destroy);
        let mapping = files
            .filter(|_| self.mappings.len() < MAX_MAPPINGS)
            .and_then(|files| Mapping::new(offer, files));
        self.mappings.extend(mapping.map(|mapping| (offer.key, Arc::new(mapping))));
    }

    pub(super) fn mapping(&self, key: u32) -> Option<Arc<Mapping>> {
        self.mappings.get(&key).cloned()
    }
}

/// An owner that has died cannot close its gates, and operations may be under way.
impl Drop for Offers {
    fn drop(&mut self) {
        self.mappings.values().for_each(|mapping| mapping.gate.close());
        if !self.mappings.is_empty() {
            destroy(std::mem::take(&mut self.mappings));
        }
    }
}
