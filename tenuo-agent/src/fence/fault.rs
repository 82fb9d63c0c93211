//! What reading a fence back can find amiss.

use std::fmt;

use crate::text::Printable;

/// A way in which the kernel's state falls short of a whole fence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The fence was taken down with `fence remove`.
    Removed,
    Detached {
        link: String,
    },
    NotFirst {
        link: String,
    },
    Xdp {
        link: String,
    },
    /// A link that leads out, with no link program on its host end.
    Uncovered {
        link: String,
        kind: String,
    },
    HookMissing(&'static str),
    PinMissing(String),
    WrongRule,
    Unreadable(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Removed => write!(f, "the fence was removed"),
            Self::Detached { link } => write!(f, "the link program is not attached to {}", Printable(link)),
            Self::NotFirst { link } => {
                write!(f, "another tc program runs before ours on {}", Printable(link))
            }
            Self::Xdp { link } => write!(f, "an XDP program runs before ours on {}", Printable(link)),
            Self::Uncovered { link, kind } => {
                write!(f, "link {} ({}) has no fenced host end", Printable(link), Printable(kind))
            }
            Self::HookMissing(name) => write!(f, "{name} does not run for the workload's cgroup"),
            Self::PinMissing(name) => write!(f, "the pin of {} was removed", Printable(name)),
            Self::Unreadable(why) => write!(f, "it cannot be read back: {}", Printable(why)),
            Self::WrongRule => write!(f, "the maps do not hold the sandbox's rule"),
        }
    }
}
