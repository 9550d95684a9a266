//! The walk over a function's body: names, statements and operators.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{BinOp, Block, Expr, ExprBinary, ExprClosure, Lit, Local, Pat, PatIdent, RangeLimits, ReturnType, Stmt};

use crate::analysis::{attributes, bare, has_let, literal};
use crate::code;
use crate::control::Jumps;
use crate::types::{Types, is_primitive, take_comptime};

/// What a local name is.
#[derive(Clone)]
pub enum Binding {
    /// What it is in Rust.
    Plain,
    /// A `let mut`, which has become a `Var`.
    Var,
    /// A `&mut` parameter to run-time values, which has become a `Var` that is copied back at the end.
    Borrowed,
    /// A `#[comptime] let mut`, with the name of its `Birthplace`.
    Comptime(Ident),
}

pub struct Rewriter {
    pub types: Types,
    pub bindings: Vec<(Ident, Binding)>,
    pub jumps: Jumps,
    names: usize,
    /// The span of the expression that is being rewritten.
    here: Span,
}

impl Rewriter {
    pub fn new(types: Types) -> Self {
        Self { types, bindings: Vec::new(), jumps: Jumps::default(), names: 0, here: Span::call_site() }
    }

    /// A new name. It has the user's span, not a hygienic one, so that an error about it points at the user's code.
    pub fn fresh(&mut self, stem: &str) -> Ident {
        self.fresh_at(stem, self.here)
    }

    pub fn fresh_at(&mut self, stem: &str, span: Span) -> Ident {
        self.names += 1;
        Ident::new(&format!("__mosaic_{stem}{}", self.names), span)
    }

    pub fn binding(&self, expr: &Expr) -> Option<(Ident, Binding)> {
        match bare(expr) {
            Expr::Path(path) if path.qself.is_none() => {
                self.bindings.iter().rev().find(|(name, _)| path.path.is_ident(name)).cloned()
            }
            _ => None,
        }
    }

