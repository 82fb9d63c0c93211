//! What a workload can do with the host's folders, to this run and to the next.

use std::fs;
use std::os::unix::fs::chown;

use nix::mount::{MsFlags, mount};
use tenuo_tests::Run;

use super::confinement::filesystem;
use super::{Host, NOBODY, assert_has};

#[test]
fn a_working_folder_that_is_not_granted_is_empty() {
    let host = Host::new();
    host.write("work/file", "");
    // Landlock does not govern `stat`, so this tests the mounts.
    for (included, status) in [(true, 0), (false, 1)] {
        host.policy(&filesystem("", "", included));
        host.sh("", "test -e file").expect_status(status);
    }
}

#[test]
fn a_working_folder_that_the_user_may_not_write_is_pointed_out() {
    let host = Host::new();
    host.policy(&filesystem("", "", true));
    assert_eq!(host.sh("", "touch file").ok().stderr, "");
    chown(host.path("work"), Some(0), None).unwrap();
    assert!(host.sh("", "touch other").expect_status(1).stderr.contains("process.run_as_user"));
}

#[test]
fn folders_above_the_policy_or_a_read_only_path_cannot_be_renamed() {
    let host = Host::new();
    let policy = filesystem(&host.path("work/c/d/kept").display().to_string(), "", true);
    for name in ["a/b/policy.yaml", "c/d/kept", "e/f/file"] {
        let file = host.write(&format!("work/{name}"), format!("version: 1\n{policy}"));
        file.ancestors().take(3).for_each(|path| chown(path, Some(NOBODY), None).unwrap());
    }
    let script = "for it in a/b a c/d c e/f e; do mv $it $it.old && echo $it; done; touch a/b/new c/d/new";
    let mut exec = host.agent("exec --sandbox-id box --policy a/b/policy.yaml -- sh -c");
    assert_eq!(exec.arg(script).current_dir(host.path("work")).run().ok().stdout, "e/f\ne\n");
}

#[test]
fn a_listed_path_may_not_follow_a_link_that_a_workload_could_make() {
    let host = Host::new();
    let other = host.write("other/file", "text");
    let listed = host.path("work/data").display().to_string();
    host.policy(&filesystem(&format!("{listed}/"), "", true));
    host.sh("", &format!("ln -s {} data", other.parent().unwrap().display())).ok();
    assert_has(host.sh("", "cat data/file").expect_status(2), "symbolic link");
    host.policy(&filesystem(&listed, "", false));
    assert_eq!(host.sh("", "cat data/file").ok().stdout, "text");
}

#[test]
fn the_hosts_temporary_folders_are_never_shared_whole() {
    let host = Host::new();
    // The lab has a mount namespace of its own.
    let marked = host.write("marked/mark", "");
    mount(marked.parent(), "/var/tmp", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    assert!(fs::exists("/var/tmp/mark").unwrap());
    for (listed, status) in [("/var/tmp/mark", 0), ("/var", 1), ("/", 1), ("/var/tmp/", 1)] {
        host.policy(&filesystem(listed, "", true));
        host.sh("", "test -e /var/tmp/mark").expect_status(status);
    }
    assert_has(host.exec("-- true").current_dir("/var/tmp").run().expect_status(2), "include_workdir");
}
