//! The link program on the host end of a link: by tcx, or by clsact on kernels without it.

use std::io;
use std::path::Path;

use aya::programs::tc::{NlOptions, SchedClassifierLink, TcAttach, TcHandle, qdisc_add_clsact};
use aya::programs::{Link, LinkOrder, SchedClassifier, TcAttachType, TestRun, TestRunOptions};
use rtnetlink::packet_core::{DecodeError, NetlinkDeserializable, NetlinkHeader, NlasIterator, Parseable};
use rtnetlink::packet_route::RouteNetlinkMessage::GetFilter;
use rtnetlink::packet_route::tc::{self, TcFilterBpfOption, TcHeader, TcMessage};
use serde::{Deserialize, Serialize};
use tenuo_ebpf::{TC_NEXT, test_run};

use super::error::{Context, Result};
use super::pins;
use crate::sys::bpf::{self, Chain};
use crate::sys::netlink::Netlink;
use crate::sys::netns::NetNs;

pub const PROGRAM: &str = "tenuo_link";
/// Classic filters run in the order of their priority, and the newest first within one.
const FIRST_PRIORITY: u16 = 1;
// Offsets in `struct __sk_buff`.
const INGRESS_IFINDEX: usize = 36;
const IFINDEX: usize = 40;
const CB: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TcKind {
    Tcx,
    Clsact,
}

/// The host end of a link.
#[derive(Clone, Copy)]
pub struct HostEnd<'a> {
    pub netns: &'a NetNs,
    pub index: u32,
}

