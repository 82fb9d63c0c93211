//! Names the calling process while it still exists, so that the reader need not race `/proc`.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated::{bpf_get_current_comm, bpf_get_current_task, bpf_probe_read_kernel_str};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid};
use tenuo_ebpf::{Actor, Names};

use crate::maps::{NAMES, OWNERS, field, offset};

/// The process that made a socket, or last aimed it somewhere that the hooks left to the link.
#[repr(C)]
pub struct Owner {
    pub thread: Thread,
    /// The cookie of the socket's network namespace, which never changes.
    pub namespace: u64,
    /// Not 0 if the socket's call was counted and let through, so that its packets are not counted too.
    pub counted: u64,
}

/// One thread, while it runs one executable. A pid or an address can be used again, but not all of this.
#[repr(C)]
pub struct Thread {
    pub actor: Actor,
    started_ns: u64,
    execs: u64,
}

/// Too large for the stack, so entries start as a copy of this and are filled in place.
static BLANK: Names = Names::EMPTY;

/// Reading a path costs far more than the rest, so it is done once for each thread.
#[inline(always)]
pub fn note_owner(socket: u64, namespace: u64, counted: bool) {
    let (started_ns, execs) = (field(task(), offset!(task_start)), field(task(), offset!(task_execs)));
    let thread = Thread { actor: actor(), started_ns, execs };
    let owner = Owner { thread, namespace, counted: counted.into() };
    if NAMES.get_ptr(&owner.thread).is_none()
        && NAMES.insert(&owner.thread, &BLANK, BPF_NOEXIST.into()).is_ok()
        && let Some(names) = NAMES.get_ptr_mut(&owner.thread)
    {
        // SAFETY: the entry is this thread's, and stays allocated while the program runs.
        read_names(unsafe { &mut *names });
    }
    // Without an entry the socket's packets are still counted, as those of no known process.
    let _ = OWNERS.insert(&socket, &owner, 0);
}

#[inline(always)]
pub fn actor() -> Actor {
    Actor {
        executable: field(executable(task()), offset!(file_dentry)),
        pid: (bpf_get_current_pid_tgid() >> 32) as u32,
        uid: bpf_get_current_uid_gid() as u32,
    }
}

/// Fills in blank `names` for the caller.
#[inline(never)]
pub fn read_names(names: &mut Names) {
    const MAX_STEPS: u32 = 24;
    const NAME_ROOM: u64 = 96;
    // SAFETY: the helper writes at most the size that it is given.
    unsafe { bpf_get_current_comm(names.comm.as_mut_ptr().cast(), names.comm.len() as u32) };

    let file = executable(task());
    let mut dentry = field(file, offset!(file_dentry));
    let mut mount = field(file, offset!(file_mnt)).wrapping_sub(offset!(mount_mnt).into());
    for _ in 0..MAX_STEPS {
        if dentry == field(mount, offset!(mount_root)) {
            let parent = field(mount, offset!(mount_parent));
            if parent == mount {
                names.path_is_whole = 1;
                return;
            }
            (dentry, mount) = (field(mount, offset!(mount_point)), parent);
            continue;
        }
        // Read back from the map, the length is the same unknown to the verifier at each step, which
        // keeps its work linear.
        // SAFETY: the pointer comes from a reference.
        let used = unsafe { (&raw const names.path_len).read_volatile() };
        if used > Names::PATH_ROOM as u64 - NAME_ROOM {
            return;
        }
        let name = field(dentry, offset!(dentry_name)) as *const _;
        // SAFETY: `NAME_ROOM` bytes are free at `used`, and the helper does not fault on a bad source.
        let size = unsafe {
            bpf_probe_read_kernel_str(
                names.path.as_mut_ptr().add(used as usize).cast(),
                NAME_ROOM as u32,
                name,
            )
        } as u64;
        // A name that fills the room may be cut, and an error is a huge number here.
        if size >= NAME_ROOM {
            return;
        }
        // SAFETY: the pointer comes from a reference.
        unsafe { (&raw mut names.path_len).write_volatile(used + size) };
        let parent = field(dentry, offset!(dentry_parent));
        if parent == dentry {
            return;
        }
        dentry = parent;
    }
}

/// The `struct file` of a task's executable.
#[inline(always)]
fn executable(task: u64) -> u64 {
    field(field(task, offset!(task_mm)), offset!(mm_exe_file))
}

#[inline(always)]
fn task() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_current_task() }
}
