//! A mistake in a kernel is a compile error at the user's own token. `TRYBUILD=overwrite` records new messages.

#[test]
fn mistakes_are_compile_errors() {
    trybuild::TestCases::new().compile_fail("tests/mistakes/*.rs");
}
