//! Local names: what each is, and where it was declared.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Pat, PatIdent, Type};

use crate::analysis::{bare, names_a_closure};
use crate::body::{Rewriter, error};
use crate::code;

/// What a local name is.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    /// What it is in Rust.
    Plain,
    /// A parameter whose type is written `&mut ..`.
    Mutable,
    /// A parameter whose type is written `&..`.
    Shared,
    /// A closure. Its own body looks after what it changes.
    Closure,
    /// A `let mut`, which has become a `Var`.
    Var,
    /// A `&mut` parameter to run-time values, which has become a `Var` that is copied back at the end.
    Borrowed,
    /// A `#[comptime] let mut`.
    Comptime,
    /// `mut self`, which can be assigned as run-time values are, and may have comptime parts.
    OwnSelf,
}

#[derive(Clone)]
pub struct Name {
    pub ident: Ident,
    pub binding: Binding,
    pub birth: Birth,
    /// Its `Ledger`, if it is `mut` and no `Var`.
    pub ledger: Option<Ident>,
    /// Its `Root`, if it is [`Binding::Mutable`].
    pub pointer: Option<Ident>,
    /// The latest frame in which a use may have changed it under run-time control flow, or zero.
    pub lent_in: usize,
}

impl Name {
    /// Whether it has become a `Var`.
    pub fn is_variable(&self) -> bool {
        matches!(self.binding, Binding::Var | Binding::Borrowed)
    }
}

/// Where a pattern's names, or what they borrow, come from.
#[derive(Clone)]
pub struct Birth {
    /// An expression for the `Birthplace`.
    pub place: TokenStream,
    /// The [`Rewriter::level`] there.
    pub level: usize,
    /// Whether their types may have a closure in them, of which rustc knows the auto traits too late.
    pub has_closure: bool,
    pub is_parameter: bool,
}

impl Birth {
    /// For run-time values, through which nothing can change.
    pub fn of_values(self) -> Self {
        Self { level: usize::MAX, ..self }
    }
}

/// The statements that follow a pattern.
#[derive(Default)]
pub struct Setup {
    pub now: TokenStream,
    /// Makes the ledgers. It is best checked by rustc when the names' types have been inferred.
    pub ledgers: TokenStream,
}

impl Setup {
    pub fn all(self) -> TokenStream {
        self.now.into_iter().chain(self.ledgers).collect()
    }
}

impl Rewriter {
    /// The position in `names` of the local that `expr` is.
    pub fn position(&self, expr: &Expr) -> Option<usize> {
        match bare(expr) {
            Expr::Path(path) if path.qself.is_none() => self.names.iter().rposition(|it| path.path.is_ident(&it.ident)),
            _ => None,
        }
    }

    pub fn binding(&self, expr: &Expr) -> Option<Binding> {
        self.position(expr).map(|at| self.names[at].binding)
    }

