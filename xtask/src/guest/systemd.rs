//! Runs `tests/systemd/run.sh` under real systemd. It installs a service, so it never runs on the host.

use anyhow::Result;
use xshell::{Shell, cmd};

use super::{Image, Kernel};
use crate::host::Built;

const PACKAGES: [&str; 5] = ["busybox-static", "dash", "iproute2", "systemd", "docker.io"];

pub fn test(sh: &Shell, built: &Built) -> Result<()> {
    let image = Image::new(sh, Kernel::V6_12, "systemd", &PACKAGES)?;
    let root = image.root();
    sh.copy_file("tests/systemd/run.sh", root.join("tests/run"))?;
    sh.copy_file("xtask/src/guest/systemd.sh", root.join("tests/boot"))?;
    sh.copy_file("docs/production.md", root.join("tests/production.md"))?;
    sh.copy_file("tenuo-agent/src/demo/sandbox.yaml", root.join("tests/sandbox.yaml"))?;
    for program in [&built.agent, &built.agent.with_file_name("probe")] {
        let copy = root.join("tests").join(program.file_name().unwrap_or_default());
        cmd!(sh, "strip {program} -o {copy}").quiet().run()?;
    }
    image.run(sh)
}
