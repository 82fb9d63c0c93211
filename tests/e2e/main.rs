//! End-to-end tests: the built binary, the real kernel and clients that we did not write.
//!
//! Run them with `cargo xtask test`, which gets their tools and the privileges that they need.

mod agent;
mod audit;
mod cli;
mod demo;
mod dist;
mod engines;
mod exec;
mod fence;
mod fuzz;
mod holder;
mod hostile;
mod kernel;
mod kubernetes;
mod layers;
mod manual;
mod middleware;
mod operations;
mod preflight;
mod proof;
mod real_openshell;
mod saved;
mod stored;
