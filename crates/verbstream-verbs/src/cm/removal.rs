//! Letting go of a device that is being removed.

#![allow(unsafe_code)]

use std::ptr;

use crate::device::DeviceList;
use crate::sys::{self, RdmaCm};

/// Has librdmacm close each removed device as soon as no handle uses it.
///
/// librdmacm keeps every device that it has used open for the life of the process, and removing a
/// software device (`rdma link delete`) waits for that. Dropping a [`CmId`](crate::CmId) does what
/// is needed, so this is only for a device that is removed while the process has no id on it.
///
/// librdmacm opens the remaining devices as it does this, and never lets go of a machine's last one.
pub fn release_removed_devices() {
    let Ok(library) = RdmaCm::get() else { return };
    // SAFETY: the count is optional, and the list is freed once.
    unsafe {
        // Listing is what makes the library notice.
        let list = (library.rdma_get_devices)(ptr::null_mut());
        if !list.is_null() {
            (library.rdma_free_devices)(list);
        }
    }
}

/// Asks the kernel, since the owner of an id may drop it without reading its removal event.
/// `device` is only compared, and may dangle.
pub(super) fn release_if_removed(device: *mut sys::ibv_device) {
    if !DeviceList::get().is_ok_and(|list| list.devices().contains(&device)) {
        release_removed_devices();
    }
}
