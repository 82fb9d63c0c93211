use std::fs;
use std::path::PathBuf;

use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::Lab;

/// A tmpfs for a lab's state folder, which can fail.
pub struct Disk(PathBuf);

impl Disk {
    const SIZE: &str = "size=2g";

    pub fn mount(lab: &Lab) -> Self {
        fs::create_dir(lab.state_dir()).unwrap();
        let options = format!("mode=755,{}", Self::SIZE);
        mount(Some("tmpfs"), &lab.state_dir(), Some("tmpfs"), MsFlags::empty(), Some(&*options)).unwrap();
        Self(lab.state_dir())
    }

    pub fn while_full(&self, work: impl FnOnce()) {
        let space = nix::sys::statvfs::statvfs(&self.0).unwrap();
        let used = (space.blocks() - space.blocks_free()) * space.block_size();
        self.resize(&format!("size={}", used + (8 << 20)));
        let ballast = self.0.join("ballast");
        assert_eq!(
            fs::write(&ballast, vec![0; 16 << 20]).unwrap_err().kind(),
            std::io::ErrorKind::StorageFull
        );
        work();
        fs::remove_file(ballast).unwrap();
        self.resize(Self::SIZE);
    }

    /// A file system with writers cannot be made read-only, so a read-only view covers it. Files that
    /// are open already can still be written, unless it is full as well.
    pub fn while_read_only(&self, work: impl FnOnce()) {
        let (view, none) = (self.0.with_extension("view"), None::<&str>);
        fs::create_dir_all(&view).unwrap();
        mount(Some(&self.0), &view, none, MsFlags::MS_BIND, none).unwrap();
        mount(none, &view, none, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY, none).unwrap();
        mount(Some(&view), &self.0, none, MsFlags::MS_MOVE, none).unwrap();
        work();
        umount2(&self.0, MntFlags::MNT_DETACH).unwrap();
    }

    fn resize(&self, size: &str) {
        mount(None::<&str>, &self.0, None::<&str>, MsFlags::MS_REMOUNT, Some(size)).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        while umount2(&self.0, MntFlags::MNT_DETACH).is_ok() {}
    }
}
