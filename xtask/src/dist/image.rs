//! The container image: one layer, in an archive that is both an OCI layout and what `docker load` takes.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use xshell::{Shell, cmd};

use super::{PLAIN_TAR, SUMMARY, VERSION, debian_arch};
use crate::debian;

/// Adds to `root` what a system would have.
pub fn build(sh: &Shell, root: &Path, work: &Path, out: &Path) -> Result<()> {
    let roots =
        debian::root(sh, "ca-certificates", &["ca-certificates"])?.join("usr/share/ca-certificates/mozilla");
    let bundle = sh.read_dir(roots)?.iter().map(|file| sh.read_file(file)).collect::<Result<String, _>>()?;
    sh.write_file(root.join("etc/ssl/certs/ca-certificates.crt"), bundle)?;
    sh.write_file(
        root.join("etc/passwd"),
        "root:x:0:0::/:/nonexistent\nnobody:x:65534:65534::/:/nonexistent\n",
    )?;
    sh.write_file(root.join("etc/group"), "root:x:0:\nnogroup:x:65534:\n")?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    cmd!(sh, "mkdir -m 1777 {root}/tmp").quiet().run()?;

    let layout = work.join("image");
    let (blobs, next) = (sh.create_dir(layout.join("blobs/sha256"))?, work.join("blob"));
    // Files `next` under its digest, and describes it.
    let store = |kind: &str| -> Result<Value> {
        let (digest, size) = (cmd!(sh, "sha256sum {next}").read()?[..64].to_owned(), next.metadata()?.len());
        std::fs::rename(&next, blobs.join(&digest))?;
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({"mediaType": kind, "digest": format!("sha256:{digest}"), "size": size}))
    };
    let store_json = |kind: &str, content: Value| {
        sh.write_file(&next, content.to_string())?;
        store(kind)
    };
    cmd!(sh, "tar {PLAIN_TAR...} -cf {next} -C {root} etc tmp usr").quiet().run()?;
    let (layer, arch) = (store("layer.v1.tar")?, debian_arch()?);
    let config = json!({
        "architecture": arch,
        "os": "linux",
        "created": "1970-01-01T00:00:00Z",
        "config": {
            "Entrypoint": ["/usr/bin/tenuo-agent"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {
                "org.opencontainers.image.description": SUMMARY,
                "org.opencontainers.image.licenses": "Apache-2.0",
                "org.opencontainers.image.version": VERSION,
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let config = store_json("config.v1+json", config)?;
    let mut manifest =
        store_json("manifest.v1+json", json!({"schemaVersion": 2, "config": config, "layers": [layer]}))?;
    let tag = format!("localhost/tenuo-agent:{VERSION}");
    manifest["annotations"] =
        json!({"io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag});

    let path =
        |blob: &Value| format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"));
    for (name, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        ("manifest.json", json!([{"Config": path(&config), "RepoTags": [tag], "Layers": [path(&layer)]}])),
    ] {
        sh.write_file(layout.join(name), content.to_string())?;
    }
    let archive = out.join(format!("tenuo-agent-{VERSION}-{arch}-image.tar"));
    Ok(cmd!(sh, "tar {PLAIN_TAR...} -cf {archive} -C {layout} blobs index.json manifest.json oci-layout")
        .quiet()
        .run()?)
}
