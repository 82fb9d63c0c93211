//! Names the calling process while it still exists, so that the reader need not race `/proc`.

use aya_ebpf::helpers::generated::{bpf_get_current_comm, bpf_get_current_task, bpf_probe_read_kernel_str};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_uid_gid};
use tenuo_ebpf::{Actor, Names};

use crate::maps::{OWNERS, field, offsets};

/// The process that made a socket, or last aimed it somewhere that the hooks left to the link.
#[repr(C)]
pub struct Owner {
    pub actor: Actor,
    /// Not 0 if the socket's call was counted and let through, so that its packets are not counted too.
    pub counted: u64,
    pub names: Names,
}

/// Too large for the stack, so entries start as a copy of this and are filled in place.
static BLANK: Owner =
    Owner { actor: Actor { executable: 0, pid: 0, uid: 0 }, counted: 0, names: Names::EMPTY };

#[inline(always)]
pub fn note_owner(socket: u64, counted: bool) {
    if OWNERS.insert(socket, &BLANK, 0).is_ok()
        && let Some(owner) = OWNERS.get_ptr_mut(socket)
    {
        // SAFETY: the entry is this socket's, and stays allocated while the program runs.
        let owner = unsafe { &mut *owner };
        read_names(&mut owner.names);
        owner.counted = counted.into();
        owner.actor = actor();
    }
}

#[inline(always)]
pub fn actor() -> Actor {
    Actor {
        executable: field(executable(), offsets().file_dentry),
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

    let (file, at) = (executable(), offsets());
    let mut dentry = field(file, at.file_dentry);
    let mut mount = field(file, at.file_mnt).wrapping_sub(at.mount_mnt.into());
    for _ in 0..MAX_STEPS {
        if dentry == field(mount, at.mount_root) {
            let parent = field(mount, at.mount_parent);
            if parent == mount {
                names.path_is_whole = 1;
                return;
            }
            (dentry, mount) = (field(mount, at.mount_point), parent);
            continue;
        }
        // Read back from the map, the length is the same unknown to the verifier at each step, which
        // keeps its work linear.
        // SAFETY: the pointer comes from a reference.
        let used = unsafe { (&raw const names.path_len).read_volatile() };
        if used > Names::PATH_ROOM as u64 - NAME_ROOM {
            return;
        }
        let name = field(dentry, at.dentry_name) as *const _;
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
        let parent = field(dentry, at.dentry_parent);
        if parent == dentry {
            return;
        }
        dentry = parent;
    }
}

/// The `struct file` of the caller's executable.
#[inline(always)]
fn executable() -> u64 {
    // SAFETY: the helper takes no arguments.
    field(field(unsafe { bpf_get_current_task() }, offsets().task_mm), offsets().mm_exe_file)
}
