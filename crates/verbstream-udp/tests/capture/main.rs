//! Reading and writing captures.

mod bad_files;
mod formats;
mod fragments;
mod properties;
mod support;
mod writing;
