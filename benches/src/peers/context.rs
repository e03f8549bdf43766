//! What the runs of a row share.

use crate::catalog::Transport;
use crate::options::Options;
use crate::process::PairRunner;

/// Everything that a run needs besides its case.
pub(crate) struct RunContext<'a> {
    pub(crate) options: &'a Options,
    pub(crate) runner: PairRunner,
    pub(crate) transport: Transport,
}
