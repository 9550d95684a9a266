//! The walk over a function's body: closures and operators.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{BinOp, Block, Expr, ExprBinary, ExprClosure, Lit, Macro, Pat, RangeLimits, ReturnType, Stmt, UnOp};

use crate::analysis::{bare, has_jump, has_let, has_token, is_constant, literal, std_macro_name};
use crate::code;
use crate::control::Jumps;
use crate::macros::Definition;
use crate::names::{Binding, Name};
use crate::types::{Types, is_primitive, take_comptime};
use crate::uses::{Reading, Usage, Uses, prefixes};

pub struct Rewriter {
    pub types: Types,
    pub names: Vec<Name>,
    pub macros: Vec<Definition>,
    pub jumps: Jumps,
    pub uses: Uses,
    /// It grows wherever run-time control flow may come between: in an arm, a loop or a closure, and at a jump.
    pub level: usize,
    pub is_in_a_closures_let: bool,
    /// Whether a thread may jump while the arguments of the current call are computed.
    pub has_jump_in_call: bool,
    /// The statements that come before the next copy of a `Var` that is borrowed.
    pub indices: TokenStream,
    fresh_names: usize,
    /// The span of the expression that is being rewritten.
    here: Span,
}

impl Rewriter {
    pub fn new(types: Types) -> Self {
        let (names, jumps, uses, is_in_a_closures_let, has_jump_in_call, indices) = Default::default();
        let here = Span::call_site();
        Self {
            types,
            names,
            macros: Vec::new(),
            jumps,
            uses,
            level: 0,
            is_in_a_closures_let,
            has_jump_in_call,
            indices,
            fresh_names: 0,
            here,
        }
    }

    /// A new name. It has the user's span, not a hygienic one, so that an error about it points at the user's code.
    pub fn fresh(&mut self, stem: &str) -> Ident {
        self.fresh_at(stem, self.here)
    }

    pub fn fresh_at(&mut self, stem: &str, span: Span) -> Ident {
        self.fresh_names += 1;
        Ident::new(&format!("__mosaic_{stem}{}", self.fresh_names), span)
    }

    pub fn expr(&mut self, expr: &Expr) -> Expr {
        let mut expr = expr.clone();
        self.visit_expr_mut(&mut expr);
        expr
    }

    pub fn operand(&mut self, expr: &Expr) -> Expr {
        self.expr_as(expr, Usage::Operand)
    }

