//! Questions about the user's code, before it is rewritten.

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use quote::ToTokens;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, BinOp, Block, Expr, Lifetime, Lit, Macro, Pat, Stmt, Type, TypeParamBound, UnOp};

/// The name of a macro that is called with no path, or through `std` or `core`.
pub fn std_macro_name(call: &Macro) -> Option<String> {
    let names: Vec<String> = call.path.segments.iter().map(|segment| segment.ident.to_string()).collect();
    match names.as_slice() {
        [name] => Some(name.clone()),
        [root, name] if root == "std" || root == "core" => Some(name.clone()),
        _ => None,
    }
}

pub fn is_panic(call: &Macro) -> bool {
    matches!(std_macro_name(call).as_deref(), Some("panic" | "unreachable" | "todo" | "unimplemented"))
}

/// `expr` without its parentheses, which `macro_rules!` also puts, unseen, around what it substitutes.
pub fn bare(expr: &Expr) -> &Expr {
    match expr {
        Expr::Paren(paren) => bare(&paren.expr),
        Expr::Group(group) => bare(&group.expr),
        _ => expr,
    }
}

/// The attributes of an expression that may be a statement, and that the rewriting replaces.
pub fn attributes(expr: &mut Expr) -> Option<&mut Vec<Attribute>> {
    match expr {
        Expr::If(syn::ExprIf { attrs, .. })
        | Expr::Match(syn::ExprMatch { attrs, .. })
        | Expr::ForLoop(syn::ExprForLoop { attrs, .. })
        | Expr::While(syn::ExprWhile { attrs, .. })
        | Expr::Loop(syn::ExprLoop { attrs, .. })
        | Expr::Block(syn::ExprBlock { attrs, .. })
        | Expr::Unsafe(syn::ExprUnsafe { attrs, .. })
        | Expr::Paren(syn::ExprParen { attrs, .. })
        | Expr::Return(syn::ExprReturn { attrs, .. })
        | Expr::Break(syn::ExprBreak { attrs, .. })
        | Expr::Continue(syn::ExprContinue { attrs, .. })
        | Expr::MethodCall(syn::ExprMethodCall { attrs, .. })
        | Expr::Macro(syn::ExprMacro { attrs, .. }) => Some(attrs),
        _ => None,
    }
}

/// The `#[cfg]` among them. What it stands on may not be there.
pub fn cfg_among(attributes: &[Attribute]) -> Option<&Attribute> {
    attributes.iter().find(|attribute| attribute.path().is_ident("cfg"))
}

/// Whether it plainly never gives a value, so that its type says nothing about its neighbours'.
pub fn diverges(expr: &Expr) -> bool {
    match bare(expr) {
        Expr::Return(_) | Expr::Break(_) | Expr::Continue(_) => true,
        Expr::Macro(call) => is_panic(&call.mac),
        Expr::Unsafe(block) => block_diverges(&block.block),
        Expr::Block(block) => {
            let is_left = block.label.as_ref().is_some_and(|label| breaks(&block.block, Some(&label.name), false));
            block_diverges(&block.block) && !is_left
        }
        Expr::If(branch) => {
            block_diverges(&branch.then_branch) && branch.else_branch.as_ref().is_some_and(|(_, arm)| diverges(arm))
        }
        Expr::Match(choice) => choice.arms.iter().all(|arm| diverges(&arm.body)),
        Expr::Loop(looping) => !breaks(&looping.body, looping.label.as_ref().map(|label| &label.name), true),
        _ => false,
    }
}

fn block_diverges(block: &Block) -> bool {
    block.stmts.iter().any(|statement| match statement {
        Stmt::Expr(expr, _) => {
            diverges(expr) && attributes(&mut expr.clone()).is_none_or(|all| cfg_among(all).is_none())
        }
        Stmt::Macro(call) => is_panic(&call.mac) && cfg_among(&call.attrs).is_none(),
        _ => false,
    })
}

