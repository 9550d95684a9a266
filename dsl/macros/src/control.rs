//! Control flow. It is expanded in line, never into closures, so that arms can share what they borrow.
//!
//! Each arm and each body is a labelled block that gives an `Option`: a *landing*. A jump tells the builder where the
//! thread goes, and then breaks to the innermost landing with `None`, since nothing after it is to be traced.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Block, Expr, ExprBlock, ExprIf, Label, Lifetime, ReturnType, parse_quote_spanned};

use crate::analysis::{bare, diverges, has_jump, has_let, let_patterns};
use crate::body::{Rewriter, error, traced};
use crate::code;
use crate::names::Birth;
use crate::statements::Marks;
use crate::uses::Usage;

/// Where jumps can go from here, within one function or closure.
#[derive(Default)]
pub struct Jumps {
    landing: Option<Lifetime>,
    targets: Vec<Target>,
    /// The function's `Scope`, once a `return` has needed it.
    function: Option<Ident>,
}

/// A loop or a labelled block.
struct Target {
    label: Option<Lifetime>,
    scope: Ident,
    /// Its `Loop`.
    looping: Option<Ident>,
}

pub fn block_expr(block: &Block) -> Expr {
    Expr::Block(ExprBlock { attrs: Vec::new(), label: None, block: block.clone() })
}

