//! `match` on numbers, which becomes a chain of `if`s. Any other `match` is comptime.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, ExprMatch, Index, Lit, Pat, RangeLimits, parse_quote};

use crate::analysis::{cfg_among, diverges, has_jump, has_let, is_constant, literal};
use crate::body::{Rewriter, adapt_literal, error};
use crate::code;
use crate::statements::Marks;
use crate::uses::Usage;

/// A pattern as the user could have written it with `if` and `let`.
#[derive(Default)]
struct Lowered {
    /// `None` if it always matches.
    test: Option<TokenStream>,
    bindings: TokenStream,
}

fn all(tests: impl IntoIterator<Item = Option<TokenStream>>) -> Option<TokenStream> {
    tests.into_iter().flatten().reduce(|first, second| quote!((#first & #second)))
}

/// `None` unless the pattern is made of numbers, ranges, constants, names and tuples.
fn lower(pattern: &Pat, subject: &TokenStream) -> Option<Lowered> {
    let span = pattern.span();
    let testing = |test: Option<TokenStream>| Some(Lowered { test, ..Lowered::default() });
    let equal = || testing(Some(quote_spanned!(span=> (#subject == #pattern))));
    match pattern {
        Pat::Wild(_) => testing(None),
        Pat::Paren(paren) => lower(&paren.pat, subject),
        Pat::Lit(literal) if matches!(literal.lit, Lit::Int(_) | Lit::Bool(_) | Lit::Byte(_) | Lit::Float(_)) => {
            equal()
        }
        Pat::Path(path) if is_constant(&path.path.segments.last()?.ident) => equal(),
        Pat::Ident(name) if is_constant(&name.ident) => equal(),
        Pat::Ident(name) if name.by_ref.is_none() && !name.ident.to_string().starts_with(char::is_uppercase) => {
            let mut lowered = name.subpat.as_ref().map_or(testing(None), |(_, inner)| lower(inner, subject))?;
            let (ident, mutability) = (&name.ident, name.mutability);
            lowered.bindings.extend(quote!(#[allow(unused_variables)] let #mutability #ident = #subject;));
            Some(lowered)
        }
        Pat::Range(range) => {
            if matches!(range.start.as_deref(), Some(Expr::Lit(start)) if matches!(start.lit, Lit::Char(_))) {
                return None;
            }
            let below = if matches!(range.limits, RangeLimits::Closed(_)) { quote!(<=) } else { quote!(<) };
            let start = range.start.as_ref().map(|start| quote_spanned!(span=> (#subject >= #start)));
            testing(all([start, range.end.as_ref().map(|end| quote_spanned!(span=> (#subject #below #end)))]))
        }
        Pat::Or(choices) => {
            let cases = choices.cases.iter().map(|case| lower(case, subject).filter(|case| case.bindings.is_empty()));
            let tests: Option<Vec<_>> = cases.collect::<Option<Vec<_>>>()?.into_iter().map(|case| case.test).collect();
            testing(tests.map(|tests| quote!((#(#tests)|*))))
        }
        Pat::Tuple(tuple) => {
            let field = |(index, field): (usize, &Pat)| {
                let index = Index::from(index);
                lower(field, &quote!((#subject).#index))
            };
            let fields: Vec<Lowered> = tuple.elems.iter().enumerate().map(field).collect::<Option<_>>()?;
            let bindings = fields.iter().map(|field| field.bindings.clone()).collect();
            Some(Lowered { test: all(fields.into_iter().map(|field| field.test)), bindings })
        }
        _ => None,
    }
}

/// The patterns that `pattern` tests the whole of its subject with.
fn tests(pattern: &Pat) -> Vec<&Pat> {
    match pattern {
        Pat::Wild(_) => Vec::new(),
        Pat::Paren(paren) => tests(&paren.pat),
        Pat::Or(choices) => choices.cases.iter().flat_map(tests).collect(),
        Pat::Ident(name) if !is_constant(&name.ident) => {
            name.subpat.iter().flat_map(|(_, inner)| tests(inner)).collect()
        }
        _ => vec![pattern],
    }
}

/// An expression with plain numbers where `subject` has `Val`s, and with only the parts that the patterns test.
fn plain_twin(patterns: &[&Pat], subject: &TokenStream, span: Span) -> TokenStream {
    let tests: Vec<&Pat> = patterns.iter().flat_map(|pattern| tests(pattern)).collect();
    let tuples: Vec<_> =
        tests.iter().filter_map(|test| if let Pat::Tuple(it) = test { Some(&it.elems) } else { None }).collect();
    let field = |at: usize| {
        let (index, patterns) = (Index::from(at), tuples.iter().filter_map(|fields| fields.get(at)));
        plain_twin(&patterns.collect::<Vec<_>>(), &quote!(#subject.#index), span)
    };
    match tuples.first() {
        None if !tests.is_empty() => code!(span, api => #api::Scrutinee::plain(&#subject)),
        first => {
            let fields = (0..first.map_or(0, |fields| fields.len())).map(field);
            quote_spanned!(span=> (#(#fields,)*))
        }
    }
}

impl Rewriter {
    /// Rust's own `match`, where an arm that is a literal takes its type from the others, which may give a `Val`.
    pub fn match_comptime(&mut self, choice: &ExprMatch) -> TokenStream {
        let mut choice = choice.clone();
        if choice.arms.iter().any(|arm| literal(&arm.body).is_none() && !diverges(&arm.body)) {
            choice.arms.iter_mut().for_each(|arm| adapt_literal(&mut arm.body));
        }
        let (mark, usage) = (self.fresh_at("before", choice.expr.span()), Usage::Taken { moves: false });
        let (before, subject, birth) = self.matched(&mark, false, |this| this.expr_as(&choice.expr, usage));
        let Marks { before: mark, after } = self.marks(&mark, &birth, choice.arms.iter().any(has_jump));
        *choice.expr = subject;
        for arm in &mut choice.arms {
            self.scoped(|this| {
                let setup = this.bind(&mut arm.pat, false, &birth).all();
                let (before, body) = this.framed(false, |this| this.expr(&arm.body));
                *arm.body = Expr::Verbatim(quote!({ #setup #after #(#before)* #body }));
                if let Some((_, guard)) = &mut arm.guard {
                    this.bind_comptime(&mut arm.pat);
                    let (before, test) = this.framed(false, |this| this.operand(guard));
                    **guard = if has_let(guard) { test } else { Expr::Verbatim(quote!({ #(#before)* #test })) };
                }
            });
        }
        if mark.is_empty() && before.is_empty() { quote!(#choice) } else { quote!({ #mark #(#before)* #choice }) }
    }

    pub fn match_numbers(&mut self, choice: &ExprMatch) -> Option<TokenStream> {
        let subject = self.fresh("subject");
        let lowered: Vec<Lowered> =
            choice.arms.iter().map(|arm| lower(&arm.pat, &quote!(#subject))).collect::<Option<_>>()?;
        if choice.arms.len() < 2 {
            return None;
        }
        if let Some(cfg) = choice.arms.iter().find_map(|arm| cfg_among(&arm.attrs)) {
            return Some(error(
                cfg,
                "a `match` on numbers cannot have `#[cfg]` on an arm; guard it with `if cfg!(..)`",
            ));
        }
        // rustc checks that the arms cover everything, so the last needs no test.
        let mut chain: Option<Expr> = None;
        for (arm, Lowered { test, bindings }) in choice.arms.iter().zip(lowered).rev() {
            let (body, test) = (&arm.body, test.unwrap_or(quote!(true)));
            let guard = arm.guard.as_ref().map(|(_, guard)| quote!(&& { #bindings #guard }));
            chain = Some(match chain {
                None => parse_quote!({ #bindings #body }),
                Some(rest) => parse_quote!(if (#test #guard) { #bindings #body } else #rest),
            });
        }
        let patterns = choice.arms.iter().map(|arm| {
            let (pattern, guard) = (&arm.pat, arm.guard.as_ref().map(|_| quote!(if false)));
            quote!(#[allow(unused_variables)] #pattern #guard => {})
        });
        let (span, chain, mark) = (choice.expr.span(), chain?, self.fresh("before"));
        let (before, value, birth) = self.matched(&mark, false, |this| this.expr(&choice.expr));
        let mark = self.marks(&mark, &birth, false).before;
        let (setup, chain) = self.scoped(|this| {
            let setup = this.bind(&mut parse_quote!(#subject), false, &birth).all();
            let (before, chain) = this.framed(false, |this| this.expr(&chain));
            (quote!(#setup #(#before)*), chain)
        });
        let plain = plain_twin(&choice.arms.iter().map(|arm| &arm.pat).collect::<Vec<_>>(), &quote!(#subject), span);
        Some(quote_spanned!(span=> {
            #mark #(#before)*
            let #subject = #value;
            #setup
            if false {
                match #plain { #(#patterns)* }
            }
            #chain
        }))
    }
}
