//! Variables and indexing.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, ExprMethodCall, UnOp};

use crate::analysis::bare;
use crate::body::{Binding, Rewriter, traced};

/// Methods whose result borrows from the receiver, which must then outlive the call.
const LENDING_METHODS: [&str; 8] =
    ["iter", "iter_mut", "each_ref", "each_mut", "as_slice", "chunks", "chunks_mut", "windows"];

/// How a place is reached.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// As a method's receiver, which may or may not be changed.
    Receiver,
    /// By an assignment.
    Assigned,
    /// By `&mut`. The variable is borrowed too, so rustc refuses to read it before the change is written back.
    Borrowed,
}

impl Rewriter {
    /// The `Var` that `expr` is.
    pub fn variable(&self, expr: &Expr) -> Option<Ident> {
        let (expr, is_dereferenced) = match bare(expr) {
            Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => (bare(&unary.expr), true),
            expr => (expr, false),
        };
        match (self.binding(expr)?.1, expr) {
            (Binding::Var, _) if is_dereferenced => None,
            (Binding::Var | Binding::Borrowed, Expr::Path(path)) => path.path.get_ident().cloned(),
            _ => None,
        }
    }

    /// The local that a place is a part of.
    pub fn root(&self, place: &Expr) -> Option<(Ident, Binding)> {
        match bare(place) {
            Expr::Field(field) => self.root(&field.base),
            Expr::Index(index) => self.root(&index.expr),
            Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => self.root(&unary.expr),
            _ => self.binding(place),
        }
    }

    pub fn index(&mut self, index: &Expr) -> TokenStream {
        match index {
            // The elements of an array have one type.
            Expr::Array(array) => {
                let items: Vec<TokenStream> =
                    array.elems.iter().map(|item| traced(item.span(), self.expr(item))).collect();
                quote_spanned!(array.span()=> [#(#items),*])
            }
            _ => self.expr(index).into_token_stream(),
        }
    }

    pub fn place(&mut self, place: &Expr, usage: Use) -> TokenStream {
        let span = place.span();
        if let Some(name) = self.variable(place) {
            let method = Ident::new(if usage == Use::Borrowed { "edit" } else { "__lend" }, span);
            return quote_spanned!(span=> (*#name.#method()));
        }
        match bare(place) {
            Expr::Field(field) => {
                let (base, member) = (self.place(&field.base, usage), &field.member);
                quote_spanned!(span=> #base.#member)
            }
            Expr::Index(index) => {
                let method = Ident::new(if usage == Use::Receiver { "__receiver" } else { "__at_mut" }, span);
                let (base, index) = (self.place(&index.expr, usage), self.index(&index.index));
                quote_spanned!(span=> (*#base.#method(#index)))
            }
            Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => {
                let reference = self.expr(&unary.expr);
                quote_spanned!(span=> (*#reference))
            }
            _ => {
                let value = self.expr(place);
                quote_spanned!(span=> (#value))
            }
        }
    }

    /// Rewrites what reads or borrows a variable or an element, and plain assignment.
    pub fn access(&mut self, expr: &Expr) -> Option<TokenStream> {
        let span = expr.span();
        if let Some(name) = self.variable(expr) {
            return Some(match self.binding(expr) {
                Some((_, Binding::Borrowed)) => quote_spanned!(span=> &mut *#name.edit()),
                _ => quote_spanned!(span=> #name.get()),
            });
        }
        match expr {
            Expr::Index(index) => {
                let (base, index) = (self.base(&index.expr), self.index(&index.index));
                Some(quote_spanned!(span=> *(#base).__at(#index)))
            }
            Expr::Field(field) if self.variable(&field.base).is_some() => {
                let (base, member) = (self.base(&field.base), &field.member);
                Some(quote_spanned!(span=> #base.#member))
            }
            Expr::Reference(reference) if reference.mutability.is_some() => {
                let place = self.place(&reference.expr, Use::Borrowed);
                Some(quote_spanned!(span=> &mut #place))
            }
            Expr::MethodCall(call) => self.method_call(call),
            Expr::Assign(assignment) => Some(self.assignment(&assignment.left, None, &assignment.right)),
            _ => None,
        }
    }

    /// What a field or an element is read from.
    fn base(&mut self, base: &Expr) -> TokenStream {
        match self.variable(base) {
            Some(name) => quote_spanned!(base.span()=> #name.get()),
            None => self.expr(base).into_token_stream(),
        }
    }

    fn method_call(&mut self, call: &ExprMethodCall) -> Option<TokenStream> {
        if !matches!(self.root(&call.receiver)?.1, Binding::Var | Binding::Borrowed) {
            return None;
        }
        let (receiver, result) = (self.place(&call.receiver, Use::Receiver), self.fresh("result"));
        let arguments: Vec<Expr> = call.args.iter().map(|argument| self.expr(argument)).collect();
        let ExprMethodCall { method, turbofish, .. } = call;
        let call = quote_spanned!(method.span()=> #receiver.#method #turbofish(#(#arguments),*));
        // The `let` ends the loan, so the rest of the expression sees what the method changed.
        Some(if LENDING_METHODS.iter().any(|name| method == name) {
            call
        } else {
            quote!({ let #result = #call; #result })
        })
    }
}
