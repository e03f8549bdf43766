//! What is particular to `tcp://`. The conformance and fan-in suites run on it too.

mod addresses;
mod links;
mod strangers;
