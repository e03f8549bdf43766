//! Does for this program what `_RJEM_MALLOC_CONF=tcache:false` does. With a thread cache, jemalloc
//! hands one async-rdma connection the memory that another has registered.
#![allow(unsafe_code)]

// SAFETY: jemalloc defines this symbol weakly, for a program to replace with a C string.
#[unsafe(export_name = "_rjem_malloc_conf")]
static OPTIONS: &[u8; 13] = b"tcache:false\0";
