//! Reading and writing captures.

mod bad_files;
mod compression;
mod formats;
mod fragments;
mod layers;
mod mixing;
mod properties;
mod support;
mod writing;
