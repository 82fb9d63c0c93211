//! The JSON in which an operator says what a warrant allows: tool, then argument, then constraint.

use std::collections::BTreeMap;
use std::error::Error;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tenuo::constraints::UrlSafe;
use tenuo::{
    Cidr, Constraint, ConstraintSet, ConstraintValue, Exact, NotOneOf, OneOf, Pattern, Range,
    RegexConstraint, Subpath, UrlPattern, Warrant, Wildcard,
};

/// Tools, each with the constraints on its arguments.
#[derive(Clone, Debug, Default)]
pub struct Capabilities {
    pub(super) tools: BTreeMap<String, ConstraintSet>,
    json: String,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidCapabilities {
    #[error("the capabilities are not valid JSON: {0}")]
    Json(String),
    #[error(
        r#"the capabilities must be an object of tools, like {{"read_logs": {{"service": "payments"}}}}"#
    )]
    Shape,
    #[error("{0:?} is not a usable name: it is empty, or has spaces around it")]
    Name(String),
    #[error("the constraint on `{argument}` of `{tool}` is not valid: {reason}")]
    Constraint { tool: String, argument: String, reason: String },
}

impl Capabilities {
    pub const MAX_BYTES: u64 = 256 * 1024;

    /// The document on one line.
    pub fn as_json(&self) -> &str {
        &self.json
    }

    pub fn is_empty(&self) -> bool {
        self.tools.is_empty()
    }
}

impl FromStr for Capabilities {
    type Err = InvalidCapabilities;

    fn from_str(text: &str) -> Result<Self, InvalidCapabilities> {
        // A repeated key would silently replace a constraint.
        let document =
            tenuo::parse_json_strict(text).map_err(|error| InvalidCapabilities::Json(error.to_string()))?;
        let mut tools = BTreeMap::new();
        for (tool, arguments) in
            document.as_object().filter(|it| !it.is_empty()).ok_or(InvalidCapabilities::Shape)?
        {
            let mut constraints = ConstraintSet::new();
            for (argument, written) in arguments.as_object().ok_or(InvalidCapabilities::Shape)? {
                let constraint = constraint(written).map_err(|reason| InvalidCapabilities::Constraint {
                    tool: tool.clone(),
                    argument: argument.clone(),
                    reason: reason.to_string(),
                })?;
                constraints.insert(name(argument)?, constraint);
            }
            tools.insert(name(tool)?, constraints);
        }
        Ok(Self { tools, json: document.to_string() })
    }
}

fn name(text: &str) -> Result<String, InvalidCapabilities> {
    if text.is_empty() || text.trim() != text {
        return Err(InvalidCapabilities::Name(text.into()));
    }
    Ok(text.into())
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Written {
    Exact(Value),
    OneOf(Vec<Value>),
    NotOneOf(Vec<Value>),
    Pattern(String),
    Regex(String),
    Range { min: Option<f64>, max: Option<f64> },
    Subpath(String),
    Cidr(String),
    UrlPattern(String),
    UrlSafe { allow_domains: Option<Vec<String>> },
    Wildcard(bool),
}

fn constraint(written: &Value) -> Result<Constraint, Box<dyn Error>> {
    let written = match written {
        Value::Array(_) => {
            return Err(r#"write {"one_of": [...]} for a choice, or {"exact": [...]} for a list"#.into());
        }
        Value::Object(kinds) if kinds.len() != 1 => return Err("give exactly one kind of constraint".into()),
        Value::Object(_) => Written::deserialize(written)?,
        bare => Written::Exact(bare.clone()),
    };
    let values = |list: Vec<Value>| list.iter().map(value).collect::<Result<Vec<_>, _>>();
    Ok(match written {
        Written::OneOf(list) | Written::NotOneOf(list) if list.is_empty() => {
            return Err("the list is empty".into());
        }
        Written::Range { min: None, max: None } => return Err("a range needs `min`, `max` or both".into()),
        Written::Range { min: Some(min), max: Some(max) } if min > max => {
            return Err("`min` is above `max`".into());
        }
        Written::Wildcard(false) => return Err("`wildcard` can only be true".into()),
        Written::Exact(exact) => Exact::new(value(&exact)?).into(),
        Written::OneOf(list) => OneOf::from_values(values(list)?).into(),
        Written::NotOneOf(list) => NotOneOf::from_values(values(list)?).into(),
        Written::Pattern(glob) => Pattern::new(&glob)?.into(),
        Written::Regex(regex) => RegexConstraint::new(&regex)?.into(),
        Written::Range { min, max } => Range::new(min, max)?.into(),
        Written::Subpath(root) => Subpath::new(root)?.into(),
        Written::Cidr(network) => Cidr::new(&network)?.into(),
        Written::UrlPattern(pattern) => UrlPattern::new(&pattern)?.into(),
        Written::UrlSafe { allow_domains } => {
            allow_domains.map_or_else(UrlSafe::new, UrlSafe::with_domains).into()
        }
        Written::Wildcard(true) => Wildcard::new().into(),
    })
}

/// A value as a call's argument would be read, so that `3.0` here matches `3` there.
fn value(json: &Value) -> Result<ConstraintValue, Box<dyn Error>> {
    let mut arguments = tenuo::meta_envelope::args_from_json(&json!({ "value": json }).to_string())?;
    Ok(arguments.remove("value").unwrap_or(ConstraintValue::Null))
}

/// The constraints that apply to a tool, if the warrant grants it.
pub fn constraints_on<'a>(warrant: &'a Warrant, tool: &str) -> Option<&'a ConstraintSet> {
    warrant.capabilities().and_then(|tools| tools.get(tool).or(tools.get(super::ANY)))
}

