use std::assert_matches;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::operator::{ApproveError, Review};
use crate::warrant::{Gate, Grant};

fn key(n: u8) -> SigningKey {
    SigningKey::from_bytes(&[n; 32])
}

/// A holder that may `read` payments, and `restart` once two of the approvers 11, 12 and 13 agree.
fn provisioned() -> (TempDir, Holder) {
    let dir = TempDir::new().unwrap();
    let holder = Holder::create(Files::in_dir(dir.path())).unwrap();
    holder.install(&grant().mint(&key(1), &holder.public_key()).unwrap()).unwrap();
    (dir, holder)
}

fn grant() -> Grant {
    let approvers = [11, 12, 13].map(|n| key(n).public_key()).into();
    Grant {
        capabilities: r#"{"read": {"service": "payments"}, "restart": {}}"#.parse().unwrap(),
        gate: Some(Gate { tools: ["restart".into()].into(), approvers, threshold: 2 }),
        ttl: Duration::from_secs(600),
        terminal: false,
    }
}

/// The envelope of the signed call, or its refusal.
fn call(holder: &Holder, tool: &str, arguments: Value) -> Result<Value, Box<Refusal>> {
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}});
    let signed = holder.sign(body.to_string().as_bytes(), Check::Local)?.unwrap();
    Ok(serde_json::from_slice::<Value>(&signed.body).unwrap()["params"]["_meta"]["tenuo"].take())
}

fn approve(holder: &Holder, approver: u8) {
    let (record, key) = (holder.approvals.pending().remove(0), key(approver));
    let review = Review::new(record, &[self::key(1).public_key()], &key).unwrap();
    holder.approvals.install(review.sign("test", Duration::from_secs(60)).unwrap().as_bytes()).unwrap();
}

#[test]
fn a_refusal_says_what_the_warrant_allows() {
    let (_dir, holder) = provisioned();
    assert!(call(&holder, "read", json!({"service": "payments"})).is_ok());
    let refusal = call(&holder, "read", json!({"service": "identity"})).unwrap_err();
    assert_eq!(refusal.code, "constraint-violation");
    assert!(refusal.message.contains(r#"{"service":"payments"}"#), "{}", refusal.message);
    assert_eq!(call(&holder, "drop", json!({})).unwrap_err().code, "tool-not-authorized");
}

#[test]
fn a_call_is_held_until_enough_different_approvers_sign_and_then_goes_once() {
    let (_dir, holder) = provisioned();
    let restart = || call(&holder, "restart", json!({"n": 0.1, "note": null}));
    let got = || restart().unwrap_err().held.unwrap().got;
    assert_eq!(got(), 0);
    approve(&holder, 11);
    approve(&holder, 11);
    assert_eq!(got(), 1);
    approve(&holder, 13);
    assert!(holder.approvals.pending()[0].is_approved());
    assert!(call(&holder, "restart", json!({"n": 0.2, "note": null})).is_err());

    let racers: Vec<_> = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(restart))
            .into_iter()
            .filter_map(|racer| racer.join().unwrap().ok())
            .collect()
    });
    assert_eq!(racers.len(), 1);
    assert_eq!(racers[0]["approvals"].as_array().unwrap().len(), 2);
}

#[test]
fn an_approver_believes_nothing_that_the_record_does_not_prove() {
    let (_dir, holder) = provisioned();
    call(&holder, "restart", json!({"n": 9, "why\n": "\u{1b}[2J\u{202e}"})).unwrap_err();
    let (honest, roots, approver) = (holder.approvals.pending().remove(0), [key(1).public_key()], key(11));
    let review = |change: &dyn Fn(&mut Pending)| {
        let mut record = honest.clone();
        change(&mut record);
        Review::new(record, &roots, &approver).map(|review| review.to_string())
    };
    let shown = review(&|record| record.arguments = json!({"n": 1})).unwrap();
    assert!(
        shown.ends_with("argument  \"n\" = 9\nargument  \"why\\n\" = \"\\u001b[2J\\u{202e}\""),
        "{shown}"
    );

    assert!(matches!(
        review(&|it| drop(it.request.args.insert("n".into(), 1.into()))),
        Err(ApproveError::Altered)
    ));
    assert_matches!(review(&|it| it.request.min_approvals = 3), Err(ApproveError::Altered));
    assert_matches!(review(&|it| it.request_hash = "00".repeat(32)), Err(ApproveError::Altered));
    let self_made = grant().mint(&key(9), &holder.public_key()).unwrap();
    assert_matches!(review(&|it| it.warrant = self_made.encoded().into()), Err(ApproveError::Untrusted(_)));
    assert_matches!(Review::new(honest, &roots, &key(14)), Err(ApproveError::NotApprover(_)));
}

#[test]
fn a_record_in_tenuo_openshells_form_can_be_approved() {
    let (_dir, holder) = provisioned();
    call(&holder, "restart", json!({"n": 1})).unwrap_err();
    let mut record = json!(holder.approvals.pending()[0]);
    record.as_object_mut().unwrap().retain(|key, _| key != "version" && key != "approved_by");
    let listed = crate::operator::parse_listing(&format!("[{record:#}]")).unwrap();
    let record = crate::operator::choose(listed, None).unwrap();
    assert!(Review::new(record, &[key(1).public_key()], &key(11)).is_ok());
}

#[test]
fn waiting_calls_are_bounded_and_end_with_their_warrant() {
    let (_dir, holder) = provisioned();
    for n in 0..approvals::MAX_PENDING + 3 {
        call(&holder, "restart", json!({ "n": n })).unwrap_err();
    }
    assert_eq!(holder.approvals.pending().len(), approvals::MAX_PENDING);
    holder.install(&grant().mint(&key(1), &holder.public_key()).unwrap()).unwrap();
    assert!(holder.approvals.pending().is_empty());
}

#[test]
fn a_warrant_for_another_key_leaves_the_old_one_in_place() {
    let (_dir, holder) = provisioned();
    let other = grant().mint(&key(1), &key(5).public_key()).unwrap();
    assert_matches!(holder.install(&other), Err(WarrantError::OtherHolder { .. }));
    assert!(call(&holder, "read", json!({"service": "payments"})).is_ok());
}

#[test]
fn only_a_request_has_an_id_to_answer() {
    let id = |body: &'static str| Refusal::id_of(body.as_bytes());
    assert_eq!(
        id(r#"{"id": 18446744073709551617, "method": "x", "a": 1, "a": 2}"#),
        Some("18446744073709551617")
    );
    for body in [r#"{"id": 1, "result": {}}"#, r#"{"method": "x"}"#, r#"[1, "x"]"#, "{"] {
        assert_eq!(id(body), None, "{body}");
    }
}
