//! Questions about the user's code, before it is rewritten.

use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, BinOp, Block, Expr, Lifetime, Lit, Macro, Pat, Stmt, UnOp};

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

/// Whether a condition binds a pattern. Such a one is settled while tracing.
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
