//! The standard macros that assert, panic and print.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Expr, Lit, LitStr, Macro, Token, parse_quote_spanned};

use crate::analysis::{is_panic, std_macro_name};
use crate::body::Rewriter;
use crate::code;

/// A template with only `{}` and `{:.N}`, and an expression for each.
#[derive(Default)]
struct Message {
    template: String,
    arguments: Vec<Expr>,
    /// Computes the arguments first, where the template takes them twice or in another order than they are written.
    setup: TokenStream,
}

impl Message {
    fn text(text: &str) -> Self {
        Self { template: text.replace('{', "{{").replace('}', "}}"), ..Self::default() }
    }

    /// Reads the arguments of `format!`.
    fn parse(input: &[Expr]) -> syn::Result<Option<Self>> {
        let (literal, given) = match input {
            [] => return Ok(None),
            [Expr::Lit(syn::ExprLit { lit: Lit::Str(literal), .. }), given @ ..] => (literal, given),
            [other, ..] => return Err(syn::Error::new_spanned(other, "expected a string literal")),
        };
        let refuse = |message: String| syn::Error::new_spanned(literal, message);
        let (text, mut message, mut next) = (literal.value(), Self::default(), 0..);
        let value = |given: &Expr| if let Expr::Assign(named) = given { (*named.right).clone() } else { given.clone() };
        // For each given argument that the template takes, its position and its place in the message.
        let (mut rest, mut taken) = (text.as_str(), Vec::new());
        while let Some((before, after)) = rest.split_once('{') {
            message.template.extend([before, "{"]);
            if let Some(after) = after.strip_prefix('{') {
                message.template.push('{');
                rest = after;
                continue;
            }
            let (inside, after) = after.split_once('}').ok_or_else(|| refuse("this has a `{` with no `}`".into()))?;
            let (name, spec) = inside.split_once(':').unwrap_or((inside, ""));
            match spec.trim_end_matches('?') {
                "" => {}
                spec if spec.strip_prefix('.').is_some_and(|digits| digits.parse::<u8>().is_ok()) => {
                    message.template.extend([":", spec]);
                }
                _ => return Err(refuse(format!("a kernel formats with `{{}}` and `{{:.N}}`, and not `{{:{spec}}}`"))),
            }
            let is_named =
                |given: &Expr| matches!(given, Expr::Assign(named) if named.left.to_token_stream().to_string() == name);
            let position =
                if name.is_empty() { next.next() } else { name.parse().ok().or(given.iter().position(is_named)) };
            let argument = match position.map(|position| (given.get(position), position)) {
                None => Expr::Path(LitStr::new(name, literal.span()).parse()?),
                Some((None, _)) => return Err(refuse("this has more placeholders than arguments".into())),
                Some((Some(argument), position)) => {
                    taken.push((position, message.arguments.len()));
                    value(argument)
                }
            };
            message.arguments.push(argument);
            message.template.push('}');
            rest = after;
        }
        message.template += rest;
        if let Some(unused) = (0..given.len()).find(|&at| taken.iter().all(|&(position, _)| position != at)) {
            return Err(syn::Error::new_spanned(&given[unused], "this argument is never used"));
        }
        if !taken.iter().map(|&(position, _)| position).eq(0..given.len()) {
            let name = |position: usize| format_ident!("__mosaic_shown{position}");
            let (names, values) = ((0..given.len()).map(name), given.iter().map(value));
            message.setup = quote!(#(let #names = &(#values);)*);
            for (name, at) in taken.into_iter().map(|(position, at)| (name(position), at)) {
                message.arguments[at] = parse_quote_spanned!(message.arguments[at].span()=> *#name);
            }
        }
        Ok(Some(message))
    }

    /// A call of `function` with `first`, the template and the arguments.
    fn call(&self, span: Span, function: TokenStream, first: Option<TokenStream>) -> Expr {
        let (Self { template, arguments, setup }, first) = (self, first.into_iter());
        parse_quote_spanned!(span=> { #setup #function(#(#first,)* #template, &[#(&(#arguments)),*]) })
    }

    /// Fails with this message unless `condition` holds.
    fn check(&self, span: Span, condition: TokenStream) -> Expr {
        let check = |condition| self.call(span, code!(span, api => #api::check), Some(condition));
        if self.arguments.iter().all(|argument| matches!(argument, Expr::Path(_))) {
            check(condition)
        } else {
            // As in Rust, the arguments are computed only on failure. Those for a tile's elements always are.
            let (failure, trusted) =
                (check(quote!(__mosaic_holds)), code!(span, api => #api::Assertion::is_known_to_hold));
            parse_quote_spanned!(span=> { let __mosaic_holds = #condition; if !#trusted(__mosaic_holds) #failure })
        }
    }
}

impl Rewriter {
    pub fn is_std_macro(&self, call: &Macro) -> bool {
        let name = std_macro_name(call).unwrap_or_default();
        let name = name.trim_start_matches("debug_");
        is_panic(call) || matches!(name, "assert" | "assert_eq" | "assert_ne" | "print" | "println")
    }

    pub fn std_macro(&mut self, call: &Macro) -> Option<TokenStream> {
        if !self.is_std_macro(call) {
            return None;
        }
        let code = self
            .desugared(call)
            .map_or_else(syn::Error::into_compile_error, |code| self.expr(&code).into_token_stream());
        let abandon = self.abandon();
        Some(match std_macro_name(call)? {
            _ if is_panic(call) => quote!({ #code; #abandon }),
            name if name.starts_with("debug_") => quote!(if ::core::cfg!(debug_assertions) { #code }),
            _ => code,
        })
    }

    fn desugared(&mut self, call: &Macro) -> syn::Result<Expr> {
        let (span, name) = (call.path.span(), std_macro_name(call).unwrap_or_default());
        let input: Vec<Expr> =
            call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated)?.into_iter().collect();
        Ok(match (name.trim_start_matches("debug_"), input.as_slice()) {
            ("assert", [condition, message @ ..]) => {
                let default = || Message::text(&format!("assertion failed: {}", condition.to_token_stream()));
                Message::parse(message)?.unwrap_or_else(default).check(span, condition.to_token_stream())
            }
            (name @ ("assert_eq" | "assert_ne"), [left, right, message @ ..]) => {
                let operator = if name == "assert_eq" { quote!(==) } else { quote!(!=) };
                let (first, second) = (self.fresh("left"), self.fresh("right"));
                let mut message = Message::parse(message)?.unwrap_or_else(|| {
                    Message::text(&format!("assertion failed: {} {operator} {}", quote!(#left), quote!(#right)))
                });
                message.template += " (left: {}, right: {})";
                message.arguments.extend([&first, &second].map(|name| parse_quote_spanned!(span=> #name)));
                let check = message.check(span, quote::quote_spanned!(span=> #first #operator #second));
                parse_quote_spanned!(span=> { let (#first, #second) = (#left, #right); #check })
            }
            ("assert" | "assert_eq" | "assert_ne", _) => return Err(syn::Error::new(span, "too few arguments")),
            ("print" | "println", message) => {
                let mut message = Message::parse(message)?.unwrap_or_default();
                message.template.extend((name == "println").then_some('\n'));
                message.call(span, code!(span, api => #api::print), None)
            }
            (_, message) => {
                let message =
                    Message::parse(message)?.unwrap_or_else(|| Message::text(&format!("reached `{name}!()`")));
                message.call(span, code!(span, api => #api::check), Some(quote!(false)))
            }
        })
    }
}
