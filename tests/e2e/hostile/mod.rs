//! A hostile sandbox, and hostile local users. `exec::hostile` has the embedded proxy's part.

mod approve;
mod middleware;
mod misleading;
mod privilege;
mod text;

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Nothing in it would act on a terminal.
#[track_caller]
pub fn assert_inert(what: &str, output: &str) {
    let acts = |it: char| (it.is_control() && it != '\n') || it == '\u{202e}';
    assert!(!output.contains(acts) && !output.contains("\n<script>"), "{what}: {output:?}");
}