    /// Calls `action`, and then forgets the names that it bound.
    pub fn scoped<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        let known = self.bindings.len();
        let result = action(self);
        self.bindings.truncate(known);
        result
    }

    pub fn expr(&mut self, expr: &Expr) -> Expr {
        let mut expr = expr.clone();
        self.visit_expr_mut(&mut expr);
        expr
    }

    /// Brings a pattern's names into scope, and gives the statements that set up those that are `mut`.
    pub fn bind(&mut self, pattern: &mut Pat, is_comptime: bool) -> TokenStream {
        struct Names(Vec<PatIdent>);

        impl VisitMut for Names {
            fn visit_pat_ident_mut(&mut self, name: &mut PatIdent) {
                self.0.push(name.clone());
                visit_mut::visit_pat_ident_mut(self, name);
            }
        }

        let (mut names, mut setup) = (Names(Vec::new()), TokenStream::new());
        names.visit_pat_mut(pattern);
        for PatIdent { ident, mutability, by_ref, .. } in names.0 {
            if let (Some(by_ref), Some(_), false) = (by_ref, mutability, is_comptime) {
                setup.extend(error(by_ref, "a kernel cannot bind with `ref mut`; borrow the value with `&mut`"));
            }
            let binding = if mutability.is_none() || by_ref.is_some() {
                Binding::Plain
            } else if is_comptime {
                let birthplace = self.fresh("birthplace");
                setup.extend(code!(ident.span(), api => let #birthplace = #api::Birthplace::here();));
                Binding::Comptime(birthplace)
            } else {
                setup.extend(code!(ident.span(), api => let mut #ident = #api::Var::new(#ident);));
                Binding::Var
            };
            self.bindings.push((ident, binding));
        }
        setup
    }

    /// Brings the names of a pattern into scope where no statement can follow it. They are all ordinary Rust.
    fn bind_settled(&mut self, pattern: &mut Pat) {
        let known = self.bindings.len();
        self.bind(pattern, true);
        self.bindings[known..].iter_mut().for_each(|(_, binding)| *binding = Binding::Plain);
    }

    /// Rewrites a `let`, and gives the statements that follow it.
    fn local(&mut self, local: &mut Local) -> TokenStream {
        let is_closure = local.init.as_ref().is_some_and(|init| matches!(*init.expr, Expr::Closure(_)));
        let is_comptime = take_comptime(&mut local.attrs) || is_closure;
        let is_lifted = match &mut local.pat {
            Pat::Type(typed) if !is_comptime => self.types.lift_value(&mut typed.ty),
            _ => false,
        };
        if let Some(init) = &mut local.init {
            let (span, value) = (init.expr.span(), self.expr(&init.expr));
            *init.expr = if is_lifted { Expr::Verbatim(traced(span, value)) } else { value };
            if let Some((_, otherwise)) = &mut init.diverge {
                self.visit_expr_mut(otherwise);
            }
        }
        let setup = self.bind(&mut local.pat, is_comptime);
        if local.init.is_none() && !is_comptime && !setup.is_empty() {
            return error(&local.pat, "a `let mut` in a kernel needs an initial value");
        }
        setup
    }

    fn closure(&mut self, closure: &mut ExprClosure) {
        let outer_jumps = std::mem::take(&mut self.jumps);
        self.scoped(|this| {
            let mut setup = TokenStream::new();
            for input in &mut closure.inputs {
                let mut is_comptime = false;
                if let Pat::Type(typed) = input {
                    is_comptime = take_comptime(&mut typed.attrs);
                    if !is_comptime {
                        this.types.lift(&mut typed.ty);
                    }
                }
                setup.extend(this.bind(input, is_comptime));
            }
            let mut output = closure.output.clone();
            let body = this.function_body(&closure.body, matches!(output, ReturnType::Type(..)).then_some(&mut output));
            closure.output = output;
            *closure.body = Expr::Verbatim(quote!({ #setup #body }));
        });
        self.jumps = outer_jumps;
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
                let (amount, right) = (self.fresh("amount"), self.expr(right));
                return Some(code!(span, api => {
                    let #amount = #right;
                    #api::ShiftAmount::shifted(&#amount, #left) #op #amount
                }));
            }
            _ => return self.compound_assignment(binary),
        };
        let (left, right) = (self.expr(left), self.expr(right));
        let (family, method) = (Ident::new(family, span), Ident::new(method, span));
        Some(code!(span, api => #api::#family::#method(&(#left), &(#right))))
    }

    /// What replaces `expr`, or `None` if it stays and only its parts are rewritten.
    fn replacement(&mut self, expr: &mut Expr) -> Option<TokenStream> {
        match expr {
            Expr::Binary(binary) => self.binary(binary),
            Expr::Cast(cast) => {
                if is_primitive(&cast.ty) && literal(&cast.expr).is_some() {
                    return None;
                }
                let (value, ty) = (self.expr(&cast.expr), &cast.ty);
                Some(code!(cast.as_token.span, api => #api::Cast::<#ty>::cast(#value)))
            }
            Expr::Range(range) => {
                let (start, end) = (range.start.as_ref()?, range.end.as_ref()?);
                if matches!(literal(start), Some(Lit::Char(_))) {
                    return None;
                }
                let (start, end) = (self.expr(start), self.expr(end));
                Some(match range.limits {
                    RangeLimits::HalfOpen(dots) => code!(dots.span(), api => #api::range(#start, #end)),
                    RangeLimits::Closed(dots) => code!(dots.span(), api => #api::range_inclusive(#start, #end)),
                })
            }
            Expr::Macro(call) => self.std_macro(&call.mac),
            Expr::Try(attempt) => Some(error(attempt.question_token, "a kernel cannot use `?`; use `assert!`")),
            Expr::Async(block) => Some(error(block.async_token, "a kernel cannot use `async`")),
            _ => self.access(expr).or_else(|| self.control_flow(expr)),
        }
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
        let span = expr.span();
        let outer = std::mem::replace(&mut self.here, span);
        match expr {
            Expr::Closure(closure) => self.closure(closure),
            Expr::Const(_) => {}
            Expr::Array(array) if array.elems.iter().any(|item| literal(item).is_none()) => {
                for item in &mut array.elems {
                    self.visit_expr_mut(item);
                    adapt_literal(item);
                }
            }
            Expr::Repeat(repeat) => self.visit_expr_mut(&mut repeat.expr),
            Expr::Let(test) => {
                self.visit_expr_mut(&mut test.expr);
                self.bind_settled(&mut test.pat);
            }
            _ => match self.replacement(expr) {
                Some(tokens) => *expr = Expr::Verbatim(quote_spanned!(span=> (#tokens))),
                None => visit_mut::visit_expr_mut(self, expr),
            },
        }
        self.here = outer;
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        let statements = std::mem::take(&mut block.stmts);
        let count = statements.len();
        self.scoped(|this| {
            for (index, statement) in statements.into_iter().enumerate() {
                let (mut expr, semicolon) = match statement {
                    Stmt::Local(mut local) => {
                        let setup = this.local(&mut local);
                        block.stmts.extend([Stmt::Local(local), Stmt::Expr(Expr::Verbatim(setup), None)]);
                        continue;
                    }
                    Stmt::Macro(call) if this.is_std_macro(&call.mac) => {
                        (Expr::Macro(syn::ExprMacro { attrs: call.attrs, mac: call.mac }), call.semi_token)
                    }
                    Stmt::Expr(expr, semicolon) => (expr, semicolon),
                    other => {
                        block.stmts.push(other);
                        continue;
                    }
                };
                let attributes = attributes(&mut expr).map(std::mem::take).unwrap_or_default();
                this.visit_expr_mut(&mut expr);
                // A block-like statement that has become a parenthesised expression needs one.
                let semicolon = semicolon.or((index + 1 < count).then(Default::default));
                block.stmts.push(Stmt::Expr(Expr::Verbatim(quote!(#(#attributes)* #expr #semicolon)), None));
            }
        });
    }

    fn visit_arm_mut(&mut self, arm: &mut syn::Arm) {
        self.scoped(|this| {
            let setup = this.bind(&mut arm.pat, false);
            let body = this.expr(&arm.body);
            *arm.body = Expr::Verbatim(quote!({ #setup #body }));
            if let Some((_, guard)) = &mut arm.guard {
                this.bind_settled(&mut arm.pat);
                this.visit_expr_mut(guard);
            }
        });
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
