//! `=` and its compound forms.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{BinOp, Expr, ExprBinary, Token, UnOp};

use crate::analysis::bare;
use crate::body::{Binding, Rewriter, error, traced};
use crate::code;
use crate::places::Use;

impl Rewriter {
    pub fn compound_assignment(&mut self, binary: &ExprBinary) -> Option<TokenStream> {
        let text = binary.op.to_token_stream().to_string();
        let operator: BinOp = syn::parse2(respanned(text.strip_suffix('=')?.parse().ok()?, binary.op.span())).ok()?;
        Some(self.assignment(&binary.left, Some(operator), &binary.right))
    }

    /// The value is computed before the place, as in Rust.
    pub fn assignment(&mut self, place: &Expr, operator: Option<BinOp>, value: &Expr) -> TokenStream {
        let name = self.fresh_at("value", value.span());
        let (value, store) = (self.expr(value), self.store(place, operator, &name));
        quote!({ let #name = #value; #store; })
    }

    fn store(&mut self, place: &Expr, operator: Option<BinOp>, value: &Ident) -> TokenStream {
        let (span, old) = (place.span(), self.fresh("old"));
        if let Some(name) = self.variable(place) {
            let current = operator.map(|operator| quote_spanned!(span=> #name.get() #operator));
            return quote_spanned!(span=> #name.set(#current #value));
        }
        let mut stores = TokenStream::new();
        if let Some(pattern) = operator.is_none().then(|| self.destructuring(place, &mut stores)).flatten() {
            return quote_spanned!(span=> let #pattern = #value #stores);
        }
        match (bare(place), self.root(place)) {
            (_, Some((name, Binding::Comptime(birthplace)))) => {
                let (name, new) = (name.to_string(), operator.map(|operator| quote!(#place #operator)));
                quote_spanned!(span=> #birthplace.check_assignment(#name); #place = #new #value)
            }
            // rustc refuses this, unless it is the one assignment to a `let` that had no value.
            (Expr::Path(path), _) if !path.path.is_ident("self") => {
                let current = operator.map(|operator| quote!(#place #operator));
                quote_spanned!(span=> #place = #current #value)
            }
            (Expr::Index(element), _) => {
                let (mut base, mut indices) = (element.expr.clone(), TokenStream::new());
                self.compute_indices(&mut base, &mut indices);
                let (index, at) = (self.index(&element.index), self.fresh("index"));
                let base = self.place(&base, Use::Assigned);
                let new = traced(value.span(), value);
                match operator {
                    None => quote_spanned!(span=> #indices let #at = #index; #base.__put(#at, #new)),
                    Some(operator) => {
                        quote_spanned!(span=> #indices let #at = #index; #base.__update(#at, |#old| #old #operator #value))
                    }
                }
            }
            (Expr::Path(_) | Expr::Field(_) | Expr::Unary(syn::ExprUnary { op: UnOp::Deref(_), .. }), _) => {
                let place = self.place(place, Use::Assigned);
                match operator {
                    None => code!(span, api => #api::assign(&mut #place, #value)),
                    Some(operator) => code!(span, api => #api::update(&mut #place, |#old| #old #operator #value)),
                }
            }
            _ => error(place, "a kernel cannot assign to this"),
        }
    }

    /// The pattern that a left side such as `[a, b]` stands for. `stores` gets the assignment of each part.
    fn destructuring(&mut self, left: &Expr, stores: &mut TokenStream) -> Option<TokenStream> {
        let mut part = |part: &Expr| {
            self.destructuring(part, stores).unwrap_or_else(|| {
                let name = self.fresh_at("part", part.span());
                let store = self.store(part, None, &name);
                stores.extend(quote!(; #store));
                quote!(#name)
            })
        };
        let mut list =
            |parts: &Punctuated<Expr, Token![,]>| parts.iter().map(&mut part).map(|it| quote!(#it,)).collect();
        let span = left.span();
        Some(match bare(left) {
            Expr::Infer(_) | Expr::Range(syn::ExprRange { start: None, end: None, .. }) => bare(left).to_token_stream(),
            Expr::Tuple(tuple) => {
                let parts: TokenStream = list(&tuple.elems);
                quote_spanned!(span=> (#parts))
            }
            Expr::Array(array) => {
                let parts = list(&array.elems);
                quote_spanned!(span=> [#parts])
            }
            Expr::Call(syn::ExprCall { func, args, .. }) => {
                let parts = list(args);
                quote_spanned!(span=> #func(#parts))
            }
            Expr::Struct(syn::ExprStruct { path, fields, dot2_token, .. }) => {
                let (members, parts) = (fields.iter().map(|it| &it.member), fields.iter().map(|it| part(&it.expr)));
                quote_spanned!(span=> #path { #(#members: #parts,)* #dot2_token })
            }
            _ => return None,
        })
    }

    /// Moves the indices of a place into `statements`, from left to right.
    fn compute_indices(&mut self, place: &mut Expr, statements: &mut TokenStream) {
        match place {
            Expr::Index(element) => {
                self.compute_indices(&mut element.expr, statements);
                let (index, name) = (self.index(&element.index), self.fresh_at("index", element.index.span()));
                statements.extend(quote!(let #name = #index;));
                *element.index = Expr::Verbatim(quote!(#name));
            }
            Expr::Field(syn::ExprField { base: inner, .. })
            | Expr::Paren(syn::ExprParen { expr: inner, .. })
            | Expr::Group(syn::ExprGroup { expr: inner, .. }) => self.compute_indices(inner, statements),
            _ => {}
        }
    }
}

fn respanned(tokens: TokenStream, span: proc_macro2::Span) -> TokenStream {
    let respan = |mut token: proc_macro2::TokenTree| {
        token.set_span(span);
        token
    };
    tokens.into_iter().map(respan).collect()
}