    /// Statements that copy each `let mut` that a `move` closure names, so that the original stays.
    fn moved_variables(&self, closure: &ExprClosure) -> TokenStream {
        let is_copied = |&(at, name): &(usize, &Name)| {
            let is_it = |token: &TokenTree| matches!(token, TokenTree::Ident(word) if *word == name.ident);
            let is_shadowed = self.names[at + 1..].iter().any(|later| later.ident == name.ident);
            name.binding == Binding::Var && !is_shadowed && has_token(closure.body.to_token_stream(), &is_it)
        };
        let names = self.names.iter().enumerate().filter(|_| closure.capture.is_some()).filter(is_copied);
        names
            .map(|(_, Name { ident, .. })| code!(ident.span(), api => let mut #ident = #api::Var::new(#ident.get());))
            .collect()
    }

    fn closure(&mut self, closure: &mut ExprClosure) {
        let outer = (std::mem::take(&mut self.jumps), std::mem::take(&mut self.uses.outer_calls));
        // An iterator may call it after a run-time jump, with a `&mut` that no caller watches.
        let level = self.level + usize::from(std::mem::take(&mut self.is_in_a_closures_let));
        self.deeper(|this| {
            let mut setup = TokenStream::new();
            for input in &mut closure.inputs {
                setup.extend(match input {
                    Pat::Type(typed) => {
                        let is_comptime = take_comptime(&mut typed.attrs);
                        let is_lifted = !is_comptime && this.types.lift(&mut typed.ty);
                        this.bind_parameter(&mut typed.pat, Some(&typed.ty), [is_comptime, is_lifted], level)
                    }
                    _ => this.bind_parameter(input, None, [false; 2], level),
                });
            }
            let mut output = closure.output.clone();
            let body = this.function_body(&closure.body, matches!(output, ReturnType::Type(..)).then_some(&mut output));
            closure.output = output;
            *closure.body = Expr::Verbatim(quote!({ #setup #body }));
        });
        (self.jumps, self.uses.outer_calls) = outer;
        self.uses.has_closure = true;
    }

    fn binary(&mut self, binary: &ExprBinary) -> Option<TokenStream> {
        let (span, ExprBinary { left, right, op, .. }) = (binary.op.span(), binary);
        let (family, method) = match op {
            BinOp::Eq(_) => ("Equate", "eq"),
            BinOp::Ne(_) => ("Equate", "ne"),
            BinOp::Lt(_) => ("Order", "lt"),
            BinOp::Le(_) => ("Order", "le"),
            BinOp::Gt(_) => ("Order", "gt"),
            BinOp::Ge(_) => ("Order", "ge"),
            BinOp::And(_) if has_let(left) || has_let(right) => return None,
            BinOp::And(_) => return Some(self.branch(left, right, &Expr::Verbatim(quote_spanned!(span=> false)))),
            BinOp::Or(_) => return Some(self.branch(left, &Expr::Verbatim(quote_spanned!(span=> true)), right)),
            BinOp::Shl(_) | BinOp::Shr(_) if literal(left).is_some() => {
                let (amount, right) = (self.fresh("amount"), self.operand(right));
                return Some(code!(span, api => {
                    let #amount = #right;
                    #api::ShiftAmount::shifted(&#amount, #left) #op #amount
                }));
            }
            _ => return self.compound_assignment(binary),
        };
        let (left, right) = (self.operator_operand(left), self.operator_operand(right));
        let (family, method) = (Ident::new(family, span), Ident::new(method, span));
        Some(code!(span, api => #api::#family::#method(&(#left), &(#right))))
    }

    /// `vec![..]`, whose contents are those of an array.
    fn vector(&mut self, call: &Macro) -> Option<TokenStream> {
        let (path, items) = (&call.path, &call.tokens);
        let array = syn::parse2(quote!([#items])).ok().filter(|_| std_macro_name(call).as_deref() == Some("vec"))?;
        let array = self.expr(&array);
        Some(quote!(#path! #array))
    }

    /// What replaces `expr`, or `None` if it stays and only its parts are rewritten.
    fn replacement(&mut self, expr: &mut Expr, usage: Usage) -> Option<TokenStream> {
        match expr {
            Expr::Binary(binary) => self.binary(binary),
            Expr::Cast(cast) => {
                if is_primitive(&cast.ty) && literal(&cast.expr).is_some() {
                    return None;
                }
                let (value, ty) = (self.operand(&cast.expr), &cast.ty);
                Some(code!(cast.as_token.span, api => #api::Cast::<#ty>::cast(#value)))
            }
            Expr::Range(range) => {
                let (start, end) = (range.start.as_ref()?, range.end.as_ref()?);
                if matches!(literal(start), Some(Lit::Char(_))) {
                    return None;
                }
                let (start, end) = (self.operand(start), self.operand(end));
                Some(match range.limits {
                    RangeLimits::HalfOpen(dots) => code!(dots.span(), api => #api::range(#start, #end)),
                    RangeLimits::Closed(dots) => code!(dots.span(), api => #api::range_inclusive(#start, #end)),
                })
            }
            Expr::Macro(call) => self.std_macro(&call.mac).or_else(|| self.vector(&call.mac)),
            Expr::Try(attempt) => Some(error(attempt.question_token, "a kernel cannot use `?`; use `assert!`")),
            Expr::Async(block) => Some(error(block.async_token, "a kernel cannot use `async`")),
            _ => self.access(expr, usage).or_else(|| self.control_flow(expr)),
        }
    }

    /// Rewrites `expr`, whose use has been noted if it is a place.
    fn rewrite(&mut self, expr: &mut Expr, usage: Usage) {
        let span = expr.span();
        match expr {
            Expr::Closure(closure) => {
                let copies = self.moved_variables(closure);
                self.closure(closure);
                if !copies.is_empty() {
                    *expr = Expr::Verbatim(quote!({ #copies #closure }));
                }
            }
            Expr::Const(_) => {}
            Expr::Array(array) if array.elems.iter().any(|item| literal(item).is_none()) => {
                for item in &mut array.elems {
                    self.visit_expr_mut(item);
                    adapt_literal(item);
                }
            }
            Expr::Repeat(repeat) => self.visit_expr_mut(&mut repeat.expr),
            Expr::Let(test) => {
                *test.expr = self.expr_as(&test.expr, Usage::Taken { moves: false });
                self.bind_comptime(&mut test.pat);
            }
            Expr::Paren(syn::ExprParen { expr: inner, .. }) | Expr::Group(syn::ExprGroup { expr: inner, .. }) => {
                **inner = self.expr_as(inner, usage);
            }
            _ => match self.replacement(expr, usage) {
                Some(tokens) => *expr = Expr::Verbatim(quote_spanned!(span=> (#tokens))),
                None => self.rewrite_parts(expr),
            },
        }
    }

    /// Whether it calls, on a `&mut self`, a method of the same `impl` that takes no `&mut self`.
    fn only_reads_self(&self, call: &syn::ExprMethodCall) -> bool {
        let is_self = |name: &Name| name.ident == "self" && name.binding == Binding::Mutable;
        self.position(&call.receiver).is_some_and(|at| is_self(&self.names[at]))
            && self.types.reading_methods.contains(&call.method)
    }

    fn rewrite_parts(&mut self, expr: &mut Expr) {
        let (first, usage) = match expr {
            Expr::Binary(binary) if !has_let(&binary.left) && !has_let(&binary.right) => {
                (*binary.left, *binary.right) =
                    (self.operator_operand(&binary.left), self.operator_operand(&binary.right));
                return;
            }
            Expr::Macro(call) => return self.note_macro(&call.mac),
            Expr::Unary(unary) if !matches!(unary.op, UnOp::Deref(_)) => {
                return *unary.expr = self.operator_operand(&unary.expr);
            }
            Expr::Unary(syn::ExprUnary { expr: base, .. }) | Expr::Field(syn::ExprField { base, .. }) => {
                (&*base, Usage::Noted)
            }
            Expr::Reference(reference) => (&reference.expr, Usage::Shared),
            Expr::MethodCall(call) if self.only_reads_self(call) => {
                (&call.receiver, Usage::Receiver { reads: Some(Reading::Shared), consumes: false })
            }
            Expr::MethodCall(call) => (&call.receiver, Usage::receiver_of(&call.method)),
            Expr::Call(call) => (&call.func, Usage::Receiver { reads: None, consumes: false }),
            _ => return visit_mut::visit_expr_mut(self, expr),
        };
        // Calling a closure puts no closure in the result's type. What a parameter borrows is its caller's to watch.
        let is_trusted =
            |name: &Name| name.binding == Binding::Closure || (name.ledger.is_some() && name.birth.is_parameter);
        let (position, span) = (self.position(first), syn::spanned::Spanned::span(first));
        let is_trusted = position.map_or_else(|| is_a_function(first), |at| is_trusted(&self.names[at]));
        let is_trusted = is_trusted && matches!(expr, Expr::Call(_));
        position.filter(|_| is_trusted).into_iter().for_each(|at| self.note_closure_call(at, span, Usage::Operand));
        self.uses.next = Some(if is_trusted { Usage::Noted } else { usage });
        visit_mut::visit_expr_mut(self, expr);
    }
}

/// Whether a path that is called, and is no local, names a function or a constructor, and not a static.
fn is_a_function(path: &Expr) -> bool {
    matches!(bare(path), Expr::Path(it) if it.path.segments.last().is_some_and(|last| !is_constant(&last.ident)))
}

/// Whether it is an operator with a borrow as an operand, which is watched as a call is.
fn borrows_an_operand(expr: &Expr) -> bool {
    let is_borrow = |operand: &Expr| matches!(bare(operand), Expr::Reference(_));
    match expr {
        Expr::Binary(binary) => is_borrow(&binary.left) || is_borrow(&binary.right),
        Expr::Unary(unary) => !matches!(unary.op, UnOp::Deref(_)) && is_borrow(&unary.expr),
        _ => false,
    }
}

/// Makes the plain numbers in `value` constants.
pub fn traced(span: Span, value: impl ToTokens) -> TokenStream {
    code!(span, api => #api::IntoTraced::into_traced(#value))
}

/// Lets a literal be a plain number or a `Val`, whichever is expected.
pub fn adapt_literal(expr: &mut Expr) {
    if let Some(Lit::Int(_) | Lit::Float(_) | Lit::Bool(_)) = literal(expr) {
        *expr = Expr::Verbatim(code!(expr.span(), api => #api::Literal::literal(#expr)));
    }
}

pub fn error(at: impl ToTokens, message: impl std::fmt::Display) -> TokenStream {
    syn::Error::new_spanned(at, message).into_compile_error()
}

impl VisitMut for Rewriter {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let usage = self.uses.next.take().unwrap_or_else(|| self.default_usage());
        let outer = std::mem::replace(&mut self.here, expr.span());
        if matches!(expr, Expr::Call(_) | Expr::MethodCall(_) | Expr::Macro(_) | Expr::Struct(_))
            || borrows_an_operand(expr)
        {
            let has_jump = self.has_jump_in_call || has_jump(expr);
            let outer = std::mem::replace(&mut self.has_jump_in_call, has_jump);
            self.call(expr, usage, |this, call| this.rewrite(call, usage));
            self.has_jump_in_call = outer;
        } else if prefixes(expr).is_some() {
            let check = self.note(expr, usage);
            self.rewrite(expr, Usage::Noted);
            if let Some(check) = check {
                *expr = Expr::Verbatim(quote!(#check.after(#expr)));
            }
        } else {
            self.rewrite(expr, usage);
        }
        self.here = outer;
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        let outer = std::mem::take(&mut self.has_jump_in_call);
        let statements = self.scoped(|this| this.statements(&block.stmts));
        block.stmts = vec![Stmt::Expr(Expr::Verbatim(statements), None)];
        self.has_jump_in_call = outer;
    }

    fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
        self.visit_expr_mut(&mut field.expr);
        adapt_literal(&mut field.expr);
        field.colon_token.get_or_insert_default();
    }

    // Expressions in these are constants.
    fn visit_type_mut(&mut self, _: &mut syn::Type) {}
    fn visit_generic_argument_mut(&mut self, _: &mut syn::GenericArgument) {}
    fn visit_attribute_mut(&mut self, _: &mut syn::Attribute) {}
}
