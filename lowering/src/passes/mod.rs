//! Passes and helpers that serve host and device code alike.

pub(crate) mod atomics;
mod attributes;
pub(crate) mod c_library;
pub(crate) mod check_access;
pub(crate) mod check_input;
pub(crate) mod check_llvm;
pub(crate) mod check_lowered;
pub(crate) mod convert;
pub(crate) mod divisions;
pub(crate) mod intrinsics;
pub(crate) mod legalize_llvm;
pub(crate) mod library_names;
pub(crate) mod normalize;
pub(crate) mod options;
pub(crate) mod outline;
mod powers;
pub(crate) mod retype;
pub(crate) mod splats;
mod supported;
pub(crate) mod vector;
pub(crate) mod views;
