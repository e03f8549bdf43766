//! What is particular to `tcp://` and `auto://`. The conformance and fan-in suites run on TCP too.

mod addresses;
mod auto;
mod dialling;
mod endings;
mod links;
mod long_paths;
mod strangers;
mod tls;
