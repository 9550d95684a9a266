/// The broad cause of a failure, which says who can mend it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The program or an argument is wrong.
    InvalidInput,
    /// The request makes sense, but is more than the GPU or the compiler allows.
    Limit,
    /// The request makes sense, but the target or Mosaic has no way to do it.
    Unsupported,
    /// A check failed or the hardware faulted while the program ran.
    Fault,
    /// The driver, a tool or the operating system failed or is missing.
    Environment,
    /// A bug in Mosaic or in a library beneath it.
    Internal,
    /// The host ended the call early, as Python does for Ctrl-C.
    Interrupted,
}
