//! The part of a `udp://` address after the scheme: `[SOURCE@]HOST:PORT`, with commas between.

use std::fmt;
use std::net::IpAddr;

use super::host_port::HostPort;

/// Each takes a socket, and a process usually has 1,024 descriptors.
pub(crate) const MAX_TARGETS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub(crate) endpoint: HostPort,
    /// The only sender that a group is joined for.
    pub(crate) source: Option<IpAddr>,
}

/// One or more.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Targets(pub(crate) Vec<Target>);

impl Target {
    fn parse(text: &str) -> Result<Self, &'static str> {
        // Media players write `@GROUP:PORT`, and `@:PORT` for every interface.
        let text = &text.strip_prefix("@:").map_or_else(
            || text.strip_prefix('@').unwrap_or(text).to_owned(),
            |port| format!("0.0.0.0:{port}"),
        );
        let Some((source, group)) = text.split_once('@') else {
            return Ok(Self { endpoint: HostPort::parse(text)?, source: None });
        };
        let bare = source.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let source = bare.unwrap_or(source).parse::<IpAddr>().ok();
        let source = source
            .filter(|source| !source.is_multicast() && !source.is_unspecified())
            .ok_or("its source is not a sender's IP address; write SOURCE@GROUP:PORT")?;
        let endpoint = HostPort::parse(group)?;
        match endpoint.ip() {
            Some(group) if group.is_multicast() => {
                if group.is_ipv4() != source.is_ipv4() {
                    return Err("its source and its group differ in IP version; change one");
                }
                Ok(Self { endpoint, source: Some(source) })
            }
            _ => Err("only a multicast group can have a source; write SOURCE@GROUP:PORT"),
        }
    }

    /// Whether a packet would be received for both.
    fn overlaps(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint
            && self.endpoint.ip().is_some()
            && self.endpoint.port() != 0
            && self.source.zip(other.source).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl Targets {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let mut targets = Vec::new();
        let has_commas = text.contains(',');
        for text in text.split(',').map(str::trim) {
            if (has_commas && text.is_empty()) || text.contains([';', ' ', '\t', '\n']) {
                return Err(
                    "it has a stray separator; write HOST:PORT, with one comma before each further destination",
                );
            }
            let target = Target::parse(text)?;
            if targets.iter().any(|earlier| target.overlaps(earlier)) {
                return Err("it names a destination twice; remove one");
            }
            if targets.len() == MAX_TARGETS {
                return Err("it has more than 256 destinations; share them among several queues");
            }
            targets.push(target);
        }
        Ok(Self(targets))
    }
}

impl From<HostPort> for Targets {
    fn from(endpoint: HostPort) -> Self {
        Self(vec![Target { endpoint, source: None }])
    }
}

impl fmt::Display for Targets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, target) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "," })?;
            match target.source {
                Some(IpAddr::V4(source)) => write!(f, "{source}@")?,
                Some(IpAddr::V6(source)) => write!(f, "[{source}]@")?,
                None => {}
            }
            write!(f, "{}", target.endpoint)?;
        }
        Ok(())
    }
}
