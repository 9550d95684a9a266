//! The attributes of Mosaic's kernel language. Use them through the crate `mosaic`.
//!
//! They keep the user's tokens and spans, and rewrite only what Rust cannot overload, into calls to the builder.

mod analysis;
mod assignment;
mod body;
mod control;
mod format;
mod items;
mod macros;
mod matching;
mod names;
mod places;
mod statements;
mod twin;
mod types;
mod uses;

use proc_macro::TokenStream;

/// Makes a function a GPU kernel.
///
/// The function then takes only its `#[comptime]` parameters, and returns the traced `KernelDef`. The options
/// `threads = ..` and `cluster = ..` fix the sizes of a block and of a cluster, and `resident = ..` budgets
/// registers for that many blocks on an SM. `stages = ..` sets the depth of its pipelined loops. They may use those parameters.
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |item| items::kernel(options.into(), syn::parse2(item)?))
}

/// Lets kernels use a function, a struct, or the functions of an `impl` block or a trait.
///
/// A number's type in a signature or a field, such as `f32`, becomes a run-time `Val<f32>` unless it is marked
/// `#[comptime]`. A function is traced anew wherever it is called.
///
/// On a struct, `host = Name` also defines its twin for the host, which a launch can pass for it. That needs the crate `mosaic`.
#[proc_macro_attribute]
pub fn device(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |item| items::device(options.into(), syn::parse2(item)?))
}

/// On an error it gives the input back too, so that an editor can still complete and navigate in it.
fn expand(
    item: TokenStream,
    rewrite: impl FnOnce(proc_macro2::TokenStream) -> syn::Result<proc_macro2::TokenStream>,
) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    rewrite(item.clone()).unwrap_or_else(|error| error.into_compile_error().into_iter().chain(item).collect()).into()
}

/// Like `quote_spanned!`, with `#api` standing for the path of what expansions call.
macro_rules! code {
    ($span:expr, $api:ident => $($tokens:tt)*) => {{
        let span: proc_macro2::Span = $span;
        let $api = quote::quote_spanned!(span=> ::mosaic::__private);
        quote::quote_spanned!(span=> $($tokens)*)
    }};
}
use code;
