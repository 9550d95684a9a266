//! Makes a test of each Rust sample in the manual.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

pages! {
    readme "../README.md"
    getting_started "../docs/getting-started.md"
    dsl "../docs/dsl.md"
    runtime "../docs/runtime.md"
    command_buffers "../docs/command-buffers.md"
    autotuning "../docs/autotuning.md"
    profiling "../docs/profiling.md"
}
