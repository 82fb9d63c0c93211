//! One endpoint of a rule, with its patterns compiled.

use globset::{GlobBuilder, GlobMatcher};

use super::Caller;
use super::target::Target;
use super::validate::Unenforceable;
use crate::mcp::TOOLS_CALL;
use crate::openshell::glob::BinaryGlob;
use crate::openshell::policy::{
    Access, Endpoint, Matcher, ParamMatcher, Protocol, RequestMatch, Rule, Section,
};

#[derive(Debug)]
pub(super) struct Route {
    pub rule: String,
    pub endpoint: Endpoint,
    binaries: Vec<BinaryGlob>,
    path: Pattern,
    pub allow: Vec<Case>,
    pub deny: Vec<Case>,
}

/// One allow or deny rule.
#[derive(Debug)]
pub(super) enum Case {
    Rest { method: String, path: Pattern, query: Vec<(String, Words)> },
    Mcp { method: Words, tool: Option<Words> },
}

impl Route {
    pub fn compile(key: &str, rule: &Rule, endpoint: &Section<Endpoint>) -> Result<Self, Unenforceable> {
        let at = |line| move |error: globset::Error| Unenforceable::at(line, error);
        let case = |written: &Section<RequestMatch>| {
            Case::compile(written, &endpoint.protocol).map_err(at(written.line()))
        };
        let methods: &[&str] = match endpoint.access {
            Access::ReadOnly => &["GET", "HEAD", "OPTIONS"],
            Access::ReadWrite => &["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH"],
            Access::Full => &["*"],
            Access::None | Access::Other(_) => &[],
        };
        let presets = methods
            .iter()
            .map(|&method| Ok(Case::Rest { method: method.into(), path: Pattern::Any, query: Vec::new() }));
        Ok(Self {
            rule: key.into(),
            binaries: rule.binaries.iter().map(|binary| binary.path.clone()).collect(),
            path: Pattern::new(&endpoint.path).map_err(at(endpoint.line_of("path")))?,
            allow: presets
                .chain(endpoint.rules.iter().map(|rule| case(&rule.allow)))
                .collect::<Result<_, _>>()?,
            deny: endpoint.deny_rules.iter().map(case).collect::<Result<_, _>>()?,
            endpoint: Endpoint::clone(endpoint),
        })
    }

    pub fn serves(&self, caller: &Caller) -> bool {
        self.binaries.iter().any(|binary| caller.names.iter().any(|name| binary.matches(name)))
    }

    pub fn covers(&self, path: &str) -> bool {
        self.path.matches(path)
    }

    /// Of the endpoints that cover a path, the one with the most of these says how it is inspected.
    pub fn specificity(&self) -> usize {
        self.endpoint.path.chars().filter(|&c| c != '*').count()
    }
}

impl Case {
    fn compile(written: &RequestMatch, protocol: &Protocol) -> Result<Self, globset::Error> {
        if *protocol != Protocol::Mcp {
            let query =
                written.query.iter().map(|(name, values)| Ok((name.clone(), Words::new(values.globs())?)));
            let (path, query) = (Pattern::new(&written.path)?, query.collect::<Result<_, _>>()?);
            return Ok(Self::Rest { method: written.method.clone(), path, query });
        }
        let tool = tool_of(written).map(|tool| Words::new(tool.globs())).transpose()?;
        let method = match written.method.as_str() {
            "" if tool.is_some() => TOOLS_CALL,
            "" => "**",
            method => method,
        };
        Ok(Self::Mcp { method: Words::new(&[method.into()])?, tool })
    }

    /// A parameter that is repeated must match in every value to be allowed, and in one to be denied.
    pub fn matches_rest(&self, asked: &str, target: &Target, every_value: bool) -> bool {
        let Self::Rest { method, path, query } = self else { return false };
        let is = |name: &str| method.eq_ignore_ascii_case(name);
        let parameter = |(name, words): &(String, Words)| {
            let values = target.values(name);
            let matching = values.iter().filter(|value| words.matches(value)).count();
            matching > 0 && (!every_value || matching == values.len())
        };
        (is("*") || is(asked) || (is("GET") && asked.eq_ignore_ascii_case("HEAD")))
            && path.matches(target.path())
            && query.iter().all(parameter)
    }

    pub fn matches_mcp(&self, asked: &str, name: Option<&str>) -> bool {
        let Self::Mcp { method, tool } = self else { return false };
        method.matches(asked) && tool.as_ref().is_none_or(|tool| name.is_some_and(|name| tool.matches(name)))
    }

    pub fn names_tools(&self) -> bool {
        matches!(self, Self::Mcp { tool: Some(_), .. })
    }
}

pub(super) fn allows_known_methods(endpoint: &Endpoint) -> bool {
    endpoint.mcp.as_ref().is_some_and(|mcp| mcp.allow_all_known_mcp_methods == Some(true))
}

/// `tool`, or its longer spelling `params.name`.
pub(super) fn tool_of(written: &RequestMatch) -> Option<&Matcher> {
    match written.params.get("name") {
        Some(ParamMatcher::Value(name)) => Some(name),
        _ => written.tool.as_ref(),
    }
}

/// A glob in which `*` stops at `/`.
#[derive(Debug)]
pub(super) enum Pattern {
    Any,
    /// Needs no compiling, which is most of a policy's cost at start.
    Literal(String),
    Glob(GlobMatcher),
}

impl Pattern {
    fn new(text: &str) -> Result<Self, globset::Error> {
        Ok(match text {
            "" | "**" => Self::Any,
            _ if !text.contains(['*', '?', '[', '{', '\\']) => Self::Literal(text.into()),
            _ => Self::Glob(GlobBuilder::new(text).literal_separator(true).build()?.compile_matcher()),
        })
    }

    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Literal(literal) => literal == text,
            Self::Glob(glob) => glob.is_match(text),
        }
    }
}

/// Globs for a query value, a method or a tool. As in OpenShell, `*` stops at `.` and not at `/`.
#[derive(Debug)]
pub(super) struct Words(Vec<Pattern>);

impl Words {
    fn new(globs: &[String]) -> Result<Self, globset::Error> {
        let pattern = |glob: &String| match glob.as_str() {
            "" => Ok(Pattern::Literal(String::new())),
            glob => Pattern::new(&Self::as_path(glob)),
        };
        globs.iter().map(pattern).collect::<Result<_, _>>().map(Self)
    }

    fn matches(&self, word: &str) -> bool {
        let path = Self::as_path(word);
        self.0.iter().any(|pattern| pattern.matches(&path))
    }

    /// Swaps the two separators, so that no two words become one.
    fn as_path(word: &str) -> String {
        let swap = |c| match c {
            '.' => '/',
            '/' => '.',
            c => c,
        };
        word.chars().map(swap).collect()
    }
}