    /// Calls `action`, and then forgets the names that it bound.
    pub fn scoped<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        let (known, macros, level) = (self.names.len(), self.macros.len(), self.level);
        let result = action(self);
        self.names.truncate(known);
        self.macros.truncate(macros);
        self.level = level;
        result
    }

    /// The same, for code that not every thread may run, or not just once.
    pub fn deeper<R>(&mut self, action: impl FnOnce(&mut Self) -> R) -> R {
        self.scoped(|this| {
            this.level += 1;
            action(this)
        })
    }

    /// For names that borrow nothing older.
    pub fn born_here(&self) -> Birth {
        let place = code!(Span::call_site(), api => #api::Birthplace::here());
        Birth { place, level: self.level, has_closure: false, is_parameter: false }
    }

    /// Brings a pattern's names into scope.
    pub fn bind(&mut self, pattern: &mut Pat, is_comptime: bool, birth: &Birth) -> Setup {
        struct Names(Vec<PatIdent>);

        impl VisitMut for Names {
            fn visit_pat_ident_mut(&mut self, name: &mut PatIdent) {
                self.0.push(name.clone());
                visit_mut::visit_pat_ident_mut(self, name);
            }
        }

        let (mut names, mut setup, known) = (Names(Vec::new()), Setup::default(), self.names.len());
        names.visit_pat_mut(pattern);
        let (birthplace, place) = (self.fresh("birthplace"), &birth.place);
        for PatIdent { ident, mutability, by_ref, .. } in names.0 {
            if let (Some(by_ref), Some(_), false) = (by_ref, mutability, is_comptime) {
                setup.now.extend(error(by_ref, "a kernel cannot bind with `ref mut`; borrow the value with `&mut`"));
            }
            let (binding, ledger) = if mutability.is_none() && ident.to_string().starts_with(char::is_uppercase) {
                // It is a constant or a variant, such as `None`.
                continue;
            } else if mutability.is_none() || by_ref.is_some() {
                (Binding::Plain, None)
            } else if is_comptime {
                (Binding::Comptime, Some(self.ledger(&ident, birth, &mut setup)))
            } else {
                setup.now.extend(code!(ident.span(), api => let mut #ident = #api::Var::new(#ident);));
                (Binding::Var, None)
            };
            let birth = Birth { place: quote!(#birthplace), ..birth.clone() };
            self.names.push(Name { ident, binding, birth, ledger, pointer: None, lent_in: 0 });
        }
        if birth.level != usize::MAX || !setup.ledgers.is_empty() {
            let is_wanted = self.names[known..].iter().any(|name| name.binding != Binding::Var);
            setup.now.extend(is_wanted.then(|| quote!(let #birthplace = #place;)));
        } else {
            self.names[known..].iter_mut().for_each(|name| name.birth.place = place.clone());
        }
        setup
    }

    fn ledger(&mut self, name: &Ident, birth: &Birth, setup: &mut Setup) -> Ident {
        let (ledger, ty, span) = (self.fresh("ledger"), self.fresh("type"), name.span());
        let is_inert = match birth.has_closure {
            true => quote!(::core::option::Option::None),
            false => code!(span, api => ::core::option::Option::Some(#api::Inertness::of_type(#ty).is_inert())),
        };
        setup.now.extend(code!(span, api => let #ty = #api::type_of(&#name); let #ledger: #api::Ledger<_>;));
        setup
            .ledgers
            .extend(code!(span, api => #ledger = #api::Ledger::new(#api::ByState::of_type(#ty).eye(), #is_inert);));
        ledger
    }

    /// Brings the names of a pattern into scope where no statement can follow it. They are all ordinary Rust.
    pub fn bind_comptime(&mut self, pattern: &mut Pat) {
        let (known, place) = (self.names.len(), code!(Span::call_site(), api => #api::Birthplace::KERNEL));
        self.bind(pattern, true, &Birth { level: 0, ..self.born_here() });
        for name in &mut self.names[known..] {
            (name.binding, name.ledger, name.birth.place) = (Binding::Plain, None, place.clone());
        }
    }

    /// Brings a parameter's names into scope. `is_lifted` says that its written type has been changed.
    pub fn bind_parameter(
        &mut self,
        pattern: &mut Pat,
        ty: Option<&Type>,
        [is_comptime, is_lifted]: [bool; 2],
        level: usize,
    ) -> TokenStream {
        let (known, birth) = (self.names.len(), Birth { level, is_parameter: true, ..self.born_here() });
        let is_value = is_lifted && ty.is_some_and(|ty| !quote!(#ty).to_string().contains('&'));
        let mut setup = self.bind(pattern, is_comptime, &if is_value { birth.of_values() } else { birth });
        if let (Pat::Ident(PatIdent { by_ref: None, .. }), Some(ty), [name]) = (pattern, ty, &mut self.names[known..]) {
            name.binding = match (name.binding, ty) {
                (Binding::Plain | Binding::Comptime, _) if names_a_closure(ty) => Binding::Closure,
                (Binding::Plain, Type::Reference(to)) if to.mutability.is_some() => Binding::Mutable,
                (Binding::Plain, Type::Reference(_)) => Binding::Shared,
                (other, _) => other,
            };
        }
        setup.now.extend(self.keep_pointer(known));
        setup.all()
    }

    /// The same for `self`.
    pub fn bind_receiver(&mut self, receiver: &syn::Receiver) -> TokenStream {
        let (ident, birthplace) = (Ident::new("self", receiver.self_token.span), self.fresh("birthplace"));
        let (birth, mut setup) = (Birth { is_parameter: true, ..self.born_here() }, Setup::default());
        let (binding, ledger) = match &*receiver.ty {
            Type::Reference(to) if to.mutability.is_some() => (Binding::Mutable, None),
            Type::Reference(_) => (Binding::Shared, None),
            _ if receiver.mutability.is_some() => (Binding::OwnSelf, Some(self.ledger(&ident, &birth, &mut setup))),
            _ => (Binding::Plain, None),
        };
        let place = &birth.place;
        setup.now.extend(quote!(let #birthplace = #place;));
        self.names.push(Name {
            ident,
            binding,
            birth: Birth { place: quote!(#birthplace), ..birth },
            ledger,
            pointer: None,
            lent_in: 0,
        });
        setup.now.extend(self.keep_pointer(self.names.len() - 1));
        setup.all()
    }

    /// Copies the pointer of the name at `position`, if it is a `&mut` parameter. Later a field of it may be borrowed.
    fn keep_pointer(&mut self, position: usize) -> Option<TokenStream> {
        let ident = self.names.get(position).filter(|name| name.binding == Binding::Mutable)?.ident.clone();
        let pointer = self.fresh_at("pointer", ident.span());
        self.names[position].pointer = Some(pointer.clone());
        Some(code!(ident.span(), api => let #pointer = #api::Root::of(&#ident);))
    }
}
