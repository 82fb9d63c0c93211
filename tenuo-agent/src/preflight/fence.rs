//! Do the fence's programs load and attach?

use super::check::Check;
use crate::fence::{TcKind, probe};
use crate::text::error_chain;

pub(super) const NAMES: [&str; 3] = ["btf", "fence_programs", "fence_attach"];

pub(super) fn probe() -> Vec<Check> {
    let [btf, programs, attach] = NAMES;
    let found =
        probe::btf().map(|()| "the kernel describes its types").map_err(|error| error_chain(&error).0);
    let mut checks = vec![Check::of(btf, found, "boot a kernel built with CONFIG_DEBUG_INFO_BTF=y")];
    if !super::host::is_privileged() {
        checks.extend([programs, attach].map(Check::needs_root));
        return checks;
    }
    checks.extend(match probe::load_and_attach() {
        Ok(kind) => {
            let how = if kind == TcKind::Tcx { "tcx" } else { "clsact, since this kernel has no tcx" };
            vec![Check::pass(programs, "the verifier accepted every program"), Check::pass(attach, how)]
        }
        Err(error) => {
            let remedy = "boot Linux 6.1 or later with CONFIG_BPF_SYSCALL, CONFIG_CGROUP_BPF and, before 6.6, the \
                          modules cls_bpf and sch_ingress; allow bpf(2) in any seccomp profile or LSM policy";
            vec![Check::fail(programs, error_chain(&error), remedy)]
        }
    });
    checks
}
