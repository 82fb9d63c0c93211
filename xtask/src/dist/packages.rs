//! The .deb and the .rpm. The binary is static, so neither depends on anything.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

use super::{SUMMARY, VERSION, debian_arch};

pub fn deb(sh: &Shell, root: &Path, out: &Path) -> Result<()> {
    let (arch, used) = (debian_arch()?, cmd!(sh, "du -sk --apparent-size {root}").read()?);
    let size = used.split_whitespace().next().unwrap_or_default();
    let control = format!(
        "Package: tenuo-agent\nVersion: {VERSION}\nArchitecture: {arch}\nInstalled-Size: {size}\n\
         Maintainer: The tenuo-agent authors\nSection: admin\nPriority: optional\nDescription: {SUMMARY}\n"
    );
    sh.write_file(root.join("DEBIAN/control"), control)?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}/DEBIAN").quiet().run()?;
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip -z6 --build {root} {out}").quiet().ignore_stdout().run()?;
    Ok(sh.remove_path(root.join("DEBIAN"))?)
}

pub fn rpm(sh: &Shell, root: &Path, work: &Path, out: &Path) -> Result<()> {
    let (root, spec) = (root.display(), work.join("tenuo-agent.spec"));
    let text = format!(
        "Name: tenuo-agent
Version: {VERSION}
Release: 1
Summary: {SUMMARY}
License: Apache-2.0
AutoReqProv: no
%global __os_install_post %{{nil}}
%global _binary_payload w6.gzdio
%global _build_id_links none
%global _buildhost localhost
%global _rpmfilename %%{{NAME}}-%%{{VERSION}}-%%{{RELEASE}}.%%{{ARCH}}.rpm
%global debug_package %{{nil}}

%description
{SUMMARY}.

%install
cp -a '{root}/usr' %{{buildroot}}
mv %{{buildroot}}/usr/share/zsh/vendor-completions %{{buildroot}}/usr/share/zsh/site-functions

%files
/usr/bin/tenuo-agent
/usr/share/bash-completion/completions/*
/usr/share/doc/tenuo-agent
/usr/share/fish/vendor_completions.d/*
/usr/share/man/man1/*
/usr/share/zsh/site-functions/*
"
    );
    sh.write_file(&spec, text)?;
    let places = [("_topdir", work.join("rpm")), ("_dbpath", work.join("rpm/db")), ("_rpmdir", out.into())];
    let defines = places.map(|(name, path)| format!("--define={name} {}", path.display()));
    Ok(cmd!(sh, "rpmbuild --quiet -bb {defines...} {spec}").quiet().run()?)
}
