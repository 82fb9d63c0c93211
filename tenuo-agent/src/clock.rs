//! The wall clock, in the unit that warrants, tokens and receipts use.

/// Seconds since 1970.
pub fn unix_now() -> i64 {
    chrono::Utc::now().timestamp()
}

/// A time as RFC 3339, or as its number if no calendar holds it.
pub fn rfc3339(unix: i64) -> String {
    chrono::DateTime::from_timestamp(unix, 0)
        .map_or_else(|| unix.to_string(), |time| time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true))
}
