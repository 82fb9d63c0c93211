//! Which number literals a proof covers exactly.
//!
//! A proof signs an `i64` or an `f64`, and the server gets the literal. Many literals round to one
//! `f64`, so only the one decimal value that stands for it is accepted, in any spelling.

/// The number literals in valid JSON.
pub fn literals(json: &str) -> impl Iterator<Item = &str> {
    let bytes = json.as_bytes();
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let start = at;
            at += 1;
            match bytes.get(start)? {
                b'"' => {
                    while *bytes.get(at)? != b'"' {
                        at += if bytes[at] == b'\\' { 2 } else { 1 };
                    }
                    at += 1;
                }
                b'-' | b'0'..=b'9' => {
                    at += bytes[at..].iter().take_while(|b| b"0123456789+-.eE".contains(b)).count();
                    return Some(&json[start..at]);
                }
                _ => {}
            }
        }
    })
}

pub fn is_pinned(literal: &str) -> bool {
    if !literal.contains(['.', 'e', 'E']) {
        return literal.parse::<i64>().is_ok();
    }
    let Some(value) = literal.parse::<f64>().ok().filter(|value| value.is_finite()) else { return false };
    // Tenuo signs a whole float as the integer that it equals.
    let whole = value.fract() == 0.0 && (i64::MIN as f64..-(i64::MIN as f64)).contains(&value);
    let signed = if whole { (value as i64).to_string() } else { serde_json::Value::from(value).to_string() };
    decimal(literal).is_some_and(|written| Some(written) == decimal(&signed))
}

/// The significant digits of a literal's magnitude, and the power of ten that they are multiplied by.
fn decimal(literal: &str) -> Option<(String, i64)> {
    let (mantissa, exponent) = literal.split_once(['e', 'E']).unwrap_or((literal, "0"));
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [integer.trim_start_matches('-'), fraction].concat();
    let trimmed = digits.trim_end_matches('0');
    let shift = (digits.len() - trimmed.len()) as i64 - fraction.len() as i64;
    Some(match trimmed.trim_start_matches('0') {
        "" => (String::new(), 0),
        significant => (significant.into(), exponent.parse::<i64>().ok()?.checked_add(shift)?),
    })
}