/// The arguments that a warrant allows for a tool, as an operator would write them.
pub fn allowed_arguments(warrant: &Warrant, tool: &str) -> Option<Value> {
    constraints_on(warrant, tool).map(describe).map(Value::Object)
}

/// A tool's constraints in the form in which they are written. Kinds that only Tenuo's SDKs can mint are
/// shown by their name and fields.
pub(super) fn describe(constraints: &ConstraintSet) -> Map<String, Value> {
    constraints.iter().map(|(argument, constraint)| (argument.clone(), describe_one(constraint))).collect()
}

fn describe_one(constraint: &Constraint) -> Value {
    let all = |list: &[Constraint]| list.iter().map(describe_one).collect::<Vec<_>>();
    match constraint {
        Constraint::Exact(Exact {
            value: value @ (ConstraintValue::List(_) | ConstraintValue::Object(_)),
        }) => {
            json!({ "exact": value })
        }
        Constraint::Exact(exact) => json!(exact.value),
        Constraint::OneOf(it) => json!({ "one_of": it.values }),
        Constraint::NotOneOf(it) => json!({ "not_one_of": it.excluded }),
        Constraint::Pattern(it) => json!({ "pattern": it.pattern }),
        Constraint::Regex(it) => json!({ "regex": it.pattern }),
        Constraint::Range(range) => {
            let min = range.min.map(|min| (if range.min_inclusive { "min" } else { "above" }, min));
            let max = range.max.map(|max| (if range.max_inclusive { "max" } else { "below" }, max));
            let bound = |(key, number): (&str, f64)| (key.to_owned(), json!(value(&json!(number)).ok()));
            json!({ "range": min.into_iter().chain(max).map(bound).collect::<Map<_, _>>() })
        }
        Constraint::Subpath(it) if it.case_sensitive && it.allow_equal => json!({ "subpath": it.root }),
        Constraint::Subpath(it) => json!({ "subpath": it }),
        Constraint::Cidr(it) => json!({ "cidr": it.cidr_string }),
        Constraint::UrlPattern(it) => json!({ "url_pattern": it.pattern }),
        Constraint::UrlSafe(it) => json!({ "url_safe": it }),
        Constraint::Wildcard(_) => json!({ "wildcard": true }),
        Constraint::Contains(it) => json!({ "contains": it.required }),
        Constraint::Subset(it) => json!({ "subset": it.allowed }),
        Constraint::All(it) => json!({ "all": all(&it.constraints) }),
        Constraint::Any(it) => json!({ "any": all(&it.constraints) }),
        Constraint::Not(it) => json!({ "not": describe_one(&it.constraint) }),
        Constraint::Shlex(it) => json!({ "shlex": it.allow }),
        Constraint::Cel(it) => json!({ "cel": it.expression }),
        other => json!({ "unknown": other.type_name() }),
    }
}