/// Whether `body` has a `break` with this label, or, in a loop's body, one with none.
fn breaks(body: &Block, label: Option<&Lifetime>, is_loop: bool) -> bool {
    struct Search<'a> {
        label: Option<&'a Lifetime>,
        is_innermost: bool,
        found: bool,
    }

    impl VisitMut for Search<'_> {
        fn visit_expr_mut(&mut self, expr: &mut Expr) {
            let was_innermost = self.is_innermost;
            match expr {
                Expr::Break(jump) => {
                    self.found |= jump.label.as_ref().map_or(self.is_innermost, |own| Some(own) == self.label);
                }
                Expr::Loop(_) | Expr::While(_) | Expr::ForLoop(_) | Expr::Closure(_) => self.is_innermost = false,
                _ => {}
            }
            visit_mut::visit_expr_mut(self, expr);
            self.is_innermost = was_innermost;
        }
    }

    let mut search = Search { label, is_innermost: is_loop, found: false };
    search.visit_block_mut(&mut body.clone());
    search.found
}

/// Whether any of the tokens, at any depth, passes the test.
pub fn has_token(tokens: TokenStream, test: &impl Fn(&TokenTree) -> bool) -> bool {
    tokens.into_iter().any(|it| test(&it) || matches!(it, TokenTree::Group(group) if has_token(group.stream(), test)))
}

/// Whether `break`, `continue` or `return` is written anywhere in it.
pub fn has_jump(code: &impl ToTokens) -> bool {
    let is_jump = |word: &Ident| word == "break" || word == "continue" || word == "return";
    has_token(code.to_token_stream(), &|token| matches!(token, TokenTree::Ident(word) if is_jump(word)))
}

/// Whether it may have a call or a block in it, and so change a variable.
pub fn may_have_effects(code: &impl ToTokens) -> bool {
    has_token(code.to_token_stream(), &|token| match token {
        TokenTree::Group(group) => matches!(group.delimiter(), Delimiter::Parenthesis | Delimiter::Brace),
        TokenTree::Punct(mark) => mark.as_char() == '!',
        _ => false,
    })
}

/// By convention, a constant's name has no lower-case letter. A single capital may as well be a struct or a variant.
pub fn is_constant(name: &Ident) -> bool {
    name.to_string().len() > 1 && is_in_capitals(name)
}

pub fn is_in_capitals(name: &Ident) -> bool {
    let name = name.to_string();
    name.starts_with(char::is_uppercase) && !name.contains(char::is_lowercase)
}

/// Whether it is an `impl Fn` or a `dyn Fn` of any kind, or a reference to one.
pub fn names_a_closure(ty: &Type) -> bool {
    let is_call = |bound: &TypeParamBound| match bound {
        TypeParamBound::Trait(bound) => bound
            .path
            .segments
            .last()
            .is_some_and(|last| ["Fn", "FnMut", "FnOnce"].iter().any(|name| last.ident == name)),
        _ => false,
    };
    match ty {
        Type::Reference(syn::TypeReference { elem, .. })
        | Type::Paren(syn::TypeParen { elem, .. })
        | Type::Group(syn::TypeGroup { elem, .. }) => names_a_closure(elem),
        Type::ImplTrait(syn::TypeImplTrait { bounds, .. }) | Type::TraitObject(syn::TypeTraitObject { bounds, .. }) => {
            bounds.iter().any(is_call)
        }
        _ => false,
    }
}

/// The patterns that a condition binds.
pub fn let_patterns(condition: &Expr) -> Vec<Pat> {
    match condition {
        Expr::Let(test) => vec![(*test.pat).clone()],
        Expr::Binary(both) if matches!(both.op, BinOp::And(_)) => {
            [let_patterns(&both.left), let_patterns(&both.right)].concat()
        }
        _ => Vec::new(),
    }
}

/// Whether a condition binds a pattern. Such a one is comptime.
pub fn has_let(condition: &Expr) -> bool {
    !let_patterns(condition).is_empty()
}

/// The literal that `expr` is, apart from a sign and parentheses.
pub fn literal(expr: &Expr) -> Option<&Lit> {
    match bare(expr) {
        Expr::Lit(literal) => Some(&literal.lit),
        Expr::Unary(unary) if !matches!(unary.op, UnOp::Deref(_)) => literal(&unary.expr),
        _ => None,
    }
}
