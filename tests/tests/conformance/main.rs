//! What every connected transport must do. Each file names the promises that it checks.

mod aborting;
mod bad_input;
mod batches;
mod byte_streams;
mod cancellation;
mod closing;
mod connecting;
mod contexts;
mod faults;
mod flow_control;
mod large_messages;
mod late_writers;
mod loans;
mod looking;
mod mixed_lengths;
mod ordering;
mod owned_messages;
mod permits;
mod port;
mod sending;
mod waiting;
mod waiting_writers;
