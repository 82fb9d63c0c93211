//! What an operator of a host uses: bootstrap, the configuration and monitoring.

mod bootstrap;
mod config;
mod monitoring;
