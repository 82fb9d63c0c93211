use tenuo_agent::middleware::Gateway;
use tenuo_tests::{Lab, Page, Ran, Run};

fn check(lab: &Lab, config: &str) -> Ran {
    lab.write("etc/trust-policy.json", Page::read("policies/trust-policy.json").text);
    lab.write("etc/config.toml", config);
    lab.agent("config check --config etc/config.toml --format json").run()
}

#[test]
fn an_empty_file_and_the_example_are_valid_however_they_are_saved() {
    let (lab, example) = (Lab::new(), Page::read("policies/config.toml").text);
    for config in ["", &example, &format!("\u{feff}{}", example.replace('\n', " \r\n"))] {
        assert_eq!(check(&lab, config).ok().json()["valid"], true);
    }
}

#[test]
fn errors_point_at_the_line() {
    let lab = Lab::new();
    let [ours, other] = [(); 2].map(|()| Gateway::new(&["localhost"]).unwrap());
    lab.write("etc/server.pem", &ours.credentials().certificate_pem);
    lab.write("etc/other.key", &other.credentials().key_pem);
    let tls =
        "openshell_jwt_public_key = 'gateway.pem'\nopenshell_gateway_id = 'x'\npolicy = 'trust-policy.json'";
    let mismatch = format!("[middleware]\ntls_key = 'other.key'\ntls_cert = 'server.pem'\n{tls}");
    let limited = Page::read("policies/trust-policy.json").text;
    lab.write(
        "etc/limited.json",
        limited.replacen(r#""trusted_roots""#, r#""max_result_bytes": 9, "trusted_roots""#, 1),
    );
    for (config, line, cause) in [
        ("\n[middleware]\ninsecure_dev = true\npolicy = 'limited.json'", 2, "--evaluate-results"),
        ("mode = 'audit'\ngate = strict", 2, "quoted"),
        ("\n\nmood = 'audit'", 3, "unknown field `mood`"),
        ("\nmode = 'watch'", 2, "`enforce`"),
        ("\nevents_budget_mib = 0", 2, "nonzero"),
        ("[middleware]\n\nlisten = 'localhost'", 3, "socket address"),
        ("[discovery]\ndocker = ['tcp://host:2375']", 2, "not a local socket"),
        ("\nuser = 'root'", 2, "other than root"),
        ("\n[openshell]\nuser = 'no-such-account'", 2, "names no account"),
        ("\n\n[publish]", 3, "needs redis_url"),
        ("\n[middleware]\npolicy = 'trust-policy.json'", 2, "--tls-cert"),
        ("[middleware]\r\ninsecure_dev = true\r\npolicy = 'missing.json'", 3, "etc/missing.json"),
        (&mismatch, 3, "cannot use the TLS certificate"),
    ] {
        let ran = check(&lab, config).expect_status(2);
        assert!(
            ran.stderr.contains(&format!("line {line}")) && ran.stderr.contains(cause),
            "{config}\n{ran}"
        );
    }
}

#[test]
fn a_certificate_that_has_expired_is_a_warning() {
    let (lab, key) = (Lab::new(), rcgen::KeyPair::generate().unwrap());
    lab.write("etc/tls.key", key.serialize_pem());
    lab.write("etc/gateway.pem", tenuo::SigningKey::generate().public_key().to_pem());
    let config = "[middleware]\npolicy = 'trust-policy.json'\nallow_unsigned_policy = true\n\
        tls_cert = 'tls.pem'\ntls_key = 'tls.key'\n\
        openshell_jwt_public_key = 'gateway.pem'\nopenshell_gateway_id = 'openshell'";
    let warnings = |last_year| {
        let mut params = rcgen::CertificateParams::default();
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        lab.write("etc/tls.pem", params.self_signed(&key).unwrap().pem());
        check(&lab, config).ok().stderr
    };
    assert!(warnings(2002).contains("expired at 2002-01-01"));
    assert_eq!(warnings(4000), "");
}

#[test]
fn an_error_does_not_quote_a_password() {
    for key in ["redis_ulr", "redis_cluster_urls"] {
        let ran =
            check(&Lab::new(), &format!("[publish]\n{key} = 'rediss://:hunter2@store'")).expect_status(2);
        assert!(ran.stderr.contains("@store") && !ran.stderr.contains("hunter2"), "{ran}");
    }
}
