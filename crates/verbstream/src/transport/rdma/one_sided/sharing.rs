//! One registration of a shared region, for all the peers in a protection domain.

use std::any::Any;
use std::sync::Arc;

use tokio::sync::watch;
use verbstream_verbs::{MemoryRegion, MemoryWindow, ProtectionDomain};

use super::abilities::Abilities;
use crate::driver::{destroy, lock};
use crate::error::{Error, ErrorKind, Result};
use crate::remote::Exposed;

/// A window on what is `exposed`. It blocks. `connection` closes when that of the window has gone.
pub(super) fn window(
    domain: &ProtectionDomain,
    abilities: Abilities,
    exposed: &Exposed,
    mut connection: watch::Receiver<()>,
) -> Result<MemoryWindow> {
    let Exposed { memory, range, access, registrations, .. } = exposed;
    // Soft-RoCE checks only the bounds of the registration beneath a window.
    let covered = if registrations.is_none() || abilities.repeats_binds {
        range.clone()
    } else {
        0..memory.len()
    };
    let register = || {
        domain.register_for_windows(memory.slice(covered.clone())).map(Arc::new).map_err(explain)
    };
    let region = if let Some(registrations) = registrations {
        let mut all = lock(&registrations.all);
        all.retain(|(_, region)| region.strong_count() > 0);
        let known = all
            .iter()
            .filter(|(range, _)| *range == covered)
            .filter_map(|(_, region)| region.upgrade()?.downcast::<MemoryRegion>().ok());
        if let Some(region) = { known }.find(|region| region.is_in(domain)) {
            region
        } else {
            let region = register()?;
            all.push((
                covered.clone(),
                Arc::downgrade(&(region.clone() as Arc<dyn Any + Send + Sync>)),
            ));
            // The whole is kept between exposures, since making it again would be slow.
            if covered.len() == memory.len() {
                let (kept, mut owner) = (region.clone(), registrations.region.subscribe());
                tokio::spawn(async move {
                    let _ = tokio::select! { gone = owner.changed() => gone, gone = connection.changed() => gone };
                    destroy(kept);
                });
            }
            region
        }
    } else {
        register()?
    };
    domain
        .window_over(
            region,
            range.start - covered.start..range.end - covered.start,
            access.to_verbs(),
        )
        .map_err(Error::verbs)
}

fn explain(error: verbstream_verbs::Error) -> Error {
    let text = "Linux binds no memory window to read-only pages, and without one other peers of this queue could reach \
                the region; map it writable and private, or accept this peer as a connection of its own";
    if error.raw_os_error() == Some(libc::EFAULT) {
        Error::new(ErrorKind::Unsupported, text)
    } else {
        Error::verbs(error)
    }
}