impl Rewriter {
    /// Ends the tracing of the current arm or body.
    pub fn abandon(&self) -> TokenStream {
        let landing = &self.jumps.landing;
        quote!(break #landing ::core::option::Option::None)
    }

    /// Unwraps a construct's value. It has none if every way through it jumps.
    fn or_abandon(&mut self, option: TokenStream) -> TokenStream {
        let (value, abandon) = (self.fresh("value"), self.abandon());
        quote!(match #option { ::core::option::Option::Some(#value) => #value, _ => #abandon })
    }

    /// A landing around `body`, which gives `Some(finish(value))` if it gets to its end.
    fn landing(&mut self, body: &Expr, finish: impl FnOnce(&Ident) -> TokenStream) -> TokenStream {
        let label = Lifetime { apostrophe: body.span(), ident: self.fresh_at("landing", body.span()) };
        let outer = self.jumps.landing.replace(label.clone());
        let value = self.fresh_at("value", value_span(body));
        let (before, rewritten) = self.framed(false, |this| this.expr(body));
        self.jumps.landing = outer;
        if diverges(body) {
            return quote!((#label: { #(#before)* #rewritten; ::core::option::Option::None::<()> }));
        }
        let result = finish(&value);
        quote!((#label: { #(#before)* let #value = #rewritten; ::core::option::Option::Some(#result) }))
    }

    /// The body of a function or a closure. `output` is its return type, if that is not inferred, and is lifted.
    pub fn function_body(&mut self, body: &Expr, output: Option<&mut ReturnType>) -> TokenStream {
        let span = value_span(body);
        let (is_unit, is_lifted) = match output {
            Some(ReturnType::Type(_, ty)) => (false, self.types.lift_value(ty)),
            other => (other.is_some(), false),
        };
        let landing = self.landing(body, |value| match (is_unit, is_lifted) {
            (true, _) => quote_spanned!(span=> ::core::convert::identity::<()>(#value)),
            (_, true) => traced(span, value),
            _ => value.to_token_stream(),
        });
        let imports = code!(Span::call_site(), api => use #api::{At as _, AtMut as _, Put as _, Receiver as _};);
        let result = match self.jumps.function.take() {
            Some(scope) => self.scope(span, &scope, landing, diverges(body)),
            None if diverges(body) && !is_unit => quote!({ #landing; ::core::option::Option::None }),
            None => landing,
        };
        if is_unit { quote!(#imports #result;) } else { code!(span, api => #imports #api::reached(#result)) }
    }

    /// A `Scope` around a landing, which gives an `Option` of its value.
    fn scope(&mut self, span: Span, scope: &Ident, landing: TokenStream, diverges: bool) -> TokenStream {
        let value = self.fresh_at("value", span);
        let body = match diverges {
            true => quote!(#landing;),
            false => {
                quote_spanned!(span=> if let ::core::option::Option::Some(#value) = #landing { #scope.give(#value); })
            }
        };
        code!(span, api => ({ let mut #scope = #api::Scope::open(); #body #scope.close() }))
    }

    /// `if condition { then } else { otherwise }`
    pub fn branch(&mut self, condition: &Expr, then: &Expr, otherwise: &Expr) -> TokenStream {
        let (span, branch, test) = (condition.span(), self.fresh("branch"), self.operand(condition));
        let [(first, then_code), (second, otherwise_code)] = [(then, true), (otherwise, false)].map(|(arm, which)| {
            let at = value_span(arm);
            let name = self.fresh_at("arm", at);
            let landing = self.deeper(|this| this.landing(arm, |value| quote_spanned!(at=> #branch.give(#value))));
            let none = quote!(::core::option::Option::None);
            (name.clone(), quote_spanned!(span=> let #name = if #branch.enter(#which) { #landing } else { #none };))
        });
        let value = match (diverges(then), diverges(otherwise)) {
            (true, true) => self.abandon(),
            (true, _) => self.or_abandon(quote!(#second)),
            (_, true) => self.or_abandon(quote!(#first)),
            _ => self.or_abandon(code!(value_span(otherwise), api => #api::either(#first, #second))),
        };
        code!(span, api => {
            let mut #branch = #api::Branch::new(#test);
            #then_code
            #otherwise_code
            #branch.close();
            #value
        })
    }

    fn if_expr(&mut self, ExprIf { cond, then_branch, else_branch, if_token, .. }: &ExprIf) -> TokenStream {
        let (then, unit) = (block_expr(then_branch), Expr::Verbatim(quote_spanned!(if_token.span=> ())));
        let otherwise = else_branch.as_ref().map_or(&unit, |(_, arm)| arm);
        if !has_let(cond) {
            return self.branch(cond, &then, otherwise);
        }
        let (span, has_two_values) = (value_span(otherwise), !diverges(&then) && !diverges(otherwise));
        let (mark, can_jump) = (self.fresh_at("before", cond.span()), has_jump(&then));
        let (head, condition, setup, then) = self.scoped(|this| {
            let (before, condition, birth) = this.matched(&mark, false, |this| this.expr(cond));
            let Marks { before: mark, after } = this.marks(&mark, &birth, can_jump);
            let setup: Vec<_> = let_patterns(cond).iter_mut().map(|it| this.bind(it, false, &birth).all()).collect();
            (quote!(#mark #(#before)*), condition, quote!(#(#setup)* #after), this.expr(&then))
        });
        let (before, otherwise) = self.framed(false, |this| this.expr(otherwise));
        if !has_two_values {
            return quote!({ #head if #condition { #setup #then } else { #(#before)* #otherwise } });
        }
        let (arms, option) = (self.fresh_at("arms", span), quote_spanned!(span=> ::core::option::Option));
        code!(span, api => {
            let #arms = {
                #head
                if #condition {
                    #setup (#option::Some(#then), #option::None)
                } else {
                    #(#before)* (#option::None, #option::Some(#otherwise))
                }
            };
            #api::reached(#api::either(#arms.0, #arms.1))
        })
    }

    /// Calls `body` with the names of a loop's `Scope` and `Loop`, while jumps can go there.
    fn in_loop(
        &mut self,
        label: &Option<Label>,
        body: impl FnOnce(&mut Self, &Ident, &Ident) -> TokenStream,
    ) -> TokenStream {
        let (scope, looping) = (self.fresh("scope"), self.fresh("looping"));
        let label = label.as_ref().map(|label| label.name.clone());
        self.jumps.targets.push(Target { label, scope: scope.clone(), looping: Some(looping.clone()) });
        let code = self.deeper(|this| body(this, &scope, &looping));
        self.jumps.targets.pop();
        code
    }

    fn round(&mut self, body: &Expr) -> TokenStream {
        self.landing(body, |value| quote_spanned!(value.span()=> ::core::convert::identity::<()>(#value)))
    }

    fn for_loop(&mut self, looping: &syn::ExprForLoop) -> TokenStream {
        let (span, mut pattern, body) = (looping.expr.span(), (*looping.pat).clone(), block_expr(&looping.body));
        let [state, item, borrowed, mark] = ["items", "item", "borrowed", "before"].map(|stem| self.fresh(stem));
        let (before, items, birth) =
            self.matched(&mark, false, |this| this.expr_as(&looping.expr, Usage::Taken { moves: true }));
        let is_range = matches!(bare(&looping.expr), Expr::Range(_));
        let (can_jump, place) = (!is_range && has_jump(&body), birth.place.clone());
        let Marks { before: head, after: after_head } = self.marks(&mark, &birth, can_jump);
        let own_closure = quote!(::core::any::type_name_of_val(&|| ()));
        let lent = if birth.level < self.level {
            quote!(#mark.has_lent().then_some(#own_closure))
        } else {
            quote!(::core::option::Option::None)
        };
        // An item may be a `&mut` to something from before the loop.
        let mut birth = Birth { place: quote!(#borrowed), ..birth };
        if is_range {
            birth = birth.of_values();
        }
        let mark = self.fresh_at("before", pattern.span());
        self.in_loop(&looping.label, |this, scope, looping| {
            let Marks { before: mark, after } = this.marks(&mark, &this.born_here(), can_jump);
            let (setup, round) = (this.bind(&mut pattern, false, &birth).all(), this.round(&body));
            let abandon = this.abandon();
            // The `match` keeps the temporaries that the iterator borrows.
            code!(span, api => { #head #(#before)* match #api::IntoIterate::into_iterate(#items) {
                mut #state => {
                    #after_head
                    let #borrowed = #place;
                    let mut #scope = #api::Scope::<()>::open();
                    let mut #looping = #api::Loop::borrowing(#borrowed, #lent);
                    while let ::core::option::Option::Some(#item) = #api::Iterate::advance(&mut #state, &mut #looping) {
                        #mark
                        let #pattern = #item;
                        #setup
                        #after
                        #round;
                    }
                    #scope.close();
                    if #looping.is_dead_end() { #abandon }
                }
            } })
        })
    }

    fn while_loop(&mut self, looping: &syn::ExprWhile) -> TokenStream {
        let (span, head, syn::ExprWhile { cond, body, label, .. }) = (looping.cond.span(), self.fresh("head"), looping);
        self.in_loop(label, |this, scope, looping| {
            let (holds, abandon) = (this.fresh("holds"), this.abandon());
            let round = this.round(&if has_let(cond) {
                parse_quote_spanned!(span=> if #cond #body else { #head.test(&mut #looping, false); })
            } else {
                // An `if let` stays ordinary Rust.
                parse_quote_spanned!(span=> { let #holds = #cond; if let true = #head.test(&mut #looping, #holds) #body })
            });
            code!(span, api => {
                let mut #scope = #api::Scope::<()>::open();
                let mut #looping = #api::Loop::new();
                let #head = #api::While::new();
                while #head.again(&mut #looping) { #round; }
                #scope.close();
                if #looping.is_dead_end() { #abandon }
            })
        })
    }

    fn target(&self, label: &Option<Lifetime>) -> Option<&Target> {
        let is_meant =
            |target: &&Target| if label.is_some() { target.label == *label } else { target.looping.is_some() };
        self.jumps.targets.iter().rev().find(is_meant)
    }

    fn exit(&mut self, span: Span, scope: &Ident, value: Option<&Expr>) -> TokenStream {
        let (name, abandon) = (self.fresh_at("value", value.map_or(span, Spanned::span)), self.abandon());
        let value = value.map_or(quote!(()), |value| self.expr(value).into_token_stream());
        quote_spanned!(span=> { let #name = #value; #scope.exit(#name); #abandon })
    }

    pub fn control_flow(&mut self, expr: &Expr) -> Option<TokenStream> {
        let span = expr.span();
        Some(match expr {
            Expr::If(branch) => self.if_expr(branch),
            Expr::Match(choice) => self.match_numbers(choice).unwrap_or_else(|| self.match_comptime(choice)),
            Expr::ForLoop(looping) => self.for_loop(looping),
            Expr::While(looping) => self.while_loop(looping),
            Expr::Loop(syn::ExprLoop { label, body, .. }) => self.in_loop(label, |this, scope, looping| {
                let round = this.round(&block_expr(body));
                let (ty, end) = match (diverges(expr), this.abandon()) {
                    (true, abandon) => (quote!(()), quote_spanned!(span=> #scope.close(); #abandon)),
                    _ => (quote!(_), this.or_abandon(quote_spanned!(span=> #scope.close()))),
                };
                code!(span, api => {
                    let mut #scope = #api::Scope::<#ty>::open();
                    let mut #looping = #api::Loop::new();
                    while #looping.repeat() { #round; }
                    #end
                })
            }),
            Expr::Block(ExprBlock { label: Some(label), block, .. }) if !diverges(expr) => {
                let (scope, body) = (self.fresh("scope"), block_expr(block));
                self.jumps.targets.push(Target {
                    label: Some(label.name.clone()),
                    scope: scope.clone(),
                    looping: None,
                });
                let landing = self.landing(&body, Ident::to_token_stream);
                self.jumps.targets.pop();
                let value = self.scope(span, &scope, landing, diverges(&body));
                self.or_abandon(value)
            }
            Expr::Return(jump) => {
                let fresh = self.fresh("function");
                let scope = self.jumps.function.get_or_insert(fresh).clone();
                self.exit(span, &scope, jump.expr.as_deref())
            }
            Expr::Break(jump) => match self.target(&jump.label).map(|target| target.scope.clone()) {
                Some(scope) => self.exit(span, &scope, jump.expr.as_deref()),
                None => error(jump, "this `break` is in no loop or block with that label"),
            },
            Expr::Continue(jump) => match (self.target(&jump.label), self.abandon()) {
                (Some(Target { looping: Some(looping), .. }), abandon) => {
                    quote_spanned!(span=> { #looping.skip(); #abandon })
                }
                _ => error(jump, "this `continue` is in no loop with that label"),
            },
            _ => return None,
        })
    }
}

/// Where the value of `expr` is written: for a block, its last statement.
pub fn value_span(expr: &Expr) -> Span {
    match expr {
        Expr::Block(block) => block.block.stmts.last().map_or(expr.span(), Spanned::span),
        _ => expr.span(),
    }
}
