//! The report's page.

use std::fs;

use serde_json::json;
use tenuo_agent::audit::{Activity, Event, Outcome, Severity};
use tenuo_tests::{Lab, Run};

use super::{attempt, finding, log};

const HOSTILE: &str =
    "\"'></code></style></title><script>document.title='x'</script><img src=x onerror=a()>\u{202e}";

/// Writes `page.html` from events that have hostile text wherever a sandbox can put any.
fn hostile_page(lab: &Lab) -> String {
    let request = Activity::Http { method: HOSTILE, scheme: HOSTILE, path: HOSTILE };
    let call = Event::new(Some(&"box".parse().unwrap()), request, Outcome::Audited, HOSTILE);
    let call = call.to(HOSTILE, None).by(1, None, HOSTILE).because(HOSTILE).with("tool", HOSTILE);
    let flood = Event { count: Some(1_234_567), ..attempt("box", 443) };
    log(lab).append_all(&[call, flood, finding(None, Severity::High, HOSTILE)]).unwrap();
    let time = attempt("box", 0).time;
    let theirs = json!({"class_uid": 4001, "time": time, "action_id": 2, "container": {"uid": HOSTILE}, "message": HOSTILE});
    lab.write("theirs", format!("{theirs}\n{{torn\n"));
    let written = lab.agent("report --out page.html --openshell-log theirs --format json").run().ok().json();
    let expected = json!({
        "out": "page.html", "fenced": 1_234_567, "denied": 1, "audited": 1, "allowed": 0, "findings": 1, "damaged_lines": 1,
    });
    assert_eq!(written, expected);
    fs::read_to_string(lab.path("page.html")).unwrap()
}

#[track_caller]
fn assert_whole_and_inert(page: &str) {
    for section in ["timeline", "findings", "sandboxes", "programs", "destinations", "reasons"] {
        assert!(page.contains(&format!("<section id=\"{section}\"")), "{section}");
    }
    for active in ["<script", "<img", "<link", "href=", "url(", "\u{202e}"] {
        assert!(!page.contains(active), "{active}");
    }
    for text in ["&lt;script&gt;", "1,234,567", "192.0.2.1:443", "OpenShell", "Damaged lines"] {
        assert!(page.contains(text), "{text}");
    }
}

#[test]
fn hostile_text_stays_text_and_the_page_loads_nothing() {
    assert_whole_and_inert(&hostile_page(&Lab::new()));
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_finds_no_markup_in_hostile_text() {
    let lab = Lab::new();
    let dom = |page: &str| {
        let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync \
            --disable-background-networking --disable-component-update --user-data-dir=profile --dump-dom";
        let file = lab.write("shown.html", page);
        lab.command("chromium").args(flags.split(' ')).arg(file).run().ok().stdout
    };
    let page = hostile_page(&lab);
    assert_whole_and_inert(&dom(&page));
    // Even markup that got in would not run. The control is the same page without its policy.
    let injected = page.replace("<body>", "<body><script>document.title = 'ran'</script>");
    assert!(!dom(&injected).contains("<title>ran"));
    assert!(dom(&injected.replace("Content-Security-Policy", "none")).contains("<title>ran"));
}

#[test]
fn with_no_events_the_page_says_so() {
    let lab = Lab::new();
    log(&lab).append(attempt("other", 1)).unwrap();
    lab.agent("report --out new/page.HTML --sandbox box --since 1h").run().ok();
    let page = fs::read_to_string(lab.path("new/page.HTML")).unwrap();
    assert!(page.contains("There are no events") && page.contains("<code>box</code>"), "{page}");
}
