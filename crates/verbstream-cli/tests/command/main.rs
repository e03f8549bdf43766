//! The command, run as a user would.

mod bench;
mod check;
mod devices;
mod netcat;
mod packets;
mod port;
mod run;
mod surroundings;
