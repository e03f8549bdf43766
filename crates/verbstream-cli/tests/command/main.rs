//! The command, run as a user would.

mod bench;
mod check;
mod devices;
mod netcat;
mod packets;
mod port;
mod publish;
mod run;
mod surroundings;
