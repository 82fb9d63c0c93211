//! A script in a sandbox. It is reached through named pipes, since OpenShell keeps a command's own streams.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::Mode;
use tenuo_tests::{Background, Lab, Run};

/// The folder of the lab that a sandbox must be able to write.
pub const PIPES: &str = "pipes";
const PATIENCE_MS: u16 = 60_000;

pub struct Shell {
    stdin: File,
    stdout: BufReader<File>,
    pub process: Background,
}

impl Shell {
    /// `launcher` runs the program that its last arguments name.
    pub fn start(lab: &Lab, launcher: &mut Command, script: &str) -> Self {
        fs::create_dir_all(lab.path(PIPES)).unwrap();
        let name = fs::read_dir(lab.path(PIPES)).unwrap().count();
        let paths = ["in", "out"].map(|end| lab.path(&format!("{PIPES}/{name}.{end}")));
        let [stdin, stdout] = paths.each_ref().map(|path| {
            nix::unistd::mkfifo(path, Mode::empty()).unwrap();
            fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
            File::options().read(true).write(true).open(path).unwrap()
        });
        let script = format!("exec <{:?} >{:?}; echo up; {script}", paths[0], paths[1]);
        let process = launcher.args(["/bin/sh", "-c", &script]).start();
        let mut shell = Self { stdin, stdout: BufReader::new(stdout), process };
        assert_eq!(shell.line(), "up");
        shell
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.stdin.write_all(format!("{line}\n").as_bytes()).unwrap();
        self.line()
    }

    /// Closes its input, and waits for the launcher to clean up.
    pub fn end(self) {
        let Self { stdin, mut process, .. } = self;
        drop(stdin);
        process.wait();
    }

    fn line(&mut self) -> String {
        let ready = poll(&mut [PollFd::new(self.stdout.get_ref().as_fd(), PollFlags::POLLIN)], PATIENCE_MS);
        assert_eq!(ready, Ok(1), "the script did not answer");
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().into()
    }
}
