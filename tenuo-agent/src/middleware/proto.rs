//! The messages, servers and clients generated from `proto/middleware.proto`.

#![allow(clippy::large_enum_variant, clippy::result_large_err, reason = "generated code")]

tonic::include_proto!("openshell.middleware.v1");
