//! Keeps text from a sandbox or a user from acting on the terminal or log that shows it.

use std::error::Error;
use std::fmt::{self, Write};

/// Shows text on one line, with control, invisible and direction-changing characters escaped.
#[derive(Clone, Copy, Debug)]
pub struct Printable<T>(pub T);

impl<T: fmt::Display> fmt::Display for Printable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = String::new();
        for c in self.0.to_string().chars() {
            match c {
                '"' | '\'' | '\\' => shown.push(c),
                _ => write!(shown, "{}", c.escape_debug())?,
            }
        }
        f.pad(&shown)
    }
}

/// Shows JSON with those same characters escaped in JSON's way, so that its value stays the same.
pub struct PrintableJson<'a>(pub &'a str);

impl fmt::Display for PrintableJson<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_ascii() && memchr::memchr2(b'\r', 0x7f, self.0.as_bytes()).is_none() {
            return f.write_str(self.0);
        }
        // Below the space, valid JSON holds only white space.
        self.0.chars().filter(|&c| c != '\r').try_for_each(|c| {
            match c < '\x7f' || c.escape_debug().len() == 1 {
                true => f.write_char(c),
                false => c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(f, "\\u{unit:04x}")),
            }
        })
    }
}

/// Shows an error and its causes on one line, for a log.
pub fn error_chain(error: &(dyn Error + 'static)) -> Printable<String> {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    Printable(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_act_on() {
        let shown = Printable("a\x1b[2J\r\n\u{202e}\u{9b}\u{200b}").to_string();
        assert_eq!(shown, r"a\u{1b}[2J\r\n\u{202e}\u{9b}\u{200b}");
    }

    proptest::proptest! {
        #[test]
        fn json_keeps_its_value(text in proptest::collection::vec(proptest::char::any(), 0..20)) {
            let value = serde_json::json!(String::from_iter(text));
            let shown = PrintableJson(&value.to_string()).to_string();
            assert_eq!(Printable(&shown).to_string(), shown);
            assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap(), value);
        }
    }

    #[test]
    fn leaves_ordinary_text_alone() {
        let text = r#"Zoë's "日本語" C:\tmp"#;
        assert_eq!(Printable(text).to_string(), text);
    }
}
