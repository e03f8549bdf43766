//! Why a case has no figure.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Problem {
    /// The program is not installed; this is the remedy.
    Missing(String),
    Failed(String),
}
