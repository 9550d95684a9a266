//! This crate is only its build script.