impl HostEnd<'_> {
    /// The ids of the ingress programs, in the order in which they run. A filter that is not eBPF is 0.
    pub fn chain(self) -> io::Result<(TcKind, Vec<u32>)> {
        self.chain_from(&NetNs::current()?)
    }

    /// `home` is the calling thread's namespace.
    pub fn chain_from(self, home: &NetNs) -> io::Result<(TcKind, Vec<u32>)> {
        match self.netns.visit_from(home, || bpf::programs_at(Chain::TcxIngress(self.index)))? {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                self.name()?;
                Ok((TcKind::Clsact, self.filters()?.iter().map(|filter| filter.program).collect()))
            }
            ids => Ok((TcKind::Tcx, ids?)),
        }
    }

    /// Puts the program first in the chain, and only then takes out what we had there.
    pub fn attach(self, kind: TcKind, program_pin: &Path, link_pin: &Path) -> Result<()> {
        let action = || format!("attach {PROGRAM} to the host end of a link");
        let mut program = SchedClassifier::from_pin(program_pin).context(action)?;
        let old = if kind == TcKind::Clsact { self.our_filters().context(action)? } else { Vec::new() };
        let attach = || {
            let place = if kind == TcKind::Tcx {
                TcAttach::Tcx { attach_type: TcAttachType::Ingress, order: LinkOrder::first() }
            } else {
                // It fails if the link has one already. Any other failure recurs below.
                let _ = qdisc_add_clsact(self.index);
                let options = NlOptions { priority: FIRST_PRIORITY, ..NlOptions::default() };
                TcAttach::Netlink { parent: TcAttachType::Ingress.into(), options }
            };
            let link = program.attach(self.index, place)?;
            program.take_link(link)
        };
        let link = self.netns.visit(attach).context(action)?.context(action)?;
        if kind == TcKind::Tcx {
            return pins::replace(link.try_into().context(action)?, link_pin);
        }
        // A classic filter needs no pin, and dropping its handle would detach it.
        std::mem::forget(link);
        self.delete_filters(&old)
    }

    /// Removes our classic filters. A tcx link goes with its pin.
    pub fn detach_classic(self) -> Result<()> {
        self.delete_filters(&self.our_filters().context(|| "list a link's filters")?)
    }

    /// The link's key in the `LINKS` map, which the program tells in a test run.
    pub fn key(self, program: &SchedClassifier) -> Result<u64> {
        let action = || "identify a link";
        let mut context = [0; 256];
        let run = || self.test_run(program, test_run::IDENTIFY, &[0; 64], Some(&mut context));
        self.netns.visit(run).context(action)?.context(action)?;
        let key = u64::from_le_bytes(std::array::from_fn(|index| context[CB + index]));
        if key == 0 { Err(io::Error::other("the kernel hid its address")).context(action) } else { Ok(key) }
    }

    /// Which of `frames` the program would pass, had they come in on this link.
    pub fn passes(
        self,
        program: &SchedClassifier,
        frames: impl Iterator<Item = Vec<u8>>,
    ) -> Result<Vec<bool>> {
        let action = || "test-run the link program";
        let run = |frame: Vec<u8>| Ok(self.test_run(program, test_run::JUDGE, &frame, None)? == TC_NEXT);
        let all = || frames.map(run).collect::<std::result::Result<_, aya::programs::ProgramError>>();
        self.netns.visit(all).context(action)?.context(action)
    }

    /// Gives the program's result. The caller is inside the link's namespace.
    fn test_run(
        self,
        program: &SchedClassifier,
        mark: u32,
        frame: &[u8],
        context_after: Option<&mut [u8]>,
    ) -> std::result::Result<i32, aya::programs::ProgramError> {
        let mut context = [0; IFINDEX + 4];
        context[INGRESS_IFINDEX..][..4].copy_from_slice(&mark.to_ne_bytes());
        context[IFINDEX..][..4].copy_from_slice(&self.index.to_ne_bytes());
        let result = program.test_run(TestRunOptions {
            data_in: Some(frame),
            ctx_in: Some(&context),
            ctx_out: context_after,
            ..TestRunOptions::default()
        })?;
        Ok(result.return_value.cast_signed())
    }

    pub fn name(self) -> io::Result<String> {
        let name = self.netns.visit(|| nix::net::if_::if_indextoname(self.index))??;
        // nix gives an empty name for a link that does not exist.
        if name.is_empty() { Err(nix::Error::ENODEV.into()) } else { Ok(name.to_string_lossy().into()) }
    }

    /// Whether it is known not to exist. A failure to ask says nothing.
    pub fn is_gone(self) -> bool {
        self.name().is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
    }

    fn our_filters(self) -> io::Result<Vec<Filter>> {
        Ok(self.filters()?.into_iter().filter(|filter| filter.is_ours).collect())
    }

    fn filters(self) -> io::Result<Vec<Filter>> {
        let mut query = TcMessage::with_index(self.index.cast_signed());
        query.header.parent = tc::TcHandle::new(0xffff, tc::TcHandle::MIN_INGRESS);
        let mut filters: Vec<Filter> = Netlink::open(self.netns)?.list(GetFilter(query))?;
        // The kernel lists each priority first by itself, with no handle.
        filters.retain(|filter| filter.handle != 0);
        Ok(filters)
    }

    fn delete_filters(self, filters: &[Filter]) -> Result<()> {
        let action = || "detach a classic tc filter";
        for filter in filters {
            let delete = || {
                let (handle, parent) = (TcHandle::from(filter.handle), TcAttachType::Ingress.into());
                SchedClassifierLink::attached(self.index, parent, filter.priority, handle, None)
                    .context(action)?
                    .detach()
                    .context(action)
            };
            self.netns.visit(delete).context(action)??;
        }
        Ok(())
    }
}

struct Filter {
    priority: u16,
    handle: u32,
    program: u32,
    is_ours: bool,
}

/// Decodes only what is needed, since another program's filter may hold what the library refuses.
impl NetlinkDeserializable for Filter {
    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> std::result::Result<Self, DecodeError> {
        const SIZE_OF_TCMSG: usize = 20;
        let TcHeader { info, handle, .. } = TcHeader::parse(payload)?;
        let mut filter =
            Self { priority: (info >> 16) as u16, handle: handle.into(), program: 0, is_ours: false };
        let attributes: Vec<_> = NlasIterator::new(&payload[SIZE_OF_TCMSG..])?.collect();
        let find = |kind| attributes.iter().find(|it| it.kind_bare() == kind).map(|it| it.value());
        if let (Some(b"bpf\0"), Some(options)) = (find(libc::TCA_KIND), find(libc::TCA_OPTIONS)) {
            for option in NlasIterator::new(options)? {
                match TcFilterBpfOption::parse(&option) {
                    Ok(TcFilterBpfOption::ProgId(id)) => filter.program = id,
                    Ok(TcFilterBpfOption::ProgName(name)) => filter.is_ours = name == PROGRAM,
                    _ => {}
                }
            }
        }
        Ok(filter)
    }
}
